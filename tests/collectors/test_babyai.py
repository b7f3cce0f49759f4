"""BabyAI's levels, against minigrid itself and against JAT's published scores."""

import gymnasium
import numpy as np
import pytest
from helpers import ROOT, assert_replays, first_columns, first_episodes, resolved_for

import rollpack
from rollpack.collectors.babyai import LEVELS
from rollpack.dataset.storage.opening import open_dataset
from rollpack.recipes.request import read_request
from rollpack.replay.verifying import compare_with_replay
from rollpack.report.health import warnings_about

pytestmark = [pytest.mark.current, pytest.mark.filterwarnings("ignore")]

# The bot is stuck once a random action has opened a box.
WITH_BOXES = "babyai_move_two_across_s8n9"


def test_the_shipped_recipe_has_every_level():
    recipes = read_request(ROOT / "configs/jat-babyai.toml", {}).recipes
    assert len(LEVELS) == 39
    assert {name: recipe.expected_return for name, recipe in recipes.items()} == {
        name: level.expert_return for name, level in LEVELS.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", LEVELS)
def test_every_level_repeats_replays_and_is_solved(name):
    resolved = resolved_for("expert", env__id=name)
    episodes = first_episodes(resolved, 6, lanes=4)
    assert [each.digest for each in first_episodes(resolved, 2, lanes=1)] == [each.digest for each in episodes[:2]]
    assert_replays(resolved, episodes[-1])
    finished = [episode for episode in episodes if not episode.arrays["infos/gave_up"].any()]
    assert len(finished) >= 3 and all(episode.success == 1 for episode in finished)
    assert np.mean([episode.score for episode in finished]) == pytest.approx(LEVELS[name].expert_return, abs=0.12)


def test_an_episode_is_what_minigrid_and_its_bot_give(capsys):
    from minigrid.utils.baby_ai_bot import BabyAIBot

    [episode] = first_episodes(resolved_for("expert", env__id="BabyAI-PutNextLocal-v0"), 1)
    assert capsys.readouterr().out == ""
    env = gymnasium.make("BabyAI-PutNextLocal-v0")
    observation, _ = env.reset(seed=episode.seed)
    bot = BabyAIBot(env)
    for step, action in enumerate(episode.arrays["actions"]):
        assert episode.arrays["observations/mission"][step].decode() == observation["mission"]
        assert np.array_equal(episode.arrays["observations/image"][step], observation["image"])
        assert action == bot.replan()
        observation, reward, terminated, _, _ = env.step(action)
    assert terminated and episode.score == pytest.approx(reward)


@pytest.mark.slow
def test_a_bot_that_is_stuck_is_truncated_and_marked_and_replays(tmp_path):
    bot = 'policy = "expert", epsilon = 0.5'
    (tmp_path / "mixed.toml").write_text(
        f'[sources]\nbot = {{ {bot}, keep = "all" }}\nrandom = {{ policy = "random", episodes = 1 }}'
    )
    data = rollpack.collect(tmp_path / "mixed.toml", tmp_path / "d", env=WITH_BOXES, workers=1)
    gave_up = [episode for episode in data if episode.infos["gave_up"].any()]
    assert 0 < len(gave_up) < 10
    for episode in gave_up:
        assert episode.infos["gave_up"].tolist() == episode.truncations.tolist() and not episode.terminations.any()
        assert (episode.source, episode.score, episode.actions[-1]) == ("bot", 0, 6)
    stored = open_dataset(data.path)
    assert stored.success_rates() == {"bot": 1 - len(gave_up) / 10, "random": 0}
    assert any(f"gave up in {len(gave_up)} of 10" in warning for warning in warnings_about(stored))
    assert not compare_with_replay(stored, None).differences

    # By default those episodes are left out, since they are no demonstrations.
    finished = data.filter(source="bot", successful=True)
    (tmp_path / "default.toml").write_text(f"sources.bot = {{ {bot}, episodes = {len(finished)} }}")
    kept = rollpack.collect(tmp_path / "default.toml", tmp_path / "k", env=WITH_BOXES, workers=1)
    assert kept.digest == finished.digest and kept.recipe["sources"]["bot"]["keep"] == {"gave_up": False}


def test_a_bot_that_plans_for_too_long_gives_up(monkeypatch):
    monkeypatch.setattr("rollpack.envs.babyai_level._MOST_PLANNING_STEPS", 0)
    [episode] = first_episodes(resolved_for("expert", env__id="babyai_go_to_obj"), 1)
    assert episode.arrays["infos/gave_up"].tolist() == [True]


def test_a_recorded_recipe_without_keep_still_gives_every_episode():
    recipe = ROOT / "tests/dataset/frozen/v2/babyai/recipe.toml"
    assert resolved_for(recipe).plans["default"].limits is None


def test_the_bot_labels_a_students_steps_until_it_gives_up():
    short = {"env__max_episode_steps": 60}
    episodes = first_episodes(resolved_for("random", env__id="babyai_pickup_loc", teacher="expert", **short), 6)
    alone = first_episodes(resolved_for("random", env__id="babyai_pickup_loc", **short), 6)
    assert [each.arrays["actions"].tolist() for each in episodes] == [each.arrays["actions"].tolist() for each in alone]
    masks = [episode.arrays["infos/_teacher_actions"].tolist() for episode in episodes]
    assert all(mask == sorted(mask, reverse=True) for mask in masks) and set().union(*masks) == {True, False}


def test_the_bot_mends_its_plan_after_a_random_action():
    episodes = first_episodes(resolved_for("expert", env__id="babyai_put_next_local", epsilon=0.2), 20)
    chances = np.exp(
        np.concatenate([episode.arrays["log_probs"][~episode.arrays["infos/gave_up"]] for episode in episodes])
    )
    np.testing.assert_allclose(np.unique(chances), [0.2 / 7, 0.8 + 0.2 / 7], 1e-6)
    assert np.mean([episode.success for episode in episodes]) >= 0.8


def test_exploration_leaves_the_last_step_of_a_stuck_bot_alone():
    episodes = first_episodes(resolved_for("expert", env__id=WITH_BOXES, epsilon=0.5), 12)
    last_actions = [episode.arrays["actions"][-1] for episode in episodes if episode.arrays["infos/gave_up"][-1]]
    assert len(last_actions) > 2 and set(last_actions) == {6}


def test_repeated_actions_are_refused_for_the_bot_alone():
    with pytest.raises(rollpack.InputError, match=r"BabyAI's without env\.frame_skip"):
        resolved_for("expert", env__id="babyai_go_to_local", env__frame_skip=2)
    [episode] = first_episodes(resolved_for("random", env__id="babyai_one_room_s8", env__frame_skip=2), 1)
    assert 0 < len(episode.arrays["actions"]) <= 32


def test_the_missions_of_any_minigrid_task_are_text():
    columns = first_columns("random", env__id="minigrid:MiniGrid-Empty-5x5-v0")
    assert set(columns["observations/mission"]) == {b"get to the green goal square"}


@pytest.mark.parametrize("wrappers", [[], ["minigrid.wrappers:ImgObsWrapper"]])
def test_an_episodes_instruction_is_its_mission(tmp_path, wrappers):
    options = {"env": "babyai_go_to_obj", "episodes": 6, "workers": 1, "settings": {"env.wrappers": wrappers}}
    data = rollpack.collect("expert", tmp_path, **options)
    level = gymnasium.make("BabyAI-GoToObj-v0")
    missions = [level.reset(seed=episode.seed)[0]["mission"] for episode in data]
    assert data.instructions.tolist() == missions and len(set(missions)) > 1
