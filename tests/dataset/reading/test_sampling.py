"""Every mode against a naive reading of the episodes."""

import itertools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import synthetic
import torch
from helpers import TORCH_DEVICES, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import rollpack
from rollpack.common.trees import map_leaves

LAYOUTS = [
    synthetic.layout_of(synthetic.VECTOR),
    synthetic.layout_of({"x": (synthetic.VECTOR, synthetic.SCALAR), "eye": synthetic.Spec((32, 32), np.dtype("u1"))}),
    synthetic.stacked_layout("repeat"),
    synthetic.stacked_layout("zeros"),
]
datasets = st.tuples(
    st.sampled_from(LAYOUTS),
    st.lists(st.sampled_from([1, 2, 3, 5, 16, 19]), min_size=1, max_size=5),
    st.sampled_from([0, 300, 2**30]),  # streamed, partly held and held
)
reward_rules = st.fixed_dictionaries(
    {"gamma": st.sampled_from([0.0, 0.9, 1.0]), "clip_rewards": st.booleans(), "life_loss_terminal": st.booleans()}
)
EVERYTHING = "observations next_observations final_observations actions rewards terminations truncations discounts"
EVERYTHING = [*EVERYTHING.split(), "returns_to_go", "tail_discounts", "log_probs", "infos/lives", "source"]
EVERYTHING += ["episode_index", "timestep"]
APPROXIMATE = ("rewards", "discounts", "returns_to_go", "tail_discounts")
LENGTHS = [1, 2, 7, 30, 10]


def naive_step(layout, arrays, index, step, n_step, gamma, clip_rewards, life_loss_terminal):
    length, lives = len(arrays["rewards"]), arrays["infos/lives"]

    def look_ahead(most):
        total, discount, last = 0.0, 1.0, step
        for last in range(step, min(step + most, length)):
            total += discount * (np.clip(arrays["rewards"][last], -1, 1) if clip_rewards else arrays["rewards"][last])
            discount *= gamma
            if arrays["terminations"][last] or (life_loss_terminal and last and 0 < lives[last] < lives[last - 1]):
                return total, 0.0, last, True
        return total, discount, last, False

    def at(name, time):
        return map_leaves(lambda column: column[time], synthetic.nested(layout, arrays, name))

    reward, discount, last, terminated = look_ahead(n_step)
    to_go, tail, *_ = look_ahead(length)
    return {
        "observations": at("observations", step),
        "next_observations": at("observations", last + 1),
        "final_observations": at("observations", length),
        "actions": at("actions", step),
        "rewards": reward,
        "terminations": terminated,
        "truncations": arrays["truncations"][last],
        "discounts": discount,
        "returns_to_go": to_go,
        "tail_discounts": tail,
        "log_probs": arrays["log_probs"][step],
        "infos/lives": lives[step],
        "source": 0,
        "episode_index": index,
        "timestep": step,
    }


def assert_step(batch, place, expected):
    for name, value in expected.items():
        found = map_leaves(lambda column: column[place], batch[name])
        if name in APPROXIMATE:
            assert found.dtype == np.float32 and found == pytest.approx(value, abs=1e-4), name
        else:
            assert_same(found, value)


def reversed_view(folder, layout, lengths, memory):
    """So that positions in the view differ from those in the files."""
    episodes = synthetic.write(Path(folder), layout, lengths)
    return rollpack.load(folder, memory=memory)[::-1], episodes[::-1]


@settings(max_examples=50)
@given(datasets, reward_rules, st.sampled_from([1, 1, 2, 4]), st.sampled_from([None, "first", "last"]))
def test_transitions(dataset, rules, n_step, where):
    with tempfile.TemporaryDirectory() as folder:
        data, episodes = reversed_view(folder, *dataset)
        batch = next(data.sampler(40, n_step=n_step, where=where, columns=EVERYTHING, **rules))
    assert list(batch) == EVERYTHING
    for row, (index, step) in enumerate(zip(batch["episode_index"].tolist(), batch["timestep"].tolist(), strict=True)):
        assert step == {None: step, "first": 0, "last": data.lengths[index] - 1}[where]
        assert_step(batch, row, naive_step(dataset[0], episodes[index], index, step, n_step, **rules))


def naive_windows(lengths, length, stride, end):
    for index, steps in enumerate(lengths):
        for start in range(0, steps, stride):
            if end != "drop" or start + length <= steps:
                yield index, start
            if end == "pad" and start + length >= steps:
                break


def assert_runs(batch, layout, episodes, rules):
    """Returns each run's episode and first step."""
    starts = list(zip(batch["episode_index"][:, 0].tolist(), batch["timestep"][:, 0].tolist(), strict=True))
    for row, (index, start) in enumerate(starts):
        for offset, valid in enumerate(batch["mask"][row]):
            assert valid == (start + offset < len(episodes[index]["rewards"]))
            expected = naive_step(layout, episodes[index], index, (start + offset) * int(valid), 1, **rules)
            assert_step(batch, (row, offset), expected if valid else map_leaves(np.zeros_like, expected))
    return starts


