"""Windows across episodes, strides between frames and shuffled passes, against naive readings of the episodes."""

import itertools
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import synthetic
from helpers import assert_same

import rollpack
from rollpack.common.trees import leaves, map_leaves
from rollpack.dataset.reading.sampling.shuffling import shuffled_items

LENGTHS = {"a": [1, 7, 2], "b": [4, 3, 19]}
LAYOUTS = {"nested": synthetic.layout_of({"x": (synthetic.VECTOR,)}), "stacked": synthetic.stacked_layout("zeros")}
SHAPES = [
    {"length": 5, "stride": 1},
    {"length": 4, "stride": 3, "end": "pad"},
    {"length": 2, "stride": 9, "end": "tile", "pad": "left"},
    {"length": 6, "stride": 2, "end": "tile", "pad": "left", "history": 2},
]


@pytest.fixture(scope="module", params=LAYOUTS)
def data(tmp_path_factory, request):
    """A join whose sources are interleaved. The stacked frames are read from the shards."""
    folder = tmp_path_factory.mktemp("sources")
    for source, lengths in LENGTHS.items():
        synthetic.write(folder / source, LAYOUTS[request.param], lengths, source=source)
    first, second = (rollpack.load(folder / source) for source in LENGTHS)
    return first.join(second)[[3, 0, 5, 2, 1, 4]]


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    """They have neither rewards nor final observations. Each number is its own timestep."""
    steps = [np.arange(length, dtype="f4") for length in (3, 1, 4)]
    episodes = [{"observations": each, "actions": each, "truncations": each == each[-1]} for each in steps]
    return rollpack.write(episodes, tmp_path_factory.mktemp("demonstrations") / "data")


def at(column, index):
    return map_leaves(lambda array: array[index], column)


def zeros(value):
    return map_leaves(np.zeros_like, value)


def rows_of(data, index, final_row=False):
    episode, rows = data[index], []
    per_step = {name: getattr(episode, name) for name in ("actions", "rewards", "terminations", "truncations")}
    for step in range(len(episode) + final_row):
        row = at(per_step, step) if step < len(episode) else zeros(at(per_step, 0))
        row |= {"observations": at(episode.observations, step), "episode_index": index, "timestep": step}
        row |= {"previous_rewards": episode.rewards[step - 1] if step else np.float32(0), "is_first": step == 0}
        if final_row:
            row |= {"is_last": step == len(episode), "is_terminal": step > 0 and episode.terminations[step - 1]}
        else:
            row["next_observations"] = at(episode.observations, step + 1)
        rows.append(row | {"mask": True})
    return rows


def naive_windows(rows, length, stride, end="drop", pad="right", history=0, frame_stride=1):
    windows, blank = [], zeros(rows[0])
    for start in range(0, len(rows), stride):
        places = [start + frame * frame_stride for frame in range(-history, length - history)]
        window = [rows[place] if place >= 0 else blank for place in places if place < len(rows)]
        padding = [blank] * (length - len(window))
        if padding and end == "drop":
            break
        windows.append(padding + window if pad == "left" else window + padding)
        if end == "pad" and places[-1] >= len(rows) - 1:
            break
    return windows


def items(sampler):
    return [at(batch, index) for batch in sampler for index in range(len(leaves(batch)[0]))]


def assert_windows(found, expected):
    assert len(found) == len(expected) > 0
    for window, rows in zip(found, expected, strict=True):
        for frame, row in enumerate(rows):
            assert_same(at(window, frame), row)


def positions(sampler):
    """Where each item begins."""
    return [(item["episode_index"].flat[0].item(), item["timestep"].flat[0].item()) for item in items(sampler)]


