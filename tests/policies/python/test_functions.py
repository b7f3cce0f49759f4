import subprocess
import sys

import numpy as np
import pytest
from helpers import cli, info, resolved_for

import rollpack
from rollpack.policies.base import NoDistributionError

MODULE = """
def make(observation_space, action_space):
    def policy(observation, count, rng):
        count = (count or 0) + 1
        return rng.integers(action_space.n) if count % 2 else 0, count, -0.5
    return policy
"""


@pytest.mark.slow
def test_a_factory_with_state_and_noise(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    job = ["--env", "CartPole-v1", "--episodes", 6]
    cli("collect", "py:mine:make", *job, "-o", "a", "--set", "run.lanes=1", cwd=tmp_path)
    cli("collect", f"py:{tmp_path}/mine.py:make", *job, "-o", tmp_path / "b")
    assert info(tmp_path / "a")["digest"] == info(tmp_path / "b")["digest"]
    data = rollpack.load(tmp_path / "a")
    assert any(episode.actions.any() for episode in data)
    assert all(not episode.actions[1::2].any() and (episode.log_probs == -0.5).all() for episode in data)
    (tmp_path / "mine.py").write_text(MODULE.replace("% 2", "% 3"))
    assert "mine.py has been edited" in cli("collect", "py:mine:make", *job, "-o", "a", status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize("policy", ["random", lambda *_: (0, None)])
def test_deterministic_is_refused_with_an_error_of_its_own(policy):
    with pytest.raises(NoDistributionError):
        resolved_for(policy, env__id="CartPole-v1", deterministic=True)
    with pytest.raises(rollpack.InputError) as refusal:
        resolved_for(policy, env__id="CartPole-v1", temperature=2.0)
    assert not isinstance(refusal.value, NoDistributionError)


def test_an_object(tmp_path):
    [episode] = rollpack.collect(lambda seen, *_: (3 * seen[:1], None), tmp_path, env="Pendulum-v1", episodes=1)
    assert np.isnan(episode.log_probs).all()
    assert episode.actions.tolist() == (3 * episode.observations[:-1, :1]).clip(-2, 2).tolist()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda *_: (2, None), "not in the action space"),
        (lambda *_: 0, "must return"),
        (lambda *_: 1 / 0, "ZeroDivision"),
        (lambda *_: (0, None, -np.inf), "its log_prob is infinite"),
    ],
)
def test_a_faulty_policy(tmp_path, policy, message):
    with pytest.raises(rollpack.CollectionError, match=f"episode 0, step 0: .*{message}"):
        rollpack.collect(policy, tmp_path, env="CartPole-v1", episodes=1)


SCRIPT = """
import sys, torch, rollpack
class Policy(torch.nn.Linear):
    names = {"left", "right", "up"}
    def __call__(self, observation, state, rng):
        return int(self.forward(torch.from_numpy(observation)).argmax()), None, np.zeros(1)
import numpy as np
torch.manual_seed(int(sys.argv[1]))
rollpack.collect(Policy(4, 2), "out", env="CartPole-v1", episodes=1)
"""


@pytest.mark.slow
def test_a_torch_object_is_known_again_by_its_weights(tmp_path):
    def run(seed):
        return subprocess.run([sys.executable, "-c", SCRIPT, str(seed)], cwd=tmp_path, capture_output=True, text=True)

    assert [run(0).returncode, run(0).returncode] == [0, 0]
    assert "holds another dataset" in run(1).stderr


def test_the_command_flushes_a_file_that_a_factory_leaves_open(tmp_path):
    (tmp_path / "noting.py").write_text(
        "import os\n"
        "notes = open(f'notes-{os.getpid()}', 'w')\n"
        "def make(observation_space, action_space):\n"
        "    notes.write('made')\n"
        "    return lambda observation, state, rng: (0, state)\n"
    )
    cli("collect", "py:noting.py:make", "--env", "CartPole-v1", "--episodes", 1, "-o", "out", cwd=tmp_path)
    assert any("made" in path.read_text() for path in tmp_path.glob("notes-*"))
