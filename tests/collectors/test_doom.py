"""The ViZDoom family: its settings, its datasets, and the end of its processes."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tomli_w
from helpers import cli, first_episodes, resolved_for, save_experiment, start_cli, untrained_experiment, wait_for

import rollpack
from rollpack.collectors import registry
from rollpack.collectors.settings import RecordSettings
from rollpack.policies.base import TrainingEnv
from rollpack.policies.sample_factory.policy import SampleFactoryPolicy


def collector_as_trained(folder, env=None, **config):
    save_experiment(folder, {"env": "doom_basic", **config}, {}, name="checkpoint.pth")
    checkpoint = folder / "checkpoint.pth"
    training = SampleFactoryPolicy(folder / "config.json", checkpoint.read_bytes(), checkpoint).training_env
    return registry.collector_for(registry.EnvSettings(**env or {}), RecordSettings(), training)


def test_the_bundled_policy_plays_well():
    episodes = first_episodes(resolved_for("demo:doom"), 30, lanes=2)
    assert np.mean([episode.arrays["rewards"].sum() for episode in episodes]) > 0.7


def test_the_flags_of_training_apply_unless_the_recipe_sets_them(tmp_path, caplog):
    flags = {"res_w": 64, "res_h": 48, "wide_aspect_ratio": True}
    config = {"env_frameskip": 2, "env_framestack": 4, "pixel_format": "HWC", "num_bots": 3, **flags}
    collector = collector_as_trained(tmp_path, {"kwargs": {"res_w": 50}}, **config)
    assert collector.env.kwargs == flags | {"res_w": 50, "channels_last": True}
    assert "env.kwargs.res_w is 50, but the policy was trained with 64" in caplog.text
    assert (collector.env.frame_skip, collector.env.max_episode_steps, collector.frame_rate) == (2, 150, 17.5)
    with closing(collector.make_env()) as env:
        assert env.reset(seed=0)[0].shape == (48, 50, 3) and env.render().shape == (144, 256, 3)
        assert env.step(0)[4]["game_reward"] == -2


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ({"id": "doom_duel"}, {}, "doom_duel has several agents"),
        ({"id": "doom_basik"}, {}, "Did you mean doom_basic"),
        ({"max_episode_steps": 76}, {}, "ends by itself after 75 steps"),
        ({"kwargs": {"res_ww": 3}}, {}, "unknown key res_ww. Did you mean res_w"),
        ({"kwargs": {"num_bots": 3}}, {}, "env.kwargs of doom_basic: unknown key num_bots"),
        ({}, {"res_h": 0}, "the policy's config: res_h should be"),
        ({}, {"env_frameskip": 0}, "the policy's config: frame_skip should be"),
        ({}, {"env": "doom_duel_bots", "num_agents": 2}, "other players than bots"),
        ({}, {"env": "doom_duel_bots", "num_humans": 1}, "other players than bots"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, env, config, message):
    save_experiment(tmp_path, {"env": "doom_basic"} | config, {}, name="checkpoint.pth")
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for(tmp_path, **{f"env__{key}": value for key, value in env.items()})


def test_policies_that_saw_other_screens_cannot_share_a_dataset(tmp_path):
    sources = {
        name: {"policy": str(untrained_experiment(tmp_path / name, "doom_basic", wide_aspect_ratio=name == "wide"))}
        for name in ("narrow", "wide")
    }
    (tmp_path / "both.toml").write_text(tomli_w.dumps({"sources": sources}))
    with pytest.raises(rollpack.InputError, match=r"different env\.kwargs\.wide_aspect_ratio"):
        resolved_for(tmp_path / "both.toml")


def test_a_missing_map_names_what_to_install(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "sf_examples" else find_spec(name))
    with pytest.raises(rollpack.InputError, match=r"needs the map battle\.wad.* --no-deps sample-factory==2\.1\.1"):
        resolved_for("random", env__id="doom_battle")


def test_a_namesake_in_gymnasiums_registry_stays_the_users(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("doom_basic", gymnasium.spec("CartPole-v1").entry_point)
    monkeypatch.setitem(gymnasium.registry, "doom_basic", spec)
    collector = registry.collector_for(registry.EnvSettings(id="doom_basic"), RecordSettings(), TrainingEnv())
    assert collector.layout.observation_space.shape == (4,)


WITHOUT_TORCH = """
import sys, rollpack
rollpack.collect("demo:doom", "one", episodes=12, workers=1, settings={"run.lanes": 1})
assert not {"torch", "sample_factory"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.current
def test_a_dataset_repeats_replays_and_exports(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    data = rollpack.load(tmp_path / "one")
    other = rollpack.collect("demo:doom", tmp_path / "two", episodes=12, workers=2, settings={"run.lanes": 2})
    assert other.digest == data.digest
    rollpack.export(data, tmp_path / "doom.thin", "thin")
    assert rollpack.import_dataset(tmp_path / "doom.thin", tmp_path / "expanded", workers=1).digest == data.digest

    cli("video", data.path, "-o", tmp_path / "doom.mp4")  # It fails if the replay strays.
    rollpack.export(data, tmp_path / "doom-v0", "minari")
    stated = json.loads((tmp_path / "doom-v0/data/metadata.json").read_text())["env_spec"]
    episode = data[7]
    for env in (data.make_env(), gymnasium.make(gymnasium.envs.registration.EnvSpec.from_json(stated))):
        with closing(env):
            seen = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.actions)]
        assert np.array_equal(seen, episode.observations)
    assert not list(tmp_path.glob("_vizdoom*"))


