"""Each epoch of torch's DataLoader is one loop over a sampler."""

import copy
import itertools
import pickle

import pytest
import synthetic
import torch

import rollpack

SAMPLERS = {
    "random": lambda data: data.sampler(8, batches=3, start=2, rank=1, world_size=2),
    "resumed pass": lambda data: data.windows(8, length=2, stride=1, start=3),
    "pass in pieces": lambda data: data.windows(8, length=2, stride=1, batches=4),
    "shuffled stream": lambda data: data.windows(
        8, length=9, across_episodes=True, shuffled_pass=True, start=1, rank=1, world_size=4
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    synthetic.write(folder, synthetic.layout_of(synthetic.VECTOR), [1, 2, 7, 30, 10])
    return rollpack.load(folder)


def loader_of(sampler, workers=0, **options):
    return torch.utils.data.DataLoader(sampler, batch_size=None, num_workers=workers, **options)


def rewards(batches):
    return [batch["rewards"].tolist() for batch in batches]


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (2, False), (2, True)])
def test_epochs_are_the_batches_of_plain_loops(data, kind, workers, persistent):
    sampler, plain = SAMPLERS[kind](data), SAMPLERS[kind](data)
    loader = loader_of(sampler, workers, persistent_workers=persistent)
    for _ in range(3):
        assert rewards(list(loader)) == rewards(plain)
        assert (sampler.position, len(loader)) == (plain.position, len(plain))
    assert rewards(sampler) == rewards(plain) and rewards(loader) == rewards(plain)


@pytest.mark.parametrize("persistent", [pytest.param(False, marks=pytest.mark.slow), True])
def test_spawned_workers(data, persistent):
    loader = loader_of(data.sampler(8, batches=3), 1, persistent_workers=persistent, multiprocessing_context="spawn")
    assert rewards(loader) + rewards(loader) == rewards(data.sampler(8, batches=6))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_shuffled_loader_and_an_epoch_that_is_left_early(data, workers, persistent):
    plain = data.sampler(8, batches=7)
    loader = loader_of(data.sampler(8, batches=7), workers, persistent_workers=persistent, shuffle=True)
    assert rewards(itertools.islice(loader, 1))[0] in rewards(plain)
    for _ in range(2):
        assert sorted(rewards(loader)) == sorted(rewards(plain))


@pytest.mark.parametrize(("workers", "persistent", "start"), [(0, False, 3), (2, False, 2**32), (2, True, 2**32)])
def test_an_endless_stream_goes_on(data, workers, persistent, start):
    loader = loader_of(data.sampler(8), workers, persistent_workers=persistent)
    assert rewards(itertools.islice(loader, 3)) == rewards(data.sampler(8, batches=3))
    assert rewards(itertools.islice(loader, 3)) == rewards(data.sampler(8, batches=3, start=start))


def test_a_dataset_of_the_users_around_a_sampler(data):
    sampler = data.sampler(8, batches=3)

    class Wrapper(torch.utils.data.Dataset):
        def __len__(self):
            return len(sampler)

        def __getitem__(self, index):
            return {"rewards": sampler[index]["rewards"]}

    loader = loader_of(Wrapper(), 2)
    with torch.inference_mode():
        first = rewards(loader)
    assert first + rewards(loader) + rewards(sampler) == rewards(data.sampler(8, batches=9))


def test_only_the_loader_moves_a_sampler_on(data):
    sampler, expected = data.sampler(8, batches=3), rewards(data.sampler(8, batches=9))
    loader, twin = loader_of(sampler), copy.copy(sampler)
    for _ in range(2):
        assert len(loader) == 3 and rewards(sampler[index] for index in range(len(sampler))) == expected[:3]
    assert rewards(loader) == rewards(twin) == expected[:3]
    saved = pickle.loads(pickle.dumps(sampler))
    assert rewards(loader) == rewards(saved) == expected[3:6] and rewards(loader) == expected[6:]


def test_a_loader_that_would_make_batches_of_batches_is_refused(data):
    with pytest.raises(rollpack.InputError, match="batch_size=None"):
        next(iter(torch.utils.data.DataLoader(data.sampler(8))))


def test_a_loader_that_hides_its_epochs_is_refused_unless_it_has_chosen_batches_by_number(data):
    def first_batch(dataset):
        return next(iter(torch.utils.data.DataLoader(dataset, batch_size=None)))

    sampler = data.sampler(4, batches=3)
    with pytest.raises(rollpack.InputError, match="each epoch would repeat the first"):
        first_batch(torch.utils.data.ConcatDataset([sampler, sampler]))
    for _ in range(2):
        assert (
            first_batch(torch.utils.data.Subset(sampler, [2]))["timestep"].tolist() == sampler[2]["timestep"].tolist()
        )
