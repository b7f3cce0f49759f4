"""Goals, weights by source, previous steps and the shapes of windows, each against a naive reading of the episodes."""

import pickle
from collections import Counter

import numpy as np
import pytest
import synthetic
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import rollpack
from rollpack.common.trees import map_leaves

LENGTHS = {"a": [1, 7], "b": [2], "c": [4, 3, 9]}
DRAWS = 60_000


@pytest.fixture(scope="module", params=[0, 2**30], ids=["streamed", "held"])
def data(tmp_path_factory, request):
    """Its sources are interleaved."""
    folder = tmp_path_factory.mktemp("sources")
    for source, lengths in LENGTHS.items():
        synthetic.write(folder / source, synthetic.layout_of({"x": synthetic.VECTOR}), lengths, source=source)
    first, *rest = (rollpack.load(folder / source, memory=request.param) for source in LENGTHS)
    return first.join(*rest)[[3, 0, 5, 2, 1, 4]]


def assert_shares(drawn, expected):
    """Each outcome comes within five standard errors of its chance, and no other comes at all."""
    counts = Counter(drawn)
    assert counts.keys() <= {outcome for outcome, chance in expected.items() if chance}
    assert sum(expected.values()) == pytest.approx(1)
    for outcome, chance in expected.items():
        assert abs(counts[outcome] - DRAWS * chance) <= 5 * np.sqrt(DRAWS * chance * (1 - chance)) + 1e-6, outcome


def pairs(*columns):
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    ("goals", "gamma", "share"),
    [
        ("uniform", 0.9, 0),
        ("uniform", 0.9, 0.3),
        ("geometric", 0.6, 0),
        ("geometric", 0.6, 0.5),
        ("geometric", 0, 0),
        ("geometric", 1, 0),
        ("uniform", 1, 1),
    ],
)
def test_goals(data, goals, gamma, share):
    batch = next(data.sampler(DRAWS, goals=goals, random_goals=share, gamma=gamma))
    expected, total = Counter(), data.total_steps
    for index, length in enumerate(data.lengths):
        for step in range(length):
            for goal in range(step + 1, length + 1):
                geometric = gamma ** (goal - step - 1) * (1 - gamma if goal < length else 1)
                expected[index, goal] += (
                    (1 - share) * (geometric if goals == "geometric" else 1 / (length - step)) / total
                )
            expected[index, step + 1] += share / total
    drawn = pairs(batch["goal_episode_index"], batch["goal_timestep"])
    assert_shares(drawn, expected)
    observations = [episode.observations["x"] for episode in data]
    assert_same(batch["goal_observations"]["x"], np.array([observations[index][step] for index, step in drawn]))
    is_later = (batch["goal_episode_index"] == batch["episode_index"]) & (batch["goal_timestep"] > batch["timestep"])
    assert is_later.all() == (share == 0)
    data.check(batch)


def test_goals_change_no_transition_and_belong_to_their_batch(data):
    plain, with_goals = (list(data.sampler(8, seed=3, batches=6, **options)) for options in ({}, {"goals": "uniform"}))
    assert_same(tuple(plain), tuple({key: batch[key] for key in plain[0]} for batch in with_goals))
    resumed = pickle.loads(pickle.dumps(data.sampler(8, seed=3, goals="uniform", rank=1, world_size=2, start=1)))
    assert_same((next(resumed), next(resumed)), (with_goals[3], with_goals[5]))
    assert "goal_observations" in next(data.select(["observations"]).sampler(2, goals="uniform"))


WEIGHTS = {"a": 3, "b": 0, "c": 1}


def chances(data, items_of, by):
    """For each (episode, item): a source by its weight, and then an episode and an item as `by` says."""
    found = {}
    for source, weight in WEIGHTS.items():
        own = {index: items_of(len(episode)) for index, episode in enumerate(data) if episode.source == source}
        own = {index: items for index, items in own.items() if items}
        for index, items in own.items():
            within = 1 / (len(own) * len(items)) if by == "episode" else 1 / sum(map(len, own.values()))
            found |= {(index, item): weight / 4 * within for item in items}
    return found


@pytest.mark.parametrize("by", ["step", "episode"])
def test_weights_by_source(data, by):
    def is_odd(episode):
        return np.arange(len(episode)) % 2 == 1

    options = {"by": by, "source_weights": WEIGHTS, "columns": ["episode_index", "timestep"]}
    batch = next(data.sampler(DRAWS, where=is_odd, **options))
    assert_shares(pairs(*batch.values()), chances(data, lambda length: range(1, length, 2), by))
    batch = next(data.windows(DRAWS, length=3, **options))
    starts = pairs(batch["episode_index"][:, 0], batch["timestep"][:, 0])
    assert_shares(starts, chances(data, lambda length: range(length - 2), by))
    by_episode = Counter()
    for (index, _), chance in chances(data, range, by).items():
        by_episode[index] += chance
    assert_shares(next(data.episode_sampler(DRAWS, **options))["episode_index"][:, 0].tolist(), by_episode)


