"""What envs/base.py promises of a `Simulator`, for every one that rollpack has. Add a new one to `CASES`."""

from contextlib import closing
from types import SimpleNamespace

import countdowns
import numpy as np
import pytest
import toy_envs  # noqa: F401 - registers them
from helpers import assert_same, classes_with_methods, resolved_for

from rollpack.envs.mujoco.poses import WithCurrentPoses, pose_probes
from rollpack.envs.probes import ProbedSimulator
from rollpack.policies.acting.randomness import RandomActions
from rollpack.replay.plan import StoredSource
from rollpack.replay.thin.stored_simulator import StoredSimulator

# Each is a task whose episodes end within a few hundred random steps.
CASES = {
    "AtariSimulator": {"env__id": "atari_breakout", "env__sticky_actions": 0.25, "record__infos": True},
    "FastPathSimulator": {"env__id": "Hopper-v4"},
    "GymnasiumSimulator on MuJoCo": {"env__id": "Hopper-v4", "env__fast_path": False},
    "GymnasiumSimulator with nested spaces": {"env__id": "Nested-v0", "record__infos": True},
    "StackedSimulator": {"env__id": "Nested-v0", "env__frame_stack": 3},
    "ProbedSimulator": {"env__id": "Walker2d-v4", "record__sim_state": True},
    "VariationColumns on the fast path": {"env__id": "Hopper-v4", "env__vary__model__body_mass": {"uniform": [1, 2]}},
    "VariationColumns with arguments": {"env__id": "Hopper-v4", "env__vary__kwargs__healthy_reward__uniform": [1, 9]},
    "WithCurrentPoses": {"env__id": "Hopper-v4"},
    "StoredSimulator": {"env__id": "Hopper-v4"},
    "BatchSimulator": {"env__id": f"py:{countdowns.__file__}:hoppers"},
}
# A vector environment steps all of its rows in one call, so its lanes neither wait nor have objects of their own.
with_separate_lanes = pytest.mark.parametrize(
    "collector", [name for name in CASES if name != "BatchSimulator"], indirect=True
)
ALL_LANES = np.arange(3)
SEED = 18  # With it, Nested-v0 lasts 20 steps.


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.current if name == "BatchSimulator" else ()) for name in CASES],
)
def collector(request):
    return resolved_for("random", **CASES[request.param]).collector


def make_simulator(collector):
    simulator = collector.simulator(len(ALL_LANES))
    return ProbedSimulator(simulator, collector.probes) if collector.probes else simulator


def stored_simulator(collector):
    """It has the episodes of the real one, for the seeds that these tests use."""
    scene, seeds = collector.simulator(len(ALL_LANES)), [SEED, SEED + 1, SEED + 20, SEED + 40]
    probes = pose_probes(scene.backend(0))
    episodes = [play_alone(ProbedSimulator(scene, probes), collector, 0, seed) for seed in seeds]
    layout = collector.layout.with_columns({path: probe.column for path, probe in probes.items()})

    def as_stored(path, row):
        key = {"terminations": "terminated", "truncations": "truncated"}.get(path, path)
        return np.array([step[key] for step in episodes[row] if key in step])

    reader = SimpleNamespace(layout=layout, table={"seed": np.array(seeds)}, as_stored=as_stored)
    return StoredSimulator(StoredSource(reader, "default", np.arange(4), np.arange(4)), len(ALL_LANES), scene)


@pytest.fixture
def simulator(collector, request):
    own_ways = {"StoredSimulator": stored_simulator, "WithCurrentPoses": lambda c: WithCurrentPoses(make_simulator(c))}
    make = own_ways.get(request.node.callspec.id, make_simulator)
    with closing(make(collector)) as simulator:
        yield simulator


def actions_for(collector, seeds, step):
    """A row of random actions for each seed, which depends on that seed and the step alone."""
    actions = RandomActions(collector.layout.action_space)
    uniforms = np.array([np.random.default_rng([seed, step]).random(actions.size) for seed in seeds])
    return actions.sample(uniforms, uniforms)


def row_of(outcome, row):
    columns = {path: values[row].copy() for path, values in outcome.columns.items()}
    return columns | {"terminated": outcome.terminated[row], "truncated": outcome.truncated[row]}


def play_alone(simulator, collector, lane, seed, most_steps=1000):
    """The reset and the steps of one episode, while no other lane moves."""
    rows = [simulator.reset(lane, seed)]
    for step in range(most_steps):
        rows.append(row_of(simulator.step(np.array([lane]), actions_for(collector, [seed], step)), 0))
        if rows[-1]["terminated"] or rows[-1]["truncated"]:
            break
    return tuple(rows)


def test_every_simulator_has_a_case():
    assert classes_with_methods("reset", "observe", "step") == {name.split()[0] for name in CASES}