@settings(max_examples=40)
@given(
    datasets,
    reward_rules,
    st.integers(1, 5),
    st.integers(1, 6),
    st.sampled_from(["drop", "pad", "tile"]),
    st.integers(1, 3),
)
def test_windows(dataset, rules, length, stride, end, world_size):
    with tempfile.TemporaryDirectory() as folder:
        data, episodes = reversed_view(folder, *dataset)
        options = {"length": length, "end": end, "columns": EVERYTHING, **rules}
        expected = list(naive_windows(data.lengths, length, stride, end))
        if not expected:
            with pytest.raises(rollpack.InputError, match="No episode has"):
                data.windows(3, stride=stride, **options)
            return
        ranks = [
            list(data.windows(3, stride=stride, rank=r, world_size=world_size, **options)) for r in range(world_size)
        ]
        random = next(data.windows(5, **options))
    at_any_step = naive_windows(data.lengths, length, 1, "drop" if end == "drop" else "tile")
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*ranks)))
    assert [start for batch in in_turn for start in assert_runs(batch, dataset[0], episodes, rules)] == expected
    assert set(assert_runs(random, dataset[0], episodes, rules)) <= set(at_any_step)


@settings(max_examples=15)
@given(datasets, reward_rules)
def test_whole_episodes(dataset, rules):
    with tempfile.TemporaryDirectory() as folder:
        data, episodes = reversed_view(folder, *dataset)
        batch = next(data.episode_sampler(3, columns=EVERYTHING, **rules))
    starts = assert_runs(batch, dataset[0], episodes, rules)
    assert batch["mask"].sum(axis=1).tolist() == [data.lengths[index] for index, _ in starts]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    synthetic.write(folder, LAYOUTS[1], LENGTHS)
    return rollpack.load(folder)


def flat_steps(batch):
    first = [np.reshape(batch[name], (len(batch[name]), -1))[:, 0] for name in ("episode_index", "timestep")]
    return (np.cumsum(LENGTHS) - LENGTHS)[first[0]] + first[1]


EPISODE_OF, TIMESTEP = np.repeat(np.arange(5), LENGTHS), np.concatenate([np.arange(n) for n in LENGTHS])
LENGTH_OF, PRIORITIES = np.repeat(LENGTHS, LENGTHS), np.arange(50.0) % 7
PLACES = {"columns": ["episode_index", "timestep"]}


@pytest.mark.parametrize(
    ("make", "weights"),
    [
        (lambda data: data.sampler(1000, **PLACES), np.ones(50)),
        (lambda data: data.sampler(1000, by="episode", **PLACES), 1 / LENGTH_OF),
        (lambda data: data.sampler(1000, where=[3, 4, 40, 4], **PLACES), np.isin(np.arange(50), [3, 4, 40])),
        (
            lambda data: data.sampler(1000, where=lambda e: np.arange(len(e.rewards)) % 3 == 1, **PLACES),
            TIMESTEP % 3 == 1,
        ),
        (
            lambda data: data.sampler(1000, by="episode", where=TIMESTEP > 4, **PLACES),
            (TIMESTEP > 4) / np.maximum(LENGTH_OF - 5, 1),
        ),
        (lambda data: data.sampler(1000, priorities=PRIORITIES, alpha=0.5, **PLACES), PRIORITIES**0.5),
        (
            lambda data: data.sampler(1000, priorities=PRIORITIES, alpha=1, where="first", **PLACES),
            PRIORITIES * (TIMESTEP == 0),
        ),
        (lambda data: data.windows(1000, length=4, **PLACES), TIMESTEP + 4 <= LENGTH_OF),
        (lambda data: data.windows(1000, length=4, end="pad", **PLACES), np.ones(50)),
        (lambda data: data.episode_sampler(1000, **PLACES), TIMESTEP == 0),
        (lambda data: data.episode_sampler(1000, by="step", **PLACES), (TIMESTEP == 0) * LENGTH_OF),
    ],
)
def test_frequencies(data, make, weights):
    counts = np.bincount(
        np.concatenate([flat_steps(batch) for batch in itertools.islice(make(data), 50)]), minlength=50
    )
    expected, possible = counts.sum() * weights / weights.sum(), weights > 0
    assert not counts[~possible].any()
    chi_squared, freedom = ((counts - expected)[possible] ** 2 / expected[possible]).sum(), possible.sum() - 1
    assert chi_squared < freedom + 4 * np.sqrt(2 * freedom)


