"""What a recipe can give a policy in Python: arguments, files, exploration and a look at the environment."""

import shutil

import lab_envs  # noqa: F401 - registers them
import numpy as np
import pytest
from helpers import DEMOS, cli, first_columns, first_episodes, info, resolved_for

import rollpack
from rollpack.policies import references

CARTPOLE = {"env__id": "CartPole-v1"}


def test_epsilon_has_true_log_probs_where_the_policy_was_certain():
    def policy(observation, step, rng):
        step = (step or 0) + 1
        return (1, step, 0.0) if step % 2 else (1, step)

    columns = first_columns(policy, env__id="Walk-v0", env__max_episode_steps=600, epsilon=0.3)
    assert np.mean(columns["actions"] == 1) == pytest.approx(0.8, abs=0.05)
    np.testing.assert_allclose(
        np.exp(columns["log_probs"][::2]), np.where(columns["actions"][::2] == 1, 0.8, 0.1), 1e-6
    )
    assert np.isnan(columns["log_probs"][1::2]).all()


def test_noise_is_independent_of_the_policys_own_random_numbers():
    def policy(observation, state, rng):
        return -0.5 * rng.standard_normal(1), None

    noisy, plain = (
        first_columns(policy, env__id="Pendulum-v1", noise=noise)["infos/raw_actions"] for noise in (0.5, 0.0)
    )
    added = (noisy - plain)[:, 0]
    assert added.std() == pytest.approx(0.5, rel=0.15) and abs(np.corrcoef(added, plain[:, 0])[0, 1]) < 0.2


class Oracle:
    def begin_episode(self, env):
        return env.unwrapped.goal

    def __call__(self, observation, goal, rng):
        return 1 + int(np.sign(goal - observation[1])), goal


def test_the_hook_sees_each_episodes_own_environment():
    episodes = first_episodes(resolved_for(Oracle(), env__id="Walk-v0"), 8, lanes=3)
    ends = [episode.arrays["observations"][-1, 1] for episode in episodes]
    assert ends == [np.random.default_rng(episode.seed).integers(1, 8) for episode in episodes]
    assert episodes[0].arrays["observations"].shape == (11, 2)


class Reaching:
    def begin_episode(self, env):
        return env.unwrapped

    def __call__(self, observation, env, rng):
        return (env.get_body_com("target") - env.get_body_com("fingertip"))[:2] + env.goal, env


def test_the_hook_sees_the_same_on_mujocos_fast_path():
    fast, slow = (resolved_for(Reaching(), env__id="Reacher-v4", env__fast_path=path) for path in (True, False))
    assert fast.collector.on_fast_path
    for ours, theirs in zip(first_episodes(fast, 3, lanes=3), first_episodes(slow, 3, lanes=1), strict=True):
        np.testing.assert_array_equal(ours.arrays["actions"], theirs.arrays["actions"])


@pytest.mark.slow
def test_an_expert_that_keeps_its_environment_in_itself_gets_a_copy_for_each_episode(tmp_path):
    class Keeping:
        def begin_episode(self, env):
            self.env = env.unwrapped

        def __call__(self, observation, state, rng):
            return 1 + int(np.sign(self.env.goal - self.env.position)), None

    assert info(rollpack.collect(Keeping(), tmp_path, env="Walk-v0", episodes=40).path)["success_rate"] == 1


POLICY = """
from pathlib import Path
from helper_{tag} import number_in

def make(observation_space, action_space, first, scale):
    numbers = [number_in(first), number_in(Path(__file__).parents[1] / "weights/second"), number_in("weights/third")]
    return lambda observation, state, rng: ([scale * sum(numbers)], None)
"""
RECIPE = """
policy = "py:code/policy_{tag}.py:make"
files = ["weights/first", "weights/second", "weights/third", "code/helper_{tag}.py"]
kwargs = {{ first = "weights/first", scale = 0.125 }}
episodes = 1
env = {{ id = "Pendulum-v1", max_episode_steps = 3 }}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Modules stay imported, so each test's have names of their own."""
    tag = abs(hash(tmp_path))
    contents = {
        f"code/policy_{tag}.py": POLICY.format(tag=tag),
        f"code/helper_{tag}.py": "def number_in(path):\n    return int(open(path).read())",
        "recipe.toml": RECIPE.format(tag=tag),
        **{f"weights/{name}": str(2**power) for power, name in enumerate(["first", "second", "third"])},
    }
    for name, content in contents.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(content)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.slow