def test_the_case_is_the_simulator_that_it_names(simulator, request):
    assert type(simulator).__name__ == request.node.callspec.id.split()[0]


def test_what_it_gives_fits_the_layout(simulator, collector):
    columns = collector.layout.columns
    state_paths = {path for path, column in columns.items() if column.extra_row}
    for lane in ALL_LANES.tolist():
        first_rows = simulator.reset(lane, SEED)
        assert {path: (row.shape, row.dtype) for path, row in first_rows.items()} == {
            path: (columns[path].shape, columns[path].dtype) for path in state_paths
        }
    lanes = np.array([0, 2])
    assert {path: (rows.shape, rows.dtype) for path, rows in simulator.observe(lanes).items()} == {
        path: ((2, *spec.shape), spec.dtype) for path, spec in collector.layout.observation_specs.items()
    }
    outcome = simulator.step(lanes, actions_for(collector, [1, 2], 0))
    assert state_paths | {"rewards"} <= outcome.columns.keys()
    for path, rows in outcome.columns.items():
        assert rows.shape == (2, *columns[path].shape)
        assert path == "rewards" or rows.dtype == columns[path].dtype
    for flags in (outcome.terminated, outcome.truncated):
        assert (flags.shape, flags.dtype) == ((2,), bool)


def test_infos_come_only_when_asked_for(simulator, collector, request):
    for lane in (0, 1):
        simulator.reset(lane, SEED)
    infos = simulator.step(np.array([0, 1]), actions_for(collector, [1, 2], 0)).infos
    if CASES[request.node.callspec.id].get("record__infos"):
        assert len(infos) == 2 and all(infos)
    else:
        assert infos is None


def test_an_episode_depends_on_its_seed_and_actions_alone(simulator, collector):
    first = play_alone(simulator, collector, 0, SEED)
    assert first[-1]["terminated"]
    play_alone(simulator, collector, 0, SEED + 1, most_steps=5)  # This one is abandoned in the middle.
    assert_same(play_alone(simulator, collector, 0, SEED), first)
    assert_same(play_alone(simulator, collector, 2, SEED), first)
    with pytest.raises(AssertionError):
        assert_same(play_alone(simulator, collector, 2, SEED + 1), first)


@with_separate_lanes
def test_lanes_do_not_affect_each_other(simulator, collector):
    seeds = [SEED, SEED + 20, SEED + 40]
    expected = [play_alone(simulator, collector, 0, seed, most_steps=5) for seed in seeds]
    found = [[simulator.reset(lane, seed)] for lane, seed in enumerate(seeds)]
    for lanes in ([0, 1, 2], [1], [0, 2], [0, 1, 2], [2], [0, 1], [0, 1, 2]):
        each_lanes_actions = [actions_for(collector, [seeds[lane]], len(found[lane]) - 1) for lane in lanes]
        actions = {path: np.concatenate([each[path] for each in each_lanes_actions]) for path in each_lanes_actions[0]}
        outcome = simulator.step(np.array(lanes), actions)
        for row, lane in enumerate(lanes):
            found[lane].append(row_of(outcome, row))
    assert_same(tuple(map(tuple, found)), tuple(expected))


def test_the_last_observation_is_the_final_one_and_no_reset_follows(simulator, collector):
    episode = play_alone(simulator, collector, 1, SEED)
    for path, observations in simulator.observe(np.array([1])).items():
        newest = observations[0, -1] if collector.layout.columns[path].stack else observations[0]
        assert_same(newest, episode[-1][path])
    assert any((episode[-1][path] != episode[0][path]).any() for path in collector.layout.observation_specs)


def test_what_it_has_given_never_changes_and_neither_do_the_actions(simulator, collector):
    given = [simulator.reset(lane, SEED) for lane in ALL_LANES.tolist()]
    actions = actions_for(collector, [1, 2, 3], 0)
    given += [simulator.observe(ALL_LANES), simulator.step(ALL_LANES, actions).columns]
    copies = [{path: values.copy() for path, values in arrays.items()} for arrays in given]
    for step in range(1, 4):
        simulator.step(ALL_LANES, actions_for(collector, [1, 2, 3], step))
    simulator.reset(0, SEED + 1)
    assert_same(tuple(given), tuple(copies))
    assert_same(actions, actions_for(collector, [1, 2, 3], 0))


@with_separate_lanes
def test_it_tells_which_lane_it_is_stepping(simulator, collector):
    simulator.current_lane = shared = np.full(1, -1, np.int64)
    for lane in (2, 1):
        play_alone(simulator, collector, lane, SEED, most_steps=1)
        assert shared[0] == lane


@with_separate_lanes
def test_each_lane_has_a_backend_of_its_own(simulator):
    for lane in (0, 1):
        simulator.reset(lane, SEED)
    assert simulator.backend(0) is simulator.backend(0) is not simulator.backend(1)
    assert simulator.environment(0) is not simulator.environment(1)
