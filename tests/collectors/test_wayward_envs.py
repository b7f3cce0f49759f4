"""An environment's episodes are recorded as its author means them, or else it is refused."""

import copy
import weakref

import numpy as np
import pytest
import wayward_envs
from helpers import OLD_GYMNASIUM, assert_replays, first_episodes, resolved_for

import rollpack
from rollpack import CollectionError, InputError
from rollpack.collectors.infos import InfoRules
from rollpack.collectors.recorder import Recorder
from rollpack.collectors.rollout import Rollout
from rollpack.collectors.trace import Trace
from rollpack.dataset.storage.episode_table import SUCCEEDED
from rollpack.dataset.storage.opening import open_dataset
from rollpack.report.health import warnings_about

WAYWARD = wayward_envs.__file__


def resolved(name, settings=None, **kwargs):
    return resolved_for("random", env__id=name, env__kwargs=kwargs, **settings or {})


def observed(name, settings=None, **kwargs):
    [episode] = first_episodes(resolved(name, settings, **kwargs), 1)
    return episode.arrays["observations"].ravel().tolist()


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_an_environment_that_resets_itself_gets_its_true_ending(key):
    recipe = resolved("Restarting-v0", {"record.infos": True}, key=key)
    [episode] = first_episodes(recipe, 1)
    assert episode.arrays["observations"].ravel().tolist() == [0, 1, 2, 3]
    assert episode.arrays["infos/time"].tolist() == [1, 2, 3] and episode.success == SUCCEEDED
    assert not {"infos/mass", f"infos/{key}"} & episode.arrays.keys()
    assert_replays(recipe, episode)


def test_wrappers_see_the_true_ending():
    assert observed("DoubledRestarting-v0") == [0, 2, 4, 6]
    assert observed("Restarting-v0", {"env.wrappers": ["wayward_envs:Doubled"], "env.frame_skip": 2}) == [0, 4, 6]


def test_gymnasiums_own_autoreset_loses_no_ending():
    assert observed("Ticker-v0", {"env.wrappers": ["AutoResetWrapper" if OLD_GYMNASIUM else "Autoreset"]})[-1] == 3


def test_a_planner_that_steps_a_shallow_copy_leaves_the_environment_alone():
    class MissingIds:
        def begin_episode(self, env):
            return env.unwrapped

        def __call__(self, observation, env, rng):
            copy.copy(env).step(1)
            return 0, env

    planned, plain = (
        first_episodes(resolved_for(policy, env__id="CartPole-v1"), 1)[0].arrays["observations"]
        for policy in (MissingIds(), lambda *_: (0, None))
    )
    np.testing.assert_array_equal(planned[:5], plain[:5])


def test_an_ending_that_is_lost_is_an_error():
    assert observed("Tidy-v0") == [0, 1, 2, 3]
    with pytest.raises(CollectionError, match=r"resets itself.*final_obs"):
        observed("Restarting-v0", key="elsewhere")
    with pytest.raises(CollectionError, match=r"resets itself.*record\.pixels"):
        observed("Restarting-v0", {"record.pixels": True})


def test_a_used_environment_is_freed_without_the_garbage_collector(monkeypatch):
    simulator = resolved("Ticker-v0").collector.simulator(1)
    monkeypatch.setattr("gc.collect", lambda: None)
    simulator.reset(0, 0)
    used = weakref.ref(simulator.environment(0).unwrapped)
    simulator.reset(0, 1)
    assert used() is None


@pytest.mark.parametrize("draws_in", ["reset", "step"])
@pytest.mark.parametrize("kind", ["numpy", "legacy", "python"])
def test_a_generator_that_ignores_the_seed_is_named(kind, draws_in):
    with pytest.raises(InputError, match=r"seeds itself: the random generator Dice\.parts\.dice .* super\(\)\.reset"):
        resolved("Dice-v0", kind=kind, draws_in=draws_in)