class Games:
    """Finds the games of a command, and all else that it has started, by the temporary folder that it is given."""

    def __init__(self, folder):
        self.folder = folder
        self.temporary = folder / "temporary"
        self.temporary.mkdir()
        self.ids = set()

    def start(self, *flags):
        job = ["collect", "random", "--env", "doom_basic", "-o", "data", "--episodes", "1M", "--workers", 1]
        variables = os.environ | {"TMPDIR": str(self.temporary)}
        return start_cli(*job, "--set", "run.lanes=2", *flags, cwd=self.folder, env=variables, process_group=0)

    def processes(self):
        """Each has its arguments and its parent."""
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"TMPDIR={self.temporary}\0".encode() in (path / "environ").read_bytes():
                    parent = int((path / "stat").read_text().rpartition(")")[2].split()[1])
                    found[int(path.name)] = (path / "cmdline").read_text().split("\0"), parent
        return found

    def running(self):
        """The parent of each game."""
        games = {pid: each for pid, each in self.processes().items() if each[0][0].endswith("/vizdoom")}
        self.ids |= {words[words.index("+viz_instance_id") + 1] for words, _ in games.values()}
        return {pid: parent for pid, (_, parent) in games.items()}

    def wait_for_those_of_a_worker(self, command):
        def found():
            games = {pid: parent for pid, parent in self.running().items() if parent != command.pid}
            return games if len(games) == 2 else None

        return wait_for(found)

    def assert_all_gone(self):
        wait_for(lambda: not self.processes(), seconds=20)
        assert self.ids and not [path for each in self.ids for path in Path("/dev/shm").glob(f"*{each}")]
        assert not list(self.temporary.iterdir()) and not list(self.folder.glob("_vizdoom*"))


@pytest.fixture
def games(tmp_path):
    games = Games(tmp_path)
    yield games
    for pid in games.processes():
        os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_no_game_outlives_a_command(games, number):
    with games.start() as command:
        games.wait_for_those_of_a_worker(command)
        os.killpg(command.pid, number)
        assert "Traceback" not in command.communicate()[1]
    games.assert_all_gone()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["the worker is killed", "a game hangs"])
def test_no_game_outlives_its_worker(games, fault):
    with games.start("--set", "run.timeout_seconds=3") as command:
        try:
            parents = games.wait_for_those_of_a_worker(command)
            game, worker = next(iter(parents.items()))
            os.kill(*((game, signal.SIGSTOP) if "hangs" in fault else (worker, signal.SIGKILL)))
            wait_for(lambda: not parents.keys() & games.running().keys())
        finally:
            command.terminate()
    games.assert_all_gone()


STUCK_WRAPPER = """
import pathlib, time, gymnasium

class Stuck(gymnasium.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        pathlib.Path("stuck").touch()
        time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_no_game_of_the_main_process_outlives_it(games, tmp_path, number):
    (tmp_path / "stuck.py").write_text(STUCK_WRAPPER)
    with games.start("--set", 'env.wrappers=["stuck.py:Stuck"]') as command:
        wait_for((tmp_path / "stuck").exists)
        assert list(games.running().values()) == [command.pid]
        command.send_signal(number)
    games.assert_all_gone()


def test_the_tasks_and_the_policy_are_listed():
    listing = cli("list").stdout
    assert "demo:doom" in listing and "doom_battle2" in listing and "doom_dwango5" not in listing
