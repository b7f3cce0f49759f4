"""`--dry-run`: what a job still has to make, and the time and space that a short sample says it will take."""

import itertools
import math
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollpack.collectors.infos import INFO_REMEDY
from rollpack.collectors.trace import Trace
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage.scanner import Scrutiny
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.errors import InputError
from rollpack.jobs import machine
from rollpack.jobs.job import Job
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.recipes.schema import Recipe

_SAMPLE_SECONDS = 2.0


@dataclass(frozen=True)
class Estimate:
    """What is still missing of one source."""

    stored_episodes: int
    stored_steps: int
    missing_steps: int | None = 0  # It is None where nothing says how long an episode is.
    is_upper_bound: bool = False  # No episode of the sample ended, so the time limit stands in for their length.
    steps_per_second: float = math.inf  # This is for all workers together.
    bytes_per_step: float = 0.0


class _Sample(NamedTuple):
    steps_per_second: float  # This is for one worker.
    bytes_per_step: float
    mean_length: float | None  # It is None if no episode ended.


def estimate(job: Job) -> dict[str, Estimate]:
    """By source. Nothing is written."""
    dataset = job.scan(Scrutiny.CHECKSUMS)
    device, workers = _device_and_workers(job.recipe)
    estimates = {}
    for name, maker in job.resolved.makers.items():
        lengths = dataset.episodes_of(name)["length"]
        stored_episodes, stored_steps = len(lengths), int(lengths.sum())
        if job.planner(name).done:
            estimates[name] = Estimate(stored_episodes, stored_steps)
            continue
        sample = _take_sample(maker, job.header, device)
        known_length = float(lengths.mean()) if stored_episodes else sample.mean_length
        assumed_length = known_length or job.recipe.env.max_episode_steps or math.inf
        budget = maker.budget
        to_reach_episodes = (
            math.inf if budget.episodes is None else (budget.episodes - stored_episodes) * assumed_length
        )
        to_reach_steps = math.inf if budget.steps is None else max(budget.steps - stored_steps, 1)
        # Only whole episodes are stored, so nothing can be said of a budget that one endless episode may overrun.
        missing = min(to_reach_episodes, to_reach_steps) if assumed_length < math.inf else math.inf
        estimates[name] = Estimate(
            stored_episodes,
            stored_steps,
            missing_steps=round(missing) if missing < math.inf else None,
            is_upper_bound=known_length is None and missing == to_reach_episodes,
            steps_per_second=sample.steps_per_second * workers,
            bytes_per_step=sample.bytes_per_step,
        )
    return estimates


def _device_and_workers(recipe: Recipe) -> tuple[str, int]:
    if recipe.cluster is None:
        return machine.choose_devices(recipe.run.device)[0], recipe.run.workers or machine.usable_cores()
    device = machine.device_standing_in_for_nodes(recipe.run.device)
    return device, recipe.cluster.jobs * (recipe.run.workers or recipe.cluster.cpus)


def _take_sample(maker: EpisodeMaker, header: Header, device: str) -> _Sample:
    with closing(maker.rollout(Trace.for_lanes(maker.lanes(device)), device)) as rollout:
        steps = rollout.play(map(maker.start_of, itertools.count()))
        episodes = next(steps)  # The first step also makes the simulators, so it is not timed.
        started, untimed_steps = time.perf_counter(), rollout.simulated_steps
        while time.perf_counter() - started < _SAMPLE_SECONDS:
            episodes += next(steps)
        rate = (rollout.simulated_steps - untimed_steps) / (time.perf_counter() - started)
        time_limit = maker.recipe.env.max_episode_steps or math.inf
        mean_length = min(rollout.simulated_steps / len(episodes), time_limit) if episodes else None
        rollout.truncate_all()
        while not rollout.is_idle:
            episodes += rollout.step()
    writer = ShardWriter(Path(), header, maker.source_name, maker.recipe.run.compression, {})
    for episode in episodes:
        try:
            writer.add(episode)
        except ValueError as error:
            raise InputError(f"{error}. {INFO_REMEDY}.") from error
    return _Sample(rate, len(writer.content()) / rollout.simulated_steps, mean_length)