def test_priorities_can_be_updated_and_come_with_weights(data):
    sampler = data.sampler(2000, priorities=True, alpha=1, beta=0.5)
    assert (next(sampler)["weights"] == 1).all()
    sampler.update_priorities(np.arange(50), np.zeros(50))
    sampler.update_priorities(torch.tensor([7, 20, 7]), torch.tensor([100.0, 1.0, 4.0]))
    resumed = data.sampler(2000, priorities=sampler.priorities, alpha=1, beta=0.5, start=sampler.position)
    batch = next(sampler)
    assert_same(next(resumed), batch)
    assert (batch["index"] == flat_steps(batch)).all() and (batch["index"] == 7).mean() == pytest.approx(0.8, abs=0.04)
    assert batch["weights"].tolist() == [{7: 0.5, 20: 1.0}[index] for index in batch["index"]]
    for index, priority in [([50], [1.0]), ([0], [np.nan]), ([0], [-1.0]), ([0, 1], [1.0])]:
        with pytest.raises(rollpack.InputError):
            sampler.update_priorities(index, priority)


MODES = {
    "transitions": lambda data, **options: data.sampler(4, by="episode", **options),
    "windows": lambda data, **options: data.windows(4, length=3, **options),
    "pass": lambda data, **options: data.windows(4, length=3, stride=1, end="tile", **options),
    "episodes": lambda data, **options: data.episode_sampler(4, **options),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_stream_depends_on_seed_and_position_alone(data, mode):
    make = MODES[mode]
    whole = tuple(make(data, seed=3, batches=12))
    assert len(whole) == 12
    assert_same(tuple(make(data, seed=3, batches=7, start=5)), whole[5:])
    assert_same(tuple(make(rollpack.load(data.path, memory=0), seed=3, batches=4, rank=1, world_size=3)), whole[1::3])
    sampler = make(data, seed=3, batches=12)
    assert_same((next(sampler), next(sampler), sampler[9]), (whole[0], whole[1], whole[9]))
    assert sampler.position == 2
    assert_same(tuple(pickle.loads(pickle.dumps(sampler))), whole[2:])
    assert mode == "pass" or (flat_steps(next(make(data, seed=4))) != flat_steps(whole[0])).any()


def test_a_pass_can_be_repeated(data):
    sampler = MODES["pass"](data)
    assert len(sampler) == len(list(sampler)) == len(list(sampler)) == 13


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_under_a_data_loader(data, context):
    loader = torch.utils.data.DataLoader(
        MODES["pass"](data), batch_size=None, num_workers=2, multiprocessing_context=context
    )
    for found, expected in zip(loader, MODES["pass"](data), strict=True):
        assert found["observations"]["x"][0].tolist() == expected["observations"]["x"][0].tolist()
        assert found["observations"]["eye"].tolist() == expected["observations"]["eye"].tolist()


def test_an_endless_stream_under_a_data_loader(data):
    loader = torch.utils.data.DataLoader(data.sampler(4), batch_size=None, num_workers=2)
    for found, expected in zip(itertools.islice(loader, 5), data.sampler(4), strict=False):
        assert found["rewards"].tolist() == expected["rewards"].tolist()
    with pytest.raises(rollpack.InputError, match="num_workers=0"):
        next(iter(torch.utils.data.DataLoader(data.sampler(4, priorities=True), batch_size=None, num_workers=1)))


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_tensors_are_views_of_one_large_draw(data, device):
    batches = tuple(data.sampler(4, device=device, batches=9))
    assert_same(map_leaves(lambda tensor: tensor.cpu().numpy(), batches), tuple(data.sampler(4, batches=9)))
    assert batches[0]["actions"].device.type == device
    assert len({batch["actions"].untyped_storage().data_ptr() for batch in batches[1:]}) == 1


def test_memory_and_open_files_stay_within_bounds(tmp_path):
    synthetic.write(tmp_path, LAYOUTS[0], [20] * 60, per_shard=1)
    data, descriptors = rollpack.load(tmp_path, memory=10_000), len(list(Path("/proc/self/fd").iterdir()))
    next(data.sampler(500, columns=EVERYTHING))
    assert 0 < sum(array.nbytes for array in data._reader._in_memory.values()) <= 10_000
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["reward"]}, "Did you mean rewards"),
        ({"columns": ["next_actions"]}, "Only a state"),
        ({"where": [50]}, "from 0 to 49"),
        ({"where": lambda episode: episode.rewards > 1e9}, "no steps"),
        ({"n_step": 0}, "n_step"),
        ({"gamma": 1.5}, "gamma"),
        ({"rank": 2, "world_size": 2}, "rank"),
    ],
)
def test_bad_options(data, options, message):
    with pytest.raises(rollpack.InputError, match=message):
        data.sampler(4, **options)
