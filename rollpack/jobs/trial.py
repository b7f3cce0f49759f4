"""Short rollouts in this process that store nothing: for `--dry-run`, and to compare checkpoints."""

import itertools
import math
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rollpack.collectors.rollout import new_trace, play
from rollpack.dataset.inventory import Depth
from rollpack.dataset.writer import ShardWriter
from rollpack.errors import InputError
from rollpack.jobs import machine
from rollpack.jobs.job import Assignment
from rollpack.jobs.run import Run

_SAMPLE_SECONDS = 2.0


def sampled_returns(assignment: Assignment, episodes: int) -> list[float]:
    """Of the very episodes that `collect` would make first."""
    with closing(assignment.rollout(new_trace(min(episodes, assignment.lanes("cpu"))), "cpu")) as rollout:
        return [each.score for finished in play(rollout, map(assignment.ticket, range(episodes))) for each in finished]


@dataclass(frozen=True)
class Estimate:
    """What is still missing of one source."""

    stored_episodes: int
    stored_steps: int
    missing_steps: int | None = 0  # None where nothing says how long an episode is
    at_most: bool = False  # no episode of the sample ended, so the time limit stands in for their length
    steps_per_second: float = math.inf  # of all workers together
    bytes_per_step: float = 0.0


def estimate(run: Run) -> dict[str, Estimate]:
    recipe, stored = run.job.recipe, run.survey(Depth.CHECKSUMS).episodes
    if recipe.run.executor == "local":
        device, workers = machine.choose_devices(recipe.run.device)[0], recipe.run.workers or machine.usable_cores()
    else:  # this machine stands in for the nodes
        cluster = getattr(recipe, recipe.run.executor)
        device, workers = machine.choose_devices("cpu" if recipe.run.device == "cpu" else "auto")[0], 0
        workers = cluster.jobs * (recipe.run.workers or cluster.cpus)
    estimates = {}
    for index, (name, source) in enumerate(recipe.sources.items()):
        lengths = stored["length"][stored["source"] == index]
        episodes, steps = len(lengths), int(lengths.sum())
        if run.planner(name).done:
            estimates[name] = Estimate(episodes, steps)
            continue
        rate, size, length = _sample(run.job.assignment(name), device)
        length = float(lengths.mean()) if episodes else length
        assumed = length or recipe.env.max_episode_steps or math.inf
        by_episodes = math.inf if source.episodes is None else (source.episodes - episodes) * assumed
        missing = min(by_episodes, math.inf if source.steps is None else max(source.steps - steps, 1))
        at_most = not length and missing == by_episodes
        estimates[name] = Estimate(
            episodes, steps, round(missing) if missing < math.inf else None, at_most, rate * workers, size
        )
    return estimates


def _sample(assignment: Assignment, device: str) -> tuple[float, float, float | None]:
    """One worker's steps a second, the bytes of a step, and the mean length if any episode ended."""
    tickets = map(assignment.ticket, itertools.count())
    with closing(assignment.rollout(new_trace(assignment.lanes(device)), device)) as rollout:
        steps = play(rollout, tickets)
        episodes = next(steps)  # which pays for making the simulators
        started, warm_up = time.perf_counter(), rollout.simulated_steps
        while time.perf_counter() - started < _SAMPLE_SECONDS:
            episodes += next(steps)
        rate = (rollout.simulated_steps - warm_up) / (time.perf_counter() - started)
        limit = assignment.recipe.env.max_episode_steps or math.inf
        length = min(rollout.simulated_steps / len(episodes), limit) if episodes else None
        rollout.truncate_all()
        episodes += rollout.step() if len(rollout.lanes) else []
    writer = ShardWriter(Path(), assignment.header, assignment.name, assignment.recipe.run.compression, {})
    for episode in episodes:
        try:
            writer.add(episode)
        except ValueError as error:
            raise InputError(f"{error}. List the keys to store in record.infos.") from error
    return rate, len(writer.content()) / rollout.simulated_steps, length
