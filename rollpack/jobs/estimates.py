"""`--dry-run`: what a command still has to make, and the time and space that this will take.

Each source is run for a moment, as one worker would run it, and that rate is taken for every worker that has episodes.
"""

import itertools
import math
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollpack.collectors.infos import INFO_REMEDY
from rollpack.collectors.trace import Trace
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.scanner import Scrutiny
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.errors import InputError
from rollpack.jobs.job import Job
from rollpack.recipes.plan import Plan
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.schema import Recipe
from rollpack.run import machine
from rollpack.run.gpus import Gpus

# The sources of one task share this much time for their samples, within these limits for each.
_SAMPLE_SECONDS_OF_A_TASK = 10
_SAMPLE_SECONDS = (0.1, 2.0)


@dataclass(frozen=True)
class Estimate:
    """What is still missing of one source."""

    stored_episodes: int
    stored_steps: int
    missing_steps: int | None = 0  # It is None where nothing says how long an episode is.
    is_upper_bound: bool = False  # No episode of the sample ended, so the time limit stands in for their length.
    steps_per_second: float = math.inf  # This is for all workers together, if they have no other source to make.
    bytes_per_step: float = 0.0
    busy_share: float = 1.0  # Its episodes can keep this share of the workers busy.


class Total(NamedTuple):
    """What a whole command will take."""

    seconds: float
    size: float
    workers: int
    is_upper_bound: bool


class _Sample(NamedTuple):
    steps_per_second: float
    bytes_per_step: float
    mean_length: float | None  # It is None if no episode ended.
    kept_steps: np.ndarray  # Each episode that ended has its length here, or 0 if `keep` rejects it.


def estimate(recipe: Recipe, folder: Path, access: PolicyAccess) -> tuple[Recipe, dict[str, Estimate]]:
    """The task's resolved recipe, and an estimate for each of its sources. Nothing is written."""
    with closing(Gpus(most=1)) as gpus:
        job = Job.for_recipe(recipe, folder, access if recipe.cluster else gpus.access_for(recipe, access))
        dataset = job.scan(Scrutiny.CHECKSUMS)
        choice = recipe.run.device
        device = gpus.device_standing_in_for_nodes(choice) if recipe.cluster else gpus.devices(choice)[0]
        missing = job.holdings().missing_ids()
        seconds = float(np.clip(_SAMPLE_SECONDS_OF_A_TASK / max(len(missing), 1), *_SAMPLE_SECONDS))
        estimates = {}
        for name, plan in job.resolved.plans.items():
            lengths = dataset.episodes_of(name)["length"]
            if name in missing:
                lanes = min(plan.lanes, math.ceil(missing[name].unfinished_ids() / _workers_of(recipe)))
                take_sample = _take_sample_of_kept if plan.limits else _take_sample
                sample = take_sample(plan.on(device), max(lanes, 1), job.header, seconds)
                estimates[name] = _estimate_source(plan, lengths, sample)
            else:
                estimates[name] = Estimate(len(lengths), int(lengths.sum()))
    return job.recipe, estimates


def total(tasks: list[tuple[Recipe, dict[str, Estimate]]]) -> Total | None:
    """The total of these estimates. There is none for a single source, or where a cluster's queue decides."""
    unfinished = [(recipe, each) for recipe, sources in tasks for each in sources.values() if each.missing_steps != 0]
    if len(unfinished) < 2 or any(recipe.cluster or each.missing_steps is None for recipe, each in unfinished):
        return None
    longest = with_all_workers_busy = size = 0.0
    for _, each in unfinished:
        steps = each.missing_steps or 0
        longest = max(longest, steps / each.steps_per_second)
        with_all_workers_busy += steps / each.steps_per_second * each.busy_share
        size += steps * each.bytes_per_step
    workers = max(_workers_of(recipe) for recipe, _ in unfinished)
    is_upper_bound = any(each.is_upper_bound for _, each in unfinished)
    return Total(max(longest, with_all_workers_busy), size, workers, is_upper_bound)


