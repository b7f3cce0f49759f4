"""Each episode's task as a sentence."""

import pytest
from helpers import cli, collect_darts, replayed

import rollpack

SUITE = """
policy = "random"
episodes = 2
env.max_episode_steps = 3
run.workers = 1
tasks.atari_pong.env.instruction = "Return the ball."
tasks.mujoco_hopper.env.instruction = "Hop."
tasks.CartPole-v1 = {}
"""


@pytest.mark.slow
def test_each_task_of_a_suite_has_its_own(tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    cli("collect", tmp_path / "suite.toml", "-o", tmp_path / "suite")
    for task, instruction in (("atari_pong", "Return the ball."), ("mujoco_hopper", "Hop."), ("CartPole-v1", None)):
        assert [each.instruction for each in rollpack.load(tmp_path / "suite" / task)] == [instruction] * 2


def test_a_join_keeps_each_episodes(tmp_path):
    left = collect_darts(tmp_path / "left", episodes=2, env__instruction=" Aim left. ", record__infos=True)
    right = collect_darts(tmp_path / "right", episodes=1, env__instruction="Vise à droite.", seed=1)
    assert left.instructions.tolist() == ["Aim left."] * 2
    joined = left.join(right)[::-1]
    for data in (joined, joined.save(tmp_path / "saved")):
        assert data.instructions.tolist() == ["Vise à droite.", "Aim left.", "Aim left."]
        batch = next(data.sampler(32, columns=["source", "episode_index"]))
        assert data.instructions[batch["episode_index"]].tolist() == [
            "Vise à droite." if data.sources[source].startswith("right") else "Aim left." for source in batch["source"]
        ]
    joined.make_env().close()


@pytest.mark.slow
def test_only_a_replay_changes_it(tmp_path):
    def collect(episodes, **settings):
        options = {"env": "CartPole-v1", "episodes": episodes, "workers": 1, "settings": settings}
        return rollpack.collect("random", tmp_path / "data", **options)

    data = collect(2)
    with pytest.raises(rollpack.InputError, match=r"env\.instruction"):
        collect(3, **{"env.instruction": "Balance."})
    for name, original in (("whole", data), ("part", data[1:].save(tmp_path / "selection"))):
        copy = replayed(original, tmp_path / name, "--set", "env.instruction=Balance, please.")
        assert (copy.digest, copy[0].instruction) == (original.digest, "Balance, please.")
        assert replayed(copy, tmp_path / f"{name}-again")[0].instruction == "Balance, please."


@pytest.mark.parametrize("instruction", [" ", 7, "x" * 5000], ids=["blank", "number", "long"])
def test_it_must_be_a_sentence(tmp_path, instruction):
    with pytest.raises(rollpack.InputError, match=r"env\.instruction"):
        collect_darts(tmp_path, env__instruction=instruction)
