"""Runs one source for a moment, to see what its steps cost in time and in space. Nothing is written."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rollpack.collectors.infos import INFO_REMEDY
from rollpack.collectors.rollout import Rollout
from rollpack.collectors.trace import Trace
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.errors import InputError
from rollpack.jobs.workers.simulation import Costs
from rollpack.recipes.episode_maker import EpisodeMaker

_SHARE_FOR_ONE_LANE = 0.15


class Sample(NamedTuple):
    costs: Costs
    bytes_per_step: float
    mean_length: float | None  # It is None if no episode ended.


class _Timing(NamedTuple):
    set_up: float  # It includes the first step, which makes the simulators.
    step: float  # This is for all lanes together.


def take_sample(maker: EpisodeMaker, header: Header, seconds: float) -> Sample:
    """It times a worker's usual lanes and a single lane. The costs of any other number follow from those two."""
    lanes, started = maker.lanes, time.perf_counter()
    with closing(maker.rollout(Trace.for_lanes(lanes))) as rollout:
        full, episodes = _time(rollout, maker, started, seconds)
        time_limit = maker.recipe.env.max_episode_steps or math.inf
        mean_length = min(rollout.simulated_steps / len(episodes), time_limit) if episodes else None
        rollout.truncate_all()
        while not rollout.is_idle:
            episodes += rollout.step()
        bytes_per_step = _size_of_shard(episodes, maker, header) / rollout.simulated_steps
    if lanes == 1:
        return Sample(Costs(full.set_up, 0, 0, full.step), bytes_per_step, mean_length)
    started = time.perf_counter()
    with closing(maker.rollout(Trace.for_lanes(1))) as rollout:
        single, _ = _time(rollout, maker, started, seconds * _SHARE_FOR_ONE_LANE)
    # The limits keep noise from making any cost negative.
    step_of_a_lane = min(max(full.step - single.step, 0) / (lanes - 1), full.step / lanes)
    new_lane = max(full.set_up - single.set_up, 0) / (lanes - 1)
    costs = Costs(single.set_up, new_lane, full.step - lanes * step_of_a_lane, step_of_a_lane)
    return Sample(costs, bytes_per_step, mean_length)


def _time(
    rollout: Rollout, maker: EpisodeMaker, started: float, seconds: float
) -> tuple[_Timing, list[EncodedEpisode]]:
    steps: Iterator[list[EncodedEpisode]] = rollout.play(map(maker.start_of, itertools.count()))
    episodes = next(steps)
    set_up_at, step_count = time.perf_counter(), 0
    while not step_count or time.perf_counter() - set_up_at < seconds:
        episodes += next(steps)
        step_count += 1
    return _Timing(set_up_at - started, (time.perf_counter() - set_up_at) / step_count), episodes


def _size_of_shard(episodes: list[EncodedEpisode], maker: EpisodeMaker, header: Header) -> int:
    writer = ShardWriter(Path(), header, maker.source_name, maker.recipe.run.compression, {})
    for episode in episodes:
        try:
            writer.add(episode)
        except ValueError as error:
            raise InputError(f"{error}. {INFO_REMEDY}.") from error
    return len(writer.content())