def test_previous_actions_and_rewards(data):
    columns = [
        "previous_actions",
        "previous_rewards",
        "previous_observations",
        "observations",
        "episode_index",
        "timestep",
    ]
    batch = next(data.sampler(200, columns=columns, clip_rewards=True, n_step=3))
    data.check(batch)
    for row, (index, step) in enumerate(pairs(batch["episode_index"], batch["timestep"])):
        episode = data[index]
        expected = episode.actions[step - 1], episode.rewards.clip(-1, 1)[step - 1], episode.observations["x"][step - 1]
        found = batch["previous_actions"][row], batch["previous_rewards"][row], batch["previous_observations"]["x"][row]
        assert_same(found, expected if step else map_leaves(np.zeros_like, expected))
        assert_same(batch["observations"]["x"][row], episode.observations["x"][step])


def naive_windows(lengths, length, stride, end, pad, history, is_allowed):
    """Each window as its episode and its steps, with None for padding."""
    for index, steps in enumerate(lengths):
        for start in range(0, steps, stride):
            run = list(range(start - history, start - history + length))
            if is_allowed(index, start) and (end != "drop" or run[-1] < steps):
                real = [step for step in run if 0 <= step < steps]
                in_place = [step if step in real else None for step in run]
                yield index, [None] * (length - len(real)) + real if pad == "left" else in_place
            if end == "pad" and run[-1] >= steps - 1:
                break


def windows_in(data, batch):
    found = []
    for row, mask in enumerate(batch["mask"]):
        index = int(batch["episode_index"][row][mask][0])
        steps = [int(step) if is_real else None for step, is_real in zip(batch["timestep"][row], mask, strict=True)]
        actions = [0, *data[index].actions.tolist()]
        assert batch["actions"][row].tolist() == [0 if step is None else actions[step + 1] for step in steps]
        assert batch["previous_actions"][row].tolist() == [0 if step is None else actions[step] for step in steps]
        found.append((index, steps))
    return found


@settings(max_examples=60)
@given(
    length=st.integers(1, 5),
    stride=st.integers(1, 3),
    end=st.sampled_from(["drop", "pad", "tile"]),
    pad=st.sampled_from(["left", "right"]),
    history=st.integers(0, 4),
    allowed=st.none() | st.lists(st.booleans(), min_size=26, max_size=26),
)
def test_windows_of_every_shape(data, length, stride, end, pad, history, allowed):
    history, firsts = history % length, np.cumsum(data.lengths) - data.lengths
    pad = "right" if end == "drop" and not history else pad
    options = {"length": length, "end": end, "pad": pad, "history": history, "where": allowed and np.array(allowed)}
    options["columns"] = ["actions", "previous_actions", "episode_index", "timestep"]

    def expected(stride, end=end):
        return list(
            naive_windows(
                data.lengths,
                length,
                stride,
                end,
                pad,
                history,
                lambda index, step: not allowed or allowed[firsts[index] + step],
            )
        )

    if not expected(stride):
        with pytest.raises(rollpack.InputError, match="No window starts at a step that where allows"):
            data.windows(4, stride=stride, **options)
        return
    assert [
        each for batch in data.windows(4, stride=stride, **options) for each in windows_in(data, batch)
    ] == expected(stride)
    at_any_step = expected(1, "drop" if end == "drop" else "tile")
    for by in ("step", "episode"):
        assert all(each in at_any_step for each in windows_in(data, next(data.windows(6, by=by, **options))))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sampler", {"goals": "final"}, "goals takes"),
        ("sampler", {"random_goals": 0.5}, "random_goals needs goals"),
        ("sampler", {"goals": "uniform", "random_goals": 30}, "a share from 0 to 1"),
        ("sampler", {"columns": ["goal_observations"]}, "needs a sampler of transitions with goals="),
        ("sampler", {"goals": "uniform", "columns": ["goal_actions"]}, "Only a state"),
        ("sampler", {"source_weights": {"a": 1}}, "lacks b, c"),
        ("sampler", {"source_weights": {"aa": 1}}, "no source aa. Did you mean a"),
        ("sampler", {"source_weights": [1, 1, 1]}, "takes a dict"),
        ("sampler", {"source_weights": WEIGHTS | {"a": np.nan}}, "finite number"),
        ("sampler", {"source_weights": dict.fromkeys("abc", 0)}, "all zero"),
        ("sampler", {"source_weights": WEIGHTS, "priorities": True}, "cannot be combined"),
        ("windows", {"length": 8, "source_weights": WEIGHTS}, "Source a has a weight, but nothing to sample"),
        ("windows", {"length": 2, "stride": 1, "by": "episode"}, "each window comes once"),
        ("windows", {"length": 2, "pad": "left"}, "no window is padded"),
        ("windows", {"length": 2, "history": 2}, "less than the length"),
    ],
)
def test_what_is_refused(data, method, options, message):
    with pytest.raises(rollpack.InputError, match=message):
        getattr(data, method)(4, **options)


def test_normalized_score(hopper, breakout, data):
    assert hopper.normalized_score([[-20.272305, 3234.3]]).tolist() == [[0, 100]]
    assert breakout.normalized_score(16.1) == pytest.approx(50)  # Random play scores 1.7, and the human 30.5.
    with pytest.raises(rollpack.InputError, match="no reference scores for an unnamed environment"):
        data.normalized_score(1)


def test_a_join_is_not_scored_by_a_scale_that_only_a_part_of_it_has(hopper, tmp_path):
    unnamed = rollpack.write(hopper[:1], tmp_path)
    with pytest.raises(rollpack.InputError, match="Not all of Hopper-v4, an unnamed environment have"):
        hopper[1:].join(unnamed).normalized_score(1)