def test_starts_that_would_all_be_the_first_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="seeds itself: its first observation"):
        rollpack.collect("random", tmp_path / "d", env="Rota-v0", episodes=2)
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize("kwargs", [{"reseeds": True}, {"draws_in": "init"}, {"own_seed": -1}], ids=str)
def test_a_generator_that_does_not_repeat_itself_in_each_episode_is_let_be(kwargs):
    episodes = first_episodes(resolved("Dice-v0", **kwargs), 8)
    assert len({episode.arrays["observations"][0, 0] for episode in episodes}) == 8


@pytest.mark.parametrize(
    ("name", "wrappers", "culprit"),
    [
        ("Pendulum-v1", ["NormalizeObservation"], "NormalizeObservation"),
        ("Hopper-v4", ["NormalizeReward", "ClipAction"], "NormalizeReward"),
        ("NormalisedTicker-v0", [], "NormalizeReward"),
        ("Ticker-v0", ["wayward_envs:Doubled", "wayward_envs:Novelty", "wayward_envs:Doubled"], "Novelty"),
    ],
)
def test_a_wrapper_that_learns_is_refused(name, wrappers, culprit):
    with pytest.raises(InputError, match=rf"The wrapper {culprit} learns.*Remove it"):
        resolved(name, {"env.wrappers": wrappers, "env.frame_skip": 2})


@pytest.mark.current
def test_a_wrapper_that_carries_nothing_over_is_let_be():
    wrappers = [{"name": "wayward_envs:Novelty", "kwargs": {"forgets": True}}, "wayward_envs:frozen_normaliser"]
    assert observed("Ticker-v0", {"env.wrappers": wrappers}) == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(("start", "tick"), [(1.7e9, 1.0), (1.7e9, 60.0), (5e6, 0.01)])
def test_large_values_that_float32_would_blur_are_refused(start, tick):
    with pytest.raises(InputError, match=r"record\.float64"):
        resolved("Ticker-v0", start=start, tick=tick)
    kept = observed("Ticker-v0", {"record.float64": True}, start=start, tick=tick)
    assert kept == [start + tick * step for step in range(4)]


@pytest.mark.parametrize("length", [10, 10**6])
def test_so_are_values_that_grow_large_later(length):
    with pytest.raises(CollectionError, match=r"observations has large values.*record\.float64"):
        observed("Ticker-v0", jump=1.7e9, length=length)


def test_so_are_large_infos():
    with pytest.raises(CollectionError, match=r"infos/time has large values.*record\.float64"):
        observed("Ticker-v0", {"record.infos": True}, stamp=1.7e9)


@pytest.mark.parametrize(("start", "tick"), [(1e9 + 0.3, 1e6), (1e9 + 0.3, 0.0), (1.0, 1e-9)])
def test_rounding_that_blurs_nothing_is_let_be(start, tick):
    assert observed("Ticker-v0", start=start, tick=tick, length=150)[-1] == np.float32(start + 150 * tick)


def test_an_infinite_observation_is_an_error():
    with pytest.raises(CollectionError, match="row 2 of observations holds an infinite value"):
        observed("Ticker-v0", jump="-inf", jump_at=2)


def test_a_replay_takes_the_values_that_a_stored_dataset_may_hold():
    recipe = resolved("Ticker-v0", {"record.infos": True}, jump="inf", stamp=1.7e9)
    plan = recipe.plans["default"]
    simulator, rules = plan.simulator(1), InfoRules.of(recipe.recipe.record, plan.layout)
    recorder = Recorder(plan.layout, 1, "gzip", rules, is_replay=True)
    rollout = Rollout(simulator, plan.actor(simulator, 1), recorder, None, Trace.for_lanes(1))
    *_, [episode] = rollout.play(iter([plan.start_of(0)]))
    assert np.isinf(episode.arrays["observations"][1:]).all() and (episode.arrays["infos/time"] == 1.7e9).all()


def test_an_info_key_of_the_reset_alone_is_no_cause_for_a_warning(tmp_path):
    settings = {"record.infos": ["mass", "mas"]}
    data = rollpack.collect("random", tmp_path, env="Ticker-v0", imports=WAYWARD, episodes=1, settings=settings)
    assert data[0].metadata["reset_info"] == {"mass": 2.0}
    assert warnings_about(open_dataset(tmp_path)) == ["record.infos lists mas, which no step had. Check its spelling."]
