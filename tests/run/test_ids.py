"""The ids that a run hands out, driven by make-believe workers."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollpack.dataset.schema.budget import Budget
from rollpack.run.ids import WHOLE, IdsToTry, MissingIds, Part


def simulate(planner, length_of, workers, lanes, tick, deaths=()):
    """Returns the lengths that were finished, by id, and the steps simulated."""
    running, finished, simulated = [{} for _ in range(workers)], {}, 0
    unsealed = [[] for _ in range(workers)]
    for turn in itertools.count():
        if planner.done:
            return finished, simulated
        assert turn < 10**6, "it never ends"
        number = turn % workers
        held, ended = running[number], []
        for episode_id, steps in list(held.items()):
            held[episode_id] = min(steps + tick, length_of(episode_id))
            simulated += held[episode_id] - steps
            if held[episode_id] == length_of(episode_id):
                assert episode_id not in finished
                ended.append((episode_id, held.pop(episode_id)))
        finished.update(ended)
        unsealed[number] += [episode_id for episode_id, _ in ended]
        planner.update(number, ended, held)
        if turn in deaths:
            planner.give_back(number, unsealed[number])
            finished = {key: length for key, length in finished.items() if key not in unsealed[number]}
            running[number], unsealed[number] = {}, []
            continue
        held.update(dict.fromkeys(planner.grant(number, lanes - len(held), workers), 0))
        running[number] = {key: steps for key, steps in held.items() if key < planner.first_unwanted_id}


@given(
    lengths=st.lists(st.sampled_from([1, 2, 3, 40, 500]), min_size=1, max_size=30),
    budget=st.tuples(st.none() | st.integers(1, 80), st.none() | st.integers(1, 3000)).filter(any),
    stored=st.sets(st.integers(0, 60)),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(1, 60)),
    part=st.sampled_from([WHOLE, Part(0, 3), Part(2, 3)]),
    deaths=st.sets(st.integers(0, 40), max_size=4),
    limit=st.sampled_from([None, 500]),
)
def test_every_id_that_counts_is_made(lengths, budget, stored, shape, part, deaths, limit):
    def length_of(episode_id):
        return lengths[episode_id % len(lengths)]

    stored = {key: length_of(key) for key in stored if key % part.of == part.number}
    finished, _ = simulate(MissingIds(Budget(*budget), stored, limit, part), length_of, *shape, deaths)
    episodes, steps = budget
    needed, total = set(), 0
    for episode_id in itertools.count(part.number, part.of):
        if (episodes and episode_id >= episodes) or (steps and total * part.of >= steps):
            break
        needed.add(episode_id)
        total += length_of(episode_id)
    assert needed - stored.keys() <= finished.keys()
    assert not finished.keys() & stored.keys()
    assert steps or finished.keys() <= needed


@pytest.mark.parametrize(
    ("low", "high", "limit", "budget", "workers", "lanes", "most_waste"),
    [
        (1000, 1000, 1000, 2_000_000, 2, 128, 0),
        (200, 1000, 1000, 900_000, 2, 128, 0.03),
        (130, 400, 27_000, 60_000, 2, 8, 0.03),
        (27_000, 27_000, 27_000, 500_000, 16, 8, 0),
        (5000, 27_000, 27_000, 500_000, 16, 8, 0.1),
    ],
)
def test_little_is_thrown_away(low, high, limit, budget, workers, lanes, most_waste):
    lengths = np.random.default_rng(0).integers(low, high + 1, 10_000)
    _, simulated = simulate(MissingIds(Budget(steps=budget), {}, limit), lengths.item, workers, lanes, 10)
    kept = lengths.cumsum()[lengths.cumsum().searchsorted(budget)]
    assert 0 <= 1 - kept / simulated <= most_waste


def test_few_episodes_are_spread_over_the_workers():
    planner = MissingIds(Budget(episodes=6), {}, 1000)
    assert [planner.grant(worker, 128, 3) for worker in range(3)] == [[0, 1], [2, 3], [4, 5]]


@settings(max_examples=300)
@given(data=st.data())
def test_ids_to_try_end_with_the_lowest_that_pass(data):
    """Workers finish in any order, and some die with episodes that they have not saved."""
    lengths = data.draw(st.lists(st.sampled_from([0, 0, 0, 1, 2, 9]), min_size=1, max_size=60))
    budget = data.draw(st.sampled_from([Budget(1), Budget(8), Budget(steps=12), Budget(5, 15)]))
    earlier = data.draw(st.sets(st.integers(0, len(lengths) - 1)))
    to_store = {number for number in earlier if lengths[number] and number % 3 == 0}
    ids = IdsToTry(budget, {number: lengths[number] for number in earlier}, to_store, max_attempts=len(lengths))
    saved, random = earlier - to_store, data.draw(st.randoms(use_true_random=True))
    running, unsaved = [[], [], []], [[], [], []]
    while not ids.done:
        worker = random.randrange(3)
        running[worker] = [number for number in running[worker] if number < ids.first_unwanted_id]
        running[worker] += ids.grant(worker, 4 - len(running[worker]), 3, speculate=random.random() < 0.2)
        if random.random() < 0.1:
            ids.give_back(worker, unsaved[worker])
            running[worker], unsaved[worker] = [], []
        elif running[worker]:
            unsaved[worker].append(running[worker].pop(random.randrange(len(running[worker]))))
            ids.update(worker, [(unsaved[worker][-1], lengths[unsaved[worker][-1]])], {})

    kept, tried = [], 0
    while tried < len(lengths) and len(kept) != budget.episodes and sum(kept) < (budget.steps or 10**9):
        kept += [lengths[tried]] * bool(lengths[tried])
        tried += 1
    assert (ids.finished, ids.steps, ids.first_unwanted_id) == (len(kept), sum(kept), tried)
    assert saved.union(*unsaved) >= set(range(tried))
    assert ids.has_given_up == (len(kept) != budget.episodes and sum(kept) < (budget.steps or 10**9))
