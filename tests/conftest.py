import os
import signal

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

import pytest
from helpers import needs
from hub_server import Hub
from hypothesis import HealthCheck, settings
from local_slurm import running_slurm

import rollpack

# A shell's background jobs ignore SIGINT, nohup ignores SIGHUP, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def noted_paths_stay_out_of_the_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def hopper(tmp_path_factory):
    """Shared, so a test that changes it works on a copy."""
    folder = tmp_path_factory.mktemp("hopper") / "data"
    options = {"env.max_episode_steps": 120, "run.shard_mb": 0.02}
    return rollpack.collect("demo:hopper", folder, episodes=8, workers=1, settings=options)


@pytest.fixture(scope="session")
def breakout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("breakout") / "data"
    return rollpack.collect("random", folder, env="atari_breakout", episodes=3, workers=1, settings={"run.lanes": 1})


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path / "hub-cache")
    yield server
    server.stop()


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("slurm")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with running_slurm(folder):
        yield


@pytest.fixture(scope="session")
def opengl():
    from rollpack.envs.mujoco.camera import find_driver

    try:
        find_driver()
    except rollpack.InputError as error:
        needs(False, str(error))