def _estimate_source(plan: Plan, lengths: np.ndarray, sample: _Sample) -> Estimate:
    budget, workers = plan.budget, _workers_of(plan.recipe)
    stored_episodes, stored_steps = len(lengths), int(lengths.sum())
    known_length = float(lengths.mean()) if stored_episodes else sample.mean_length
    length = known_length or plan.recipe.env.max_episode_steps
    if not sample.steps_per_second:
        return Estimate(stored_episodes, stored_steps, None, False, 0.0, sample.bytes_per_step)
    # Only whole episodes are stored, so nothing can be said of a budget that one endless episode may overrun.
    if length is None:
        rate = workers * sample.steps_per_second
        return Estimate(stored_episodes, stored_steps, None, False, rate, sample.bytes_per_step)
    to_reach_episodes = math.inf if budget.episodes is None else (budget.episodes - stored_episodes) * length
    to_reach_steps = math.inf if budget.steps is None else max(budget.steps - stored_steps, 1)
    missing = max(round(min(to_reach_episodes, to_reach_steps)), 1)
    busy_workers = min(workers, max(round(missing / length), 1))
    return Estimate(
        stored_episodes,
        stored_steps,
        missing_steps=missing,
        is_upper_bound=known_length is None and to_reach_episodes <= to_reach_steps,
        steps_per_second=busy_workers * sample.steps_per_second,
        bytes_per_step=sample.bytes_per_step,
        busy_share=busy_workers / workers,
    )


def _workers_of(recipe: Recipe) -> int:
    if recipe.cluster:
        return recipe.cluster.jobs * (recipe.run.workers or recipe.cluster.cpus)
    return recipe.run.workers or machine.usable_cores()


def _take_sample(plan: Plan, lanes: int, header: Header, seconds: float) -> _Sample:
    with closing(plan.rollout(Trace.for_lanes(lanes))) as rollout:
        steps = rollout.play(map(plan.start_of, itertools.count()))
        episodes = next(steps)  # The first step makes the simulators, so it is not timed.
        started, untimed_steps = time.perf_counter(), rollout.simulated_steps
        while rollout.simulated_steps == untimed_steps or time.perf_counter() - started < seconds:
            episodes += next(steps)
        rate = (rollout.simulated_steps - untimed_steps) / (time.perf_counter() - started)
        time_limit = plan.recipe.env.max_episode_steps or math.inf
        mean_length = min(rollout.simulated_steps / len(episodes), time_limit) if episodes else None
        kept_steps = np.array([episode.length * plan.keeps(episode) for episode in episodes], int)
        rollout.truncate_all()
        while not rollout.is_idle:
            episodes += rollout.step()
        return _Sample(rate, _size_of_shard(episodes, plan, header) / rollout.simulated_steps, mean_length, kept_steps)


def _take_sample_of_kept(plan: Plan, lanes: int, header: Header, seconds: float) -> _Sample:
    """A sample whose rate counts only the steps that `keep` lets pass. That is 0 if it has met none."""
    bare = plan.without_pictures()
    sample = tried = _take_sample(bare, lanes, replace(header, layout=bare.layout), seconds)
    if not tried.kept_steps.any():
        return sample._replace(steps_per_second=0.0)
    seconds_per_step = (tried.mean_length or 1) / tried.kept_steps.mean() / tried.steps_per_second
    if bare.layout != plan.layout:
        sample = _take_sample(plan, lanes, header, seconds)
        seconds_per_step += 1 / sample.steps_per_second
    mean_length = tried.kept_steps[tried.kept_steps > 0].mean()
    return sample._replace(steps_per_second=1 / seconds_per_step, mean_length=mean_length)


def _size_of_shard(episodes: list[EncodedEpisode], plan: Plan, header: Header) -> int:
    writer = ShardWriter(Path(), header, plan.source_name, plan.recipe.run.compression, {})
    for episode in episodes:
        try:
            writer.add(episode)
        except ValueError as error:
            raise InputError(f"{error}. {INFO_REMEDY}.") from error
    return len(writer.content())
