"""Where the rollout loop ends episodes, on an environment whose observation counts its steps."""

import itertools
from contextlib import closing

import pytest
from helpers import resolved_for
from lab_envs import rightwards

from rollpack.collectors.seeds import EpisodeStart
from rollpack.collectors.trace import Trace


@pytest.fixture
def rollout():
    plan = resolved_for(rightwards, env__id="Walk-v0", env__max_episode_steps=5).plans["default"]
    with closing(plan.rollout(Trace.for_lanes(2))) as rollout:
        yield rollout


def start(episode_id, max_steps=None):
    return EpisodeStart(episode_id, env_seed=0, noise_seed=0, max_steps=max_steps)


def test_each_episode_is_truncated_at_its_own_limit_or_at_the_recipes(rollout):
    starts = itertools.starmap(start, enumerate([3, None, 1, 9, 2]))
    episodes = {episode.id: episode.arrays for finished in rollout.play(starts) for episode in finished}
    for episode_id, length in enumerate([3, 5, 1, 5, 2]):
        arrays = episodes[episode_id]
        assert arrays["observations"][:, 0].tolist() == list(range(length + 1))
        assert arrays["truncations"].tolist() == [False] * (length - 1) + [True]
        assert not arrays["terminations"].any()
    assert rollout.simulated_steps == 16


def test_a_cancelled_episode_frees_its_lane_and_leaves_nothing_behind(rollout):
    rollout.start(start(0))
    rollout.start(start(7))
    rollout.step()
    rollout.cancel_from(1)
    rollout.start(start(1))
    assert rollout.steps_by_episode() == {0: 1, 1: 0}
    lengths = {episode.id: episode.length for finished in rollout.play(iter([])) for episode in finished}
    assert lengths == {0: 5, 1: 5}
