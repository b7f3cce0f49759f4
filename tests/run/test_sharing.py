"""The sharing of workers between sources, played through by the simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated_workers import Costs, SimulatedSource, SimulatedTask, simulate

from rollpack.dataset.schema.budget import Budget
from rollpack.run.ids import MissingIds

ONE_SECOND_A_STEP = Costs(set_up=1, new_lane=0, step=0, step_of_a_lane=1)


def source(budget, lengths, lanes=16, costs=ONE_SECOND_A_STEP, limit=None):
    return SimulatedSource(MissingIds(budget, {}, limit), lanes, costs, lambda number: lengths[number % len(lengths)])


@pytest.mark.parametrize(
    ("lengths_by_task", "workers", "seconds"),
    [
        ([100] * 8, 2, 404),
        ([100] * 8, 1, 808),
        ([100], 64, 101),
        ([300, 100, 100, 100], 2, 303),
    ],
)
def test_tasks_of_one_game_each(lengths_by_task, workers, seconds):
    tasks = [SimulatedTask([source(Budget(episodes=1), [length])]) for length in lengths_by_task]
    outcome = simulate(tasks, workers, update_seconds=10)
    assert outcome.seconds == seconds and outcome.steps == sum(lengths_by_task)
    assert outcome.busy_share == pytest.approx((sum(lengths_by_task) + len(tasks)) / (seconds * workers))


def test_a_suite_of_few_long_games_keeps_a_large_node_busy_and_wastes_little():
    random = np.random.default_rng(0)
    costs = Costs(set_up=1, new_lane=0.2, step=3e-4, step_of_a_lane=7e-4)
    games = [
        np.minimum(random.lognormal(np.log(typical), 0.4, 999), 27_000).astype(int) for typical in [9000, 40_000] * 28
    ]
    sources = [source(Budget(steps=500_000), lengths.tolist(), costs=costs, limit=27_000) for lengths in games]
    outcome = simulate([SimulatedTask([each], seconds_to_prepare=1) for each in sources], 64, update_seconds=2)
    kept = sum(lengths.cumsum()[lengths.cumsum().searchsorted(500_000)] for lengths in games)
    assert outcome.busy_share > 0.85 and kept <= outcome.steps < 1.1 * kept


@given(
    tasks=st.lists(
        st.lists(
            st.tuples(st.none() | st.integers(1, 30), st.none() | st.integers(1, 900)).filter(any),
            min_size=1,
            max_size=3,
        ),
        min_size=1,
        max_size=4,
    ),
    lengths=st.lists(st.sampled_from([1, 3, 40, 200]), min_size=1, max_size=9),
    workers=st.integers(1, 7),
    lanes=st.integers(1, 9),
    limit=st.sampled_from([None, 200]),
    preparing=st.sampled_from([0, 50]),
)
def test_every_source_meets_its_budget(tasks, lengths, workers, lanes, limit, preparing):
    made = [[source(Budget(*budget), lengths, lanes, limit=limit) for budget in budgets] for budgets in tasks]
    assert 0 < simulate([SimulatedTask(sources, preparing) for sources in made], workers, 25).busy_share <= 1
    for budgets, sources in zip(tasks, made, strict=True):
        for (episodes, steps), each in zip(budgets, sources, strict=True):
            assert each.ids.finished == episodes or each.ids.steps >= steps