def test_a_colleague_makes_it_again_from_the_dataset_alone(project, tmp_path):
    data = rollpack.collect("recipe.toml", tmp_path / "data")
    assert data[0].actions.tolist() == [[0.875]] * 3
    for path in [*project.glob("weights/*"), *project.glob("code/helper*")]:
        path.write_text("0")
    cli("collect", data.path / "recipe.toml", "-o", tmp_path / "again")
    assert info(tmp_path / "again")["digest"] == data.digest

    shutil.rmtree(project / "code")
    assert first_columns(tmp_path / "again/recipe.toml")["actions"].tolist() == [[0.875]] * 3
    [kept] = tmp_path.glob("again/policies/*/local/code/policy*.py")
    kept.write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    assert "policy_" in cli("collect", tmp_path / "again/recipe.toml", "-o", tmp_path / "no", status=2).stderr
    assert "have been altered" in cli("verify", tmp_path / "again", status=1).stdout
    assert not (tmp_path / "sprung").exists()


def test_arguments_and_the_content_of_files_are_part_of_the_identity_but_paths_are_not(project):
    def identity(**overrides):
        return resolved_for("recipe.toml", **overrides).header.identity

    original = identity()
    assert identity(kwargs__scale=0.25) != original
    shutil.copy("weights/first", "moved")
    listed = ["moved", "weights/second", "weights/third", *project.glob("code/helper*")]
    assert identity(kwargs__first="moved", files=list(map(str, listed))) == original
    (project / "weights/third").write_text("5")
    assert identity() != original


@pytest.mark.slow
@pytest.mark.current
def test_a_file_from_the_hub(project, tmp_path, hub):
    hub.add("lab/agent", {"runs/first": b"9"})
    recipe = (project / "recipe.toml").read_text()
    (project / "recipe.toml").write_text(recipe.replace("weights/first", "hf:lab/agent/runs/first"))
    cli("collect", "recipe.toml", "-o", tmp_path / "data", env=hub.environment)
    assert rollpack.load(tmp_path / "data")[0].actions[0] == 1.875
    assert [path.read_text() for path in tmp_path.glob("data/policies/*/hub/*/first")] == ["9"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"files": ["weights"]}, "weights, which is not a file"),
        ({"kwargs__scael": 1}, "unexpected keyword argument 'scael'"),
        ({"sources__default__policy": "random"}, "`kwargs` is for a py: policy"),
        ({"deterministic": True}, "neither deterministic nor temperature"),
    ],
)
def test_mistakes_are_named(project, overrides, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for("recipe.toml", **overrides)


def test_expert_needs_a_task_that_has_one_unless_it_is_a_folder_with_a_policy(tmp_path):
    with pytest.raises(rollpack.InputError, match="This task has no expert"):
        resolved_for("expert", **CARTPOLE)
    (tmp_path / "expert").mkdir()
    assert references.normalise("expert", tmp_path) == "expert"
    shutil.copytree(DEMOS / "hopper", tmp_path / "expert", dirs_exist_ok=True)
    assert references.normalise("expert", tmp_path) == str(tmp_path / "expert")


IN_A_PACKAGE = """
from .first import FIRST

def make(observation_space, action_space):
    def policy(observation, state, rng):
        from agents.second import SECOND
        return [FIRST + SECOND + float(open({gain!r}).read())], None
    return policy
"""


@pytest.mark.slow
@pytest.mark.parametrize("by_absolute_path", [False, True])
def test_late_imports_and_reads_get_the_copies_or_are_refused(tmp_path, by_absolute_path):
    (tmp_path / "agents").mkdir()
    gain = str(tmp_path / "gain") if by_absolute_path else "gain"
    (tmp_path / "agents/expert.py").write_text(IN_A_PACKAGE.format(gain=gain))
    (tmp_path / "agents/__init__.py").touch()
    listed = {"agents/first.py": "FIRST = {}", "agents/second.py": "SECOND = {}", "gain": "{}"}
    for name, text in listed.items():
        (tmp_path / name).write_text(text.format(0.25))
    job = ["py:agents.expert:make", "--env", "Pendulum-v1", "--episodes", 1, "--set", f"files={list(listed)}"]
    cli("collect", *job, "-o", "data", cwd=tmp_path)
    for name, text in listed.items():
        (tmp_path / name).write_text(text.format(-1))
    done = cli("collect", "data/recipe.toml", "-o", "again", cwd=tmp_path, status=int(by_absolute_path))
    if by_absolute_path:
        assert "gain, which has changed since it was pinned" in done.stderr
    else:
        assert (rollpack.load(tmp_path / "again")[0].actions == 0.75).all()
