"""What policies/base.py promises of an `Actor`, for every one that rollpack has. Add a new one to `CASES`."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import toy_envs  # noqa: F401 - registers them
from helpers import assert_same, classes_with_methods, resolved_for

import rollpack
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.opening import open_dataset
from rollpack.recipes.plan import actor_request
from rollpack.replay.groups import replay_groups
from rollpack.replay.plan import ReplayPlan

LANES = 3
STEPS = 70  # Random numbers are drawn for 64 steps at a time, so this goes past the first block.
EXTRAS = {"record__values": True, "record__distribution": True}
COUNTING_POLICY = """
def make(observation_space, action_space):
    def policy(observation, count, rng):
        count = (count or 0) + 1
        return int(observation[0] * 100 + count + rng.integers(2)) % 2, count, 0.0
    return policy
"""


class Case(NamedTuple):
    plan: object
    wrapped: bool = False  # If true, it is the actor that a rollout gets, and otherwise the policy's own.


def maker_for(policy, **overrides):
    return resolved_for(policy, **overrides).plans["default"]


def python_case(folder, **overrides):
    path = folder / f"counting_{folder.name}.py"
    path.write_text(COUNTING_POLICY)
    return Case(maker_for(f"py:{path}:make", env__id="CartPole-v1", **overrides))


def network_case(_folder):
    def function(observations, state):
        return observations[:, :2] + state, state / 2 + observations[:, 2:]

    return Case(maker_for(rollpack.Network(function, state_size=2), env__id="CartPole-v1", record__rnn_state=True))


def chunked_network_case(_folder):
    def function(observations, state):
        return (observations + np.tile(state, 2)).reshape(-1, 2, 2).repeat(2, axis=1), state / 2 + observations[:, 2:]

    network = rollpack.Network(function, state_size=2)
    return Case(maker_for(network, env__id="CartPole-v1", chunk=3, record__distribution=True))


def chunked_function_case(_folder):
    def policy(observation, count, rng):
        count = (count or 0) + 1
        return observation[0] + rng.normal(count, 1, (4, 1)), count, 0.0

    return Case(maker_for(policy, env__id="Pendulum-v1", chunk=3))


def sb3_case(folder):
    from sb3_contrib import RecurrentPPO

    RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs={"lstm_hidden_size": 16}).save(folder / "Pendulum-v1")
    return Case(maker_for(folder))


def replay_case(folder):
    settings = {"env.max_episode_steps": STEPS}
    stored = open_dataset(rollpack.collect("demo:hopper", folder, episodes=LANES, workers=1, settings=settings).path)
    plan = maker_for("demo:hopper")
    [group] = replay_groups(stored, ColumnReader.of(stored))
    replay = ReplayPlan(plan.recipe, "default", stored.layout, plan.collector, group.sources["default"])
    return Case(replay, wrapped=True)


CASES = {
    "RandomActor": lambda _: Case(maker_for("random", env__id="Nested-v0")),
    "NetworkActor with a GRU": lambda _: Case(maker_for("demo:hopper", epsilon=0.3, record__rnn_state=True, **EXTRAS)),
    "NetworkActor with convolutions": lambda _: Case(maker_for("demo:pong", **EXTRAS)),
    "NetworkActor with portable arithmetic": lambda _: Case(
        maker_for("demo:hopper", portable=True, epsilon=0.3, **EXTRAS)
    ),
    "NetworkActor on torch": sb3_case,
    "PythonActor": python_case,
    "NetworkActor around a function": network_case,
    "NetworkActor with chunks": chunked_network_case,
    "PythonActor with chunks": chunked_function_case,
    "ExploringActor": lambda folder: python_case(folder, epsilon=0.3),
    "ClippingActor": lambda _: Case(maker_for("demo:hopper"), wrapped=True),
    "NewLifeActor": lambda _: Case(maker_for("random", env__id="atari_breakout"), wrapped=True),
    "TaughtActor": lambda _: Case(maker_for("demo:hopper", teacher="random", teacher_share=1), wrapped=True),
    "ReplayActor": replay_case,
}
NEED_CURRENT = ("NetworkActor on torch",)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.current) if name in NEED_CURRENT else name for name in CASES],
)
def case(request, tmp_path_factory):
    return CASES[request.param](tmp_path_factory.mktemp("policy"))


@pytest.fixture
def actor(case):
    plan = case.plan
    if not case.wrapped:
        request = actor_request(plan.source, plan.recipe.record, plan.collector)
        yield plan.policies[0].policy.actor(replace(request, lanes=LANES))
        return
    with closing(plan.collector.simulator(LANES)) as simulator:
        yield plan.actor(simulator, LANES)


def observations_for(case, places):
    """A row for each (episode id, step), which depends on those alone."""
    rows = {}
    for path, spec in case.plan.layout.observation_specs.items():
        if spec.kind == "Text":
            rows[path] = np.zeros(len(places), spec.dtype)
            continue
        generators = [np.random.default_rng(place) for place in places]
        values = np.array([generator.uniform(0, 1 if spec.continuous else 255, spec.shape) for generator in generators])
        rows[path] = values.clip(*spec.bounds()).astype(spec.dtype)
    return rows


def begin(actor, lane, episode_id):
    actor.begin(lane, episode_id, noise_seed=1000 + episode_id)


def row_of(decision, row):
    return {path: np.array(values[row]) for path, values in decision.items()}


def act_alone(actor, case, lane, episode_id, steps=STEPS):
    begin(actor, lane, episode_id)
    decisions = [actor.act(np.array([lane]), observations_for(case, [(episode_id, step)])) for step in range(steps)]
    return tuple(row_of(decision, 0) for decision in decisions)


def test_every_actor_has_a_case():
    assert classes_with_methods("begin", "act") == {name.split()[0] for name in CASES}


def test_the_case_is_the_actor_that_it_names(actor, request):
    assert type(actor).__name__ == request.node.callspec.id.split()[0]


def test_what_it_gives_fits_the_layout(actor, case):
    layout = case.plan.layout
    for lane in (0, 2):
        begin(actor, lane, lane)
    decision = actor.act(np.array([0, 2]), observations_for(case, [(0, 0), (2, 0)]))
    assert {*layout.action_specs, "log_probs", *getattr(actor, "columns", ())} <= decision.keys()
    for path, rows in decision.items():
        assert rows.shape == (2, *layout.columns[path].shape)
        assert path == "log_probs" or rows.dtype == layout.columns[path].dtype
    assert np.isfinite(decision["log_probs"]).all()
    for path, spec in layout.action_specs.items():
        may_need_clipping = spec.continuous and not case.wrapped
        assert may_need_clipping or spec.in_bounds(decision[path])


def test_an_episode_does_not_depend_on_its_lane_or_on_what_came_before(actor, case):
    first = act_alone(actor, case, 0, episode_id=1)
    other = act_alone(actor, case, 0, episode_id=2, steps=9)
    assert_same(act_alone(actor, case, 0, episode_id=1), first)
    assert_same(act_alone(actor, case, 2, episode_id=1), first)
    with pytest.raises(AssertionError):
        assert_same(other, first[:9])


def test_a_row_does_not_depend_on_which_other_lanes_act(actor, case):
    expected = [act_alone(actor, case, 0, episode_id) for episode_id in range(LANES)]
    found = [[] for _ in range(LANES)]
    for lane in range(LANES):
        begin(actor, lane, lane)
    random = np.random.default_rng(0)
    while unfinished := [lane for lane in range(LANES) if len(found[lane]) < STEPS]:
        lanes = [lane for lane in unfinished if random.random() < 0.7] or unfinished
        decision = actor.act(np.array(lanes), observations_for(case, [(lane, len(found[lane])) for lane in lanes]))
        for row, lane in enumerate(lanes):
            found[lane].append(row_of(decision, row))
    assert_same(tuple(map(tuple, found)), tuple(expected))


def test_it_changes_neither_the_observations_nor_an_earlier_decision(actor, case):
    lanes, places = np.arange(LANES), [(lane, 0) for lane in range(LANES)]
    for lane in range(LANES):
        begin(actor, lane, lane)
    observations = observations_for(case, places)
    decision = actor.act(lanes, observations)
    copy = {path: values.copy() for path, values in decision.items()}
    actor.act(lanes, observations_for(case, [(lane, 1) for lane in range(LANES)]))
    assert_same(decision, copy)
    assert_same(observations, observations_for(case, places))


def test_a_policy_that_forgets_acts_as_if_it_had_seen_nothing_before(actor, case):
    if case.wrapped:
        assert not hasattr(actor, "forget"), "only a policy's own actor is asked to forget"
        return
    # Both lanes draw the same random numbers, but see different observations until they forget them.
    lanes = np.array([0, 1])
    for lane in lanes.tolist():
        begin(actor, lane, 0)
    for step in range(5):
        actor.act(lanes, observations_for(case, [(0, step), (1, step)]))
    actor.forget(lanes)
    decision = actor.act(lanes, observations_for(case, [(0, 5), (0, 5)]))
    assert_same(row_of(decision, 0), row_of(decision, 1))