def every_step(data):
    return [(index, step) for index, length in enumerate(data.lengths.tolist()) for step in range(length)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("final_rows", [False, True])
def test_a_stream_is_the_episodes_end_to_end(data, shape, final_rows):
    rows = [row for index in range(len(data)) for row in rows_of(data, index, final_rows)]
    sampler = data.windows(4, across_episodes=True, final_rows=final_rows, columns=list(rows[0]), **shape)
    assert_windows(items(sampler), naive_windows(rows, **shape))


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_a_stream_for_each_source(data, shape):
    expected = []
    for source in LENGTHS:
        rows = [row for index, episode in enumerate(data) if episode.source == source for row in rows_of(data, index)]
        expected += naive_windows(rows, **shape)
    expected.sort(key=lambda rows: rows[0]["episode_index"])
    assert_windows(items(data.windows(4, across_episodes="within_source", columns=list(rows[0]), **shape)), expected)


def test_random_windows_of_a_stream(data):
    def starts(**options):
        return Counter(
            positions(data.windows(600, length=5, batches=1, columns=["episode_index", "timestep"], **options))
        )

    assert sorted(starts(across_episodes=True)) == every_step(data)[:-4]
    assert sorted(starts(across_episodes=True, where="first")) == [(index, 0) for index in range(5)]
    assert 80 < starts(across_episodes=True, by="episode")[1, 0] < 160  # It is the only step of one of five episodes.
    weighted = starts(across_episodes="within_source", source_weights={"a": 1, "b": 0})
    assert {data[index].source for index, _ in weighted} == {"a"}
    in_order = data.windows(4, length=2, stride=2, across_episodes=True, final_rows=True, where="last")
    assert positions(in_order) == [
        (index, length - 1) for index, length in enumerate(data.lengths) if np.cumsum(data.lengths + 1)[index] % 2 == 0
    ]


def test_a_default_stream_keeps_every_final_observation(data):
    for view in (data, data.select(["observations", "actions"])):
        batch = next(view.windows(1, length=data.total_steps, across_episodes=True))
        ends = np.roll(batch["is_first"][0], -1)
        for end, episode in zip(np.flatnonzero(ends), data, strict=True):
            assert_same(at(batch["next_observations"], (0, end)), at(episode.observations, -1))
        data.check(batch)
    batch = next(data.windows(1, length=9, across_episodes=True, final_rows=True))
    assert {"is_first", "is_last", "is_terminal"} <= batch.keys() and "next_observations" not in batch
    data.check(batch)


def test_a_stream_invents_no_final_observation(demonstrations):
    batch = at(next(demonstrations.windows(1, length=5, across_episodes=True)), 0)
    assert batch["next_observations"].tolist() == [1, 2, 1, 2, 3]
    assert batch["truncations"].tolist() == np.roll(batch["is_first"], -1).tolist() == [0, 1, 0, 0, 1]
    imitation = demonstrations.windows(1, length=8, across_episodes=True, columns=["observations", "actions"])
    assert next(imitation)["actions"].tolist() == [[0, 1, 2, 0, 0, 1, 2, 3]]
    with pytest.raises(rollpack.InputError, match="no final observation"):
        demonstrations.windows(1, length=2, across_episodes=True, final_rows=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_stride_between_frames(data, shape):
    episodes = [rows_of(data, index) for index in range(len(data))]
    expected = [window for rows in episodes for window in naive_windows(rows, frame_stride=3, **shape)]
    assert_windows(items(data.windows(4, frame_stride=3, columns=list(episodes[0][0]), **shape)), expected)


PASSES = {
    "steps": lambda data, **options: data.sampler(5, goals="uniform", n_step=2, **options),
    "windows": lambda data, **options: data.windows(5, length=3, end="tile", **options),
    "streams": lambda data, **options: data.windows(5, length=3, end="tile", across_episodes=True, **options),
}


@pytest.mark.parametrize("kind", PASSES)
def test_each_loop_visits_each_step_once(data, kind):
    def make(**options):
        return PASSES[kind](data, shuffled_pass=True, **options)

    sampler = make()
    assert len(sampler) == 8
    passes = [positions(sampler) for _ in range(3)]
    assert all(sorted(each) == every_step(data) != each for each in passes) and passes[0] != passes[1]
    assert positions(make(seed=1)) != passes[0]
    assert positions(make(batches=24)) == list(itertools.chain(*passes))
    assert positions([make()[index] for index in range(8)]) == passes[0]

    resumed = pickle.loads(pickle.dumps(make(start=11)))
    assert (positions(resumed), positions(resumed)) == (passes[1][15:], passes[2])
    ranks = [make(rank=rank, world_size=3) for rank in range(3)]
    for whole in passes:
        assert sorted(itertools.chain(*map(positions, ranks))) == sorted(whole)


@pytest.mark.parametrize("options", [{"shuffled_pass": True}, {"batches": 9}], ids=str)
def test_a_loop_that_stops_at_its_last_batch_leaves_the_next_whole(data, options):
    first, second = data.sampler(4, **options), data.sampler(4, **options)
    assert [len(list(zip(first, second, strict=False))) for _ in range(4)] == [9] * 4


def test_passes_over_some_steps_and_over_windows_and_episodes(data, demonstrations):
    assert sorted(positions(data.sampler(4, where=[0, 4, 6], shuffled_pass=True))) == [(0, 0), (1, 0), (2, 1)]
    assert sorted(positions(demonstrations.sampler(4, shuffled_pass=True))) == [(0, 0), (0, 1), (2, 0), (2, 1), (2, 2)]
    assert sorted(positions(data.episode_sampler(4, shuffled_pass=True))) == [(index, 0) for index in range(6)]
    shape = {"length": 3, "stride": 3, "end": "pad"}
    in_order, shuffled = positions(data.windows(4, **shape)), positions(data.windows(4, shuffled_pass=True, **shape))
    assert sorted(shuffled) == in_order != shuffled


def chi_square_is_plausible(counts, freedom):
    counts = np.ravel(counts)
    statistic = np.square(counts - counts.mean()).sum() / counts.mean()
    return abs(statistic - freedom) < 5 * np.sqrt(2 * freedom)


def test_every_order_of_a_few_items_is_as_likely():
    orders = Counter(tuple(shuffled_items(np.arange(4), 4, 0, number)) for number in range(2400))
    assert chi_square_is_plausible([orders[order] for order in itertools.permutations(range(4))], 23)


@pytest.mark.parametrize("count", [2**16 + 1, 300**2])
def test_a_long_pass_is_a_permutation_without_a_pattern(count):
    places = np.arange(count)
    order, following = (shuffled_items(places, count, 0, number) for number in range(2))
    assert (np.sort(order) == places).all()
    neighbours = [(order[:-gap], order[gap:]) for gap in (1, 257, 300)]
    for first, second in [(places, order), (order, following), *neighbours]:
        assert chi_square_is_plausible(np.bincount(first * 20 // count * 20 + second * 20 // count), 19**2)
        assert chi_square_is_plausible(np.bincount(first % 20 * 20 + second % 20), 19**2)


def test_a_huge_pass_needs_no_table():
    tracemalloc.start()
    found = shuffled_items(np.arange(10_000), 10**11, 0, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and len(set(found.tolist())) == 10_000
    assert chi_square_is_plausible(np.bincount(found // 10**9), 99)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sampler", {"shuffled_pass": True, "priorities": True}, "each step comes once"),
        ("sampler", {"shuffled_pass": True, "by": "episode"}, "each step comes once"),
        ("sampler", {"shuffled_pass": True, "source_weights": {"a": 1, "b": 1}}, "each step comes once"),
        ("sampler", {"shuffled_pass": True, "world_size": 10}, "too few batches for 10 ranks"),
        ("sampler", {"shuffled_pass": "no"}, "True or False"),
        ("episode_sampler", {"shuffled_pass": True, "by": "step"}, "each episode comes once"),
        ("windows", {"length": 2, "shuffled_pass": True, "by": "episode"}, "each window comes once"),
        ("windows", {"length": 2, "frame_stride": 0}, "frame_stride must be an integer"),
        ("windows", {"length": 3, "frame_stride": 10}, "No episode has 21 steps"),
        ("windows", {"length": 2, "frame_stride": 2, "across_episodes": True}, "would skip the ends"),
        ("windows", {"length": 37, "across_episodes": True}, "No stream has 37 steps"),
        ("windows", {"length": 2, "across_episodes": "source"}, "True or 'within_source'"),
        ("windows", {"length": 2, "across_episodes": True, "source_weights": {"a": 1, "b": 1}}, "stay in one source"),
        ("windows", {"length": 2, "final_rows": True}, "needs across_episodes"),
        ("windows", {"length": 2, "across_episodes": True, "columns": ["is_last"]}, "needs final_rows"),
        (
            "windows",
            {"length": 2, "across_episodes": True, "final_rows": True, "columns": "next_observations"},
            "next row",
        ),
    ],
)
def test_what_is_refused(data, method, options, message):
    with pytest.raises(rollpack.InputError, match=message):
        getattr(data, method)(4, **options)
