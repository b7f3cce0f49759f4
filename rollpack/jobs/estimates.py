"""`--dry-run`: what a command still has to make, and the time and space that this will take.

A short sample of each source gives its costs. The time is that of a simulation of the workers with those costs.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.storage.scanner import Scrutiny
from rollpack.jobs import machine
from rollpack.jobs.gpus import Gpus
from rollpack.jobs.job import Job
from rollpack.jobs.node import what_tasks_share
from rollpack.jobs.sampled_costs import Sample, take_sample
from rollpack.jobs.workers.planner import Planner
from rollpack.jobs.workers.simulation import Costs, SimulatedSource, SimulatedTask, simulate
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.schema import Recipe

# The sources of one task share this much time for their samples, within these limits for each.
_SAMPLE_SECONDS_OF_A_TASK = 10
_SAMPLE_SECONDS = (0.1, 2.0)
# Only this many episodes for each lane are simulated. All before them run with every lane full, which is plain to add.
_SIMULATED_ROUNDS = 2
_UPDATES_OF_A_WORKER = 20


@dataclass(frozen=True)
class Estimate:
    """What is still missing of one source."""

    stored_episodes: int
    stored_steps: int
    missing_steps: int | None = 0  # It is None where nothing says how long an episode is.
    is_upper_bound: bool = False  # No episode of the sample ended, so the time limit stands in for their length.
    steps_per_second: float = math.inf  # This is for all workers together, if they have no other source to make.
    bytes_per_step: float = 0.0


class Total(NamedTuple):
    seconds: float
    size: float
    workers: int
    is_upper_bound: bool


class _Lack(NamedTuple):
    """A source's missing episodes, which are taken to be of one length."""

    episodes: int
    length: int
    lanes: int
    costs: Costs


class _TaskLack(NamedTuple):
    recipe: Recipe
    sources: list[_Lack]
    seconds_to_prepare: float


class Estimator:
    def __init__(self, access: PolicyAccess) -> None:
        self._access = access
        self._tasks: list[_TaskLack] = []
        self._size = 0.0
        self._has_a_total = True
        self._is_upper_bound = False

    def estimate(self, recipe: Recipe, folder: Path) -> tuple[Recipe, dict[str, Estimate]]:
        """The task's resolved recipe, and an estimate for each of its sources. Nothing is written."""
        with closing(Gpus(most=1)) as gpus:
            started = time.perf_counter()
            access = self._access if recipe.cluster else gpus.access_for(recipe, self._access)
            job = Job.for_recipe(recipe, folder, access)
            dataset = job.scan(Scrutiny.CHECKSUMS)
            task = _TaskLack(recipe, [], time.perf_counter() - started)
            choice = recipe.run.device
            device = gpus.device_standing_in_for_nodes(choice) if recipe.cluster else gpus.devices(choice)[0]
            unfinished = job.unfinished_planners()
            seconds = float(np.clip(_SAMPLE_SECONDS_OF_A_TASK / max(len(unfinished), 1), *_SAMPLE_SECONDS))
            estimates = {}
            for name, maker in job.resolved.makers.items():
                lengths = dataset.episodes_of(name)["length"]
                if name in unfinished:
                    sample = take_sample(maker.on(device), job.header, seconds)
                    estimates[name] = self._estimate_source(maker, lengths, sample, task)
                else:
                    estimates[name] = Estimate(len(lengths), int(lengths.sum()))
        self._tasks += [task] if task.sources else []
        return job.recipe, estimates

    def total(self) -> Total | None:
        """For all tasks so far. There is none for a single source, or where a cluster's queue decides."""
        if not self._has_a_total or sum(len(task.sources) for task in self._tasks) < 2:
            return None
        seconds = 0.0
        for _, neighbours in itertools.groupby(self._tasks, lambda task: what_tasks_share(task.recipe)):
            tasks = list(neighbours)
            seconds += _seconds_for(tasks, _workers_of(tasks[0].recipe))
        workers = max(_workers_of(task.recipe) for task in self._tasks)
        return Total(seconds, self._size, workers, self._is_upper_bound)

    def _estimate_source(self, maker: EpisodeMaker, lengths: np.ndarray, sample: Sample, task: _TaskLack) -> Estimate:
        recipe, budget = maker.recipe, maker.budget
        stored_episodes, stored_steps = len(lengths), int(lengths.sum())
        known_length = float(lengths.mean()) if stored_episodes else sample.mean_length
        length = known_length or recipe.env.max_episode_steps
        jobs = recipe.cluster.jobs if recipe.cluster else 1
        self._has_a_total &= length is not None and not recipe.cluster
        # Only whole episodes are stored, so nothing can be said of a budget that one endless episode may overrun.
        if length is None:
            rate = jobs * _workers_of(recipe) * maker.lanes / sample.costs.of_a_step(maker.lanes)
            return Estimate(stored_episodes, stored_steps, None, False, rate, sample.bytes_per_step)
        to_reach_episodes = math.inf if budget.episodes is None else (budget.episodes - stored_episodes) * length
        to_reach_steps = math.inf if budget.steps is None else max(budget.steps - stored_steps, 1)
        missing = max(round(min(to_reach_episodes, to_reach_steps)), 1)
        episodes = budget.episodes - stored_episodes if budget.episodes else math.inf
        episodes = max(int(min(episodes, math.ceil(missing / length))), 1)
        lack = _Lack(divide_rounding_up(episodes, jobs), max(round(length), 1), maker.lanes, sample.costs)
        task.sources.append(lack)
        self._size += missing * sample.bytes_per_step
        is_upper_bound = known_length is None and to_reach_episodes <= to_reach_steps
        self._is_upper_bound |= is_upper_bound
        return Estimate(
            stored_episodes,
            stored_steps,
            missing_steps=missing,
            is_upper_bound=is_upper_bound,
            steps_per_second=missing / _seconds_for([_TaskLack(recipe, [lack], 0)], _workers_of(recipe)),
            bytes_per_step=sample.bytes_per_step,
        )


def _workers_of(recipe: Recipe) -> int:
    """On one machine."""
    return recipe.run.workers or (recipe.cluster.cpus if recipe.cluster else machine.usable_cores())


def _always(length: int) -> Callable[[int], int]:
    return lambda _episode_id: length


def _seconds_for(tasks: Sequence[_TaskLack], workers: int) -> float:
    simulated, seconds_with_full_lanes, least_seconds = [], 0.0, 0.0
    for task in tasks:
        sources = []
        for episodes, length, lanes, costs in task.sources:
            in_one_round = workers * lanes
            rounds_left_out = max(episodes // in_one_round - _SIMULATED_ROUNDS, 0)
            episodes -= rounds_left_out * in_one_round
            seconds_with_full_lanes += rounds_left_out * length * costs.of_a_step(lanes)
            least_seconds += math.ceil(episodes / lanes) * length * costs.of_a_step(min(episodes, lanes)) / workers
            planner = Planner(Budget(episodes=episodes), {}, length)
            sources.append(SimulatedSource(planner, lanes, costs, _always(length)))
        simulated.append(SimulatedTask(sources, task.seconds_to_prepare))
    return seconds_with_full_lanes + simulate(simulated, workers, least_seconds / _UPDATES_OF_A_WORKER).seconds
