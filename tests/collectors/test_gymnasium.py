import subprocess
import sys

import numpy as np
import pytest
from helpers import TOYS, assert_same, cli, toy
from toy_envs import length_for

import rollpack
from rollpack.common.trees import map_leaves


def test_step_semantics_on_a_counting_environment(tmp_path):
    data = rollpack.collect("random", tmp_path, env="counter-V0", episodes=60, settings={"env.max_episode_steps": 290})
    assert [episode.id for episode in data] == list(range(60))
    assert len({episode.seed for episode in data}) == 60 and 290 in data.lengths and 1 in data.lengths
    for episode in data:
        steps = min(length_for(episode.seed), 290)
        terminated = episode.seed % 2 == 0 and steps < 290
        assert episode.observations.dtype == np.float32
        assert episode.observations.T.tolist() == [list(range(steps + 1)), [0, *episode.actions]]
        assert episode.rewards.tolist() == (10 * np.arange(1, steps + 1) + episode.actions).tolist()
        assert episode.score == episode.rewards.sum(dtype=float)
        assert episode.terminations.tolist() == [False] * (steps - 1) + [terminated]
        assert episode.truncations.tolist() == [False] * (steps - 1) + [not terminated]
        np.testing.assert_allclose(episode.log_probs, np.log(1 / 3))


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    options = {"record.infos": True, "run.shard_mb": 0.008}
    return rollpack.collect("random", tmp_path_factory.mktemp("n"), env="Nested-v0", episodes=12, settings=options)


def test_nested_spaces_and_reused_buffers(nested):
    env = nested.make_env()
    for episode in nested:
        nested.check({"observations": episode.observations, "actions": episode.actions, "infos": episode.infos})
        observation = env.reset(seed=episode.seed)[0]
        for step in range(len(episode)):
            assert_same(map_leaves(lambda column, step=step: column[step], episode.observations), observation)
            observation, reward, *_ = env.step(
                map_leaves(lambda column, step=step: column[step].copy(), episode.actions)
            )
            assert episode.rewards[step] == np.float32(reward)


def test_info_keys_that_come_and_go(nested):
    assert {episode.seed % 4 == 0 for episode in nested} == {True, False}
    for episode in nested:
        infos, steps = episode.infos, np.arange(1, len(episode) + 1)
        third = steps % 3 == 0
        assert "nothing" not in infos
        assert infos["trail"].tolist() == [[step, step] for step in steps] and infos["_trail"].all()
        assert infos["mixed"].tolist() == (steps + 0.5 * (episode.seed % 2)).tolist()
        assert infos["deep"]["word"].tolist() == ["é" * step * (step % 3 == 0) for step in steps.tolist()]
        assert infos["deep"]["flag"].tolist() == infos["deep"]["_flag"].tolist() == third.tolist()
        assert infos["env_raw_actions"].tolist() == (7 * third).tolist()
        assert infos["_rare"].tolist() == ((steps == 2) & (episode.seed % 4 == 0)).tolist()
        assert infos["rare"].tolist() == (5 * infos["_rare"]).tolist()


@pytest.mark.slow
def test_infos_do_not_depend_on_how_episodes_share_shards(nested, tmp_path):
    again = rollpack.collect(
        "random", tmp_path, env="Nested-v0", episodes=12, workers=1, settings={"record.infos": True}
    )
    assert again.digest == nested.digest
    for first, second in zip(again, nested, strict=True):
        assert_same(first.infos, second.infos)
    for folder in (tmp_path, nested.path):
        assert "all match" in cli("verify", folder, "--replay", "all", "--import", TOYS).stdout


def test_only_the_listed_infos_are_stored(tmp_path):
    data = rollpack.collect("random", tmp_path, env="Nested-v0", episodes=1, settings={"record.infos": ["trail"]})
    assert data[0].infos.keys() == {"trail", "_trail", "raw_actions"}


def test_a_script_may_register_its_own_environment_and_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import gymnasium, rollpack\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Mine(CartPoleEnv): pass\n"
        "gymnasium.register('Mine-v0', Mine, max_episode_steps=3)\n"
        "print(rollpack.collect('random', 'out', env='Mine-v0', episodes=4).total_steps)\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "12\n"


@pytest.mark.slow
def test_a_namesake_of_an_atari_game_is_not_taken_for_it(tmp_path):
    assert "float32[2] -> Discrete(3)" in cli("collect", *toy("Tetris-v0"), "-o", tmp_path, "--episodes", 1).stdout
    assert "all match" in cli("verify", tmp_path, "--replay", "all", "--import", TOYS).stdout
    assert "--import" in cli("verify", tmp_path, "--replay", "all", status=2).stderr


@pytest.mark.slow
def test_an_info_key_that_differs_between_shards_costs_that_key_alone(tmp_path):
    flags = ["--episodes", 2, "--workers", 1, "--set", "record.infos=['steps', 'board', 'scoer']"]
    for part in ("0/2", "1/2"):
        done = cli("collect", *toy("Tetris-v0"), "-o", tmp_path, *flags, "--part", part)
    assert "infos/board changes from" in done.stderr and "lists scoer, which no step had" in done.stdout
    assert [episode.infos.keys() for episode in rollpack.load(tmp_path)] == [{"steps", "_steps"}] * 2
    cli("verify", tmp_path)
