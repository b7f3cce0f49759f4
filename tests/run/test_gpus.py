"""Inference processes. torch knows the CPU as "cpu:0" too, so all of this but the device runs on any machine."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
import torch
from helpers import GPU, WATCHED, children_of, first_episodes, resolved_for, untrained_experiment, wait_for

import rollpack
from rollpack.common.device import Device
from rollpack.dataset.storage.opening import open_dataset
from rollpack.policies.acting import network_actor
from rollpack.run import gpus, runner

STAND_IN = "cpu:0"


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(gpus, "listed_gpus", lambda _choice: [STAND_IN])


@pytest.fixture(autouse=True)
def torch_as_in_an_inference_process():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


def digests_in_process(data, device):
    """The episodes as this process makes them, with the same runtime and no inference process."""
    resolved = resolved_for(data.path / "recipe.toml", episodes=len(data))
    resolved.plans["default"] = replace(resolved.plans["default"], device=Device(device, "any"))
    return [episode.digest for episode in first_episodes(resolved, len(data))]


def stored_digests(data):
    return [digest.decode() for digest in open_dataset(data.path).episodes["digest"]]


def watched_job(tmp_path, **kwargs):
    experiment = untrained_experiment(tmp_path / "policy", "CartPole-v1", use_rnn=True, rnn_size=16)
    settings = {"env.kwargs": {"note": str(tmp_path / "notes"), **kwargs}, "run.lanes": 3}
    options = {"env": "Watched-v0", "imports": WATCHED, "episodes": 12, "workers": 2, "settings": settings}
    return str(experiment), options | {"device": "cuda"}


@pytest.mark.slow
@pytest.mark.parametrize("device", [STAND_IN, GPU])
def test_the_digest_is_that_of_the_same_runtime_in_process(tmp_path, monkeypatch, device):
    if device == STAND_IN:
        monkeypatch.setattr(gpus, "listed_gpus", lambda _choice: [STAND_IN])
    settings = {"env.max_episode_steps": 40, "record.values": True, "run.lanes": 3}
    data = rollpack.collect("demo:pong", tmp_path, episodes=7, workers=2, device="cuda", settings=settings)
    assert stored_digests(data) == digests_in_process(data, device)
    assert not children_of(os.getpid(), "inference_process")


@pytest.mark.slow
@pytest.mark.parametrize("device", [STAND_IN, GPU])
def test_a_student_and_its_teacher_share_the_process(tmp_path, monkeypatch, device):
    if device == STAND_IN:
        monkeypatch.setattr(gpus, "listed_gpus", lambda _choice: [STAND_IN])
    settings = {"env.max_episode_steps": 40, "teacher": "demo:hopper", "teacher_share": 0.5, "run.lanes": 2}
    options = {"checkpoint": "checkpoint_000001020_208896.pth", "episodes": 5, "workers": 2, "device": "cuda"}
    data = rollpack.collect("demo:hopper", tmp_path, settings=settings, **options)
    assert stored_digests(data) == digests_in_process(data, device)


@pytest.mark.slow
@pytest.mark.parametrize("device", [STAND_IN, GPU])
def test_the_digest_does_not_depend_on_who_shares_a_tile(tmp_path, monkeypatch, device):
    if device == STAND_IN:
        monkeypatch.setattr(gpus, "listed_gpus", lambda _choice: [STAND_IN])
    policy = untrained_experiment(tmp_path / "policy", "CartPole-v1", use_rnn=True, rnn_size=16)
    digests = set()
    for workers, lanes in [(1, 200), (3, 50)]:
        options = {"episodes": 200, "workers": workers, "settings": {"run.lanes": lanes, "record.values": True}}
        digests.add(rollpack.collect(policy, tmp_path / str(workers), device="cuda", **options).digest)
    assert len(digests) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("device", "asked", "workers"), [("cuda", None, 2), ("cuda", 1, 1), ("cpu", None, 1)])
def test_a_core_has_a_second_worker_for_when_the_first_waits(tmp_path, monkeypatch, stand_in, device, asked, workers):
    monkeypatch.setattr(runner, "usable_cores", lambda: 1)
    policy, options = watched_job(tmp_path, awaited=str(tmp_path / "go"))

    def hold_until_all_are_there():
        try:
            wait_for(lambda: len(list(tmp_path.glob("notes/*"))) >= workers)
        finally:
            (tmp_path / "go").touch()

    holder = threading.Thread(target=hold_until_all_are_there)
    holder.start()
    rollpack.collect(policy, tmp_path / "out", **options | {"device": device, "workers": asked})
    holder.join()
    assert len(list(tmp_path.glob("notes/*"))) == workers


@pytest.mark.slow
def test_a_dataset_grows_in_the_tile_that_it_has_recorded(tmp_path, stand_in):
    options = {"device": "cuda", "workers": 1, "settings": {"env.max_episode_steps": 5}}
    earlier = options | {"settings": options["settings"] | {"tile": network_actor.IMAGE_TILE}}
    rollpack.collect("demo:pong", tmp_path, episodes=1, **earlier)
    grown = rollpack.collect("demo:pong", tmp_path, episodes=2, **options)
    assert grown.recipe["sources"]["default"]["tile"] == network_actor.IMAGE_TILE
    assert stored_digests(grown) == digests_in_process(grown, STAND_IN)


@pytest.mark.parametrize(("device", "tile"), [("cuda", 128), ("auto", 16), ("cpu", 16)])
def test_a_machine_without_a_gpu_chooses_the_tile_for_nodes_that_must_have_one(device, tile):
    assert resolved_for("demo:pong", run__device=device).recipe.sources["default"].tile == tile


@pytest.mark.slow
def test_a_killed_process_is_replaced_and_no_worker_imports_torch(tmp_path, stand_in, caplog):
    policy, options = watched_job(tmp_path, awaited=str(tmp_path / "go"))
    killed = []

    def kill_in_mid_episode():
        try:
            wait_for(lambda: len(list(tmp_path.glob("notes/*"))) == 2)
            killed.extend(children_of(os.getpid(), "inference_process"))
            os.kill(killed[0], signal.SIGKILL)
        finally:
            (tmp_path / "go").touch()

    killer = threading.Thread(target=kill_in_mid_episode)
    killer.start()
    data = rollpack.collect(policy, tmp_path / "out", **options)
    killer.join()
    assert len(killed) == 1 and "The inference process of cpu:0 has ended (signal 9" in caplog.text
    assert [note.name.split()[1] for note in tmp_path.glob("notes/*")] == ["torch=False"] * 2
    assert stored_digests(data) == digests_in_process(data, STAND_IN)


@pytest.mark.slow
def test_a_killed_command_leaves_no_process_no_memory_and_no_socket(tmp_path):
    policy, options = watched_job(tmp_path, awaited=str(tmp_path / "never"))
    script = f"""
import rollpack.run.gpus
rollpack.run.gpus.listed_gpus = lambda choice: ["{STAND_IN}"]
rollpack.collect({policy!r}, {str(tmp_path / "out")!r}, **{options!r})
"""
    command = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE)
    wait_for(lambda: len(list(tmp_path.glob("notes/*"))) == 2)
    children, [server] = children_of(command.pid), children_of(command.pid, "inference_process")
    shared = [line for line in Path(f"/proc/{server}/maps").read_text().splitlines() if " rw-s " in line]
    # Memory that has no name in any file system goes with the last process that maps it.
    assert sum("/memfd:rollpack-rows (deleted)" in line for line in shared) >= 2
    assert all(line.endswith("(deleted)") for line in shared)
    inodes = {path.readlink().name[len("socket:[") : -1] for path in Path(f"/proc/{server}/fd").iterdir()}
    sockets = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    [address] = {fields[7] for fields in sockets if fields[6] in inodes and len(fields) > 7}
    command.kill()
    command.communicate(timeout=60)  # Every child holds standard error open for as long as it lives.
    assert len(children) >= 6 and address.startswith("@")
    wait_for(lambda: address not in Path("/proc/net/unix").read_text(), seconds=30)


@pytest.mark.slow
def test_workers_spread_over_the_devices_that_start(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(gpus, "listed_gpus", lambda _choice: ["cpu:0", "cuda:99", "cpu:1", "cpu:2"])
    policy, options = watched_job(tmp_path, awaited=str(tmp_path / "go"))
    has_clients = []

    def look():
        try:
            wait_for(lambda: len(list(tmp_path.glob("notes/*"))) == 2)
            for server in children_of(os.getpid(), "inference_process"):
                has_clients.append("rollpack-rows" in Path(f"/proc/{server}/maps").read_text())
        finally:
            (tmp_path / "go").touch()

    onlooker = threading.Thread(target=look)
    onlooker.start()
    rollpack.collect(policy, tmp_path / "out", **options)
    onlooker.join()
    assert has_clients == [True, True]
    assert "cuda:99 cannot start" in caplog.text and "The other GPUs are used" in caplog.text


@pytest.mark.slow
def test_a_gpu_that_is_listed_but_cannot_start(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = {"episodes": 1, "settings": {"env.max_episode_steps": 20}}
    with pytest.raises(rollpack.InputError, match=r"^cuda:0 cannot start \(.+\)\. Check `nvidia-smi`"):
        rollpack.collect("demo:hopper", tmp_path / "cuda", device="cuda", **options)
    assert not (tmp_path / "cuda").exists()
    found = rollpack.collect("demo:hopper", tmp_path / "auto", device="auto", **options)
    assert caplog.text.count("The CPU is used") == 1
    assert found.digest == rollpack.collect("demo:hopper", tmp_path / "cpu", **options).digest


FICKLE = """
import sys

import rollpack
import torch


class Fickle(torch.nn.Linear):
    def forward(self, observations):
        logits = super().forward(observations)
        if ("rollpack.run.inference_process" in sys.modules) == self.on_the_device:
            logits = logits + 1e-3 * torch.arange(len(logits))[:, None]
        if self.breaks and observations.abs().max() < 0.06 and observations.any():  # An episode begins so.
            raise RuntimeError("the device fell over")
        return logits


def make(observation_space, action_space, on_the_device=None, breaks=False):
    module = Fickle(4, 2)
    torch.nn.init.zeros_(module.weight)
    module.on_the_device, module.breaks = on_the_device, breaks
    return rollpack.Network(module, outputs="logits")
"""


def collect_fickle(tmp_path, **kwargs):
    (tmp_path / "fickle_policy.py").write_text(FICKLE)
    options = {"env": "CartPole-v1", "episodes": 2, "workers": 1, "device": "cuda", "settings": {"kwargs": kwargs}}
    try:
        return rollpack.collect(f"py:{tmp_path}/fickle_policy.py:make", tmp_path / "out", **options)
    finally:
        del sys.modules["fickle_policy"]
        sys.path.remove(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("on_the_device", "tile"), [(True, 1), (False, 128)])
def test_the_tile_is_chosen_on_the_device_that_runs_it(tmp_path, stand_in, caplog, on_the_device, tile):
    assert collect_fickle(tmp_path, on_the_device=on_the_device).recipe["sources"]["default"]["tile"] == tile
    assert ("one row at a time" in caplog.text) == on_the_device


@pytest.mark.slow
def test_an_error_in_the_network_is_reported_with_its_episode(tmp_path, stand_in):
    with pytest.raises(rollpack.CollectionError, match=r"episodes 0, 1.*RuntimeError: the device fell over"):
        collect_fickle(tmp_path, breaks=True)


def recipe_on_the_device(tmp_path, **keys):
    path = tmp_path / "recipe.toml"
    path.write_text(tomli_w.dumps({"episodes": 3, **keys, "run": {"device": "cuda", **keys["run"]}}))
    return path


@pytest.mark.slow
def test_a_process_that_hangs_is_replaced_so_that_later_tasks_go_on(tmp_path, stand_in, caplog):
    policy = str(untrained_experiment(tmp_path / "policy", "CartPole-v1"))
    tasks = {
        name: {"env": {"id": "Watched-v0", "kwargs": {"note": str(tmp_path / name), "awaited": str(tmp_path / "go")}}}
        for name in ("first", "second")
    }
    run = {"workers": 1, "timeout_seconds": 5}
    path = recipe_on_the_device(tmp_path, policy=policy, imports=[WATCHED], tasks=tasks, run=run)

    def freeze_in_mid_episode():
        try:
            wait_for((tmp_path / "first").exists)
            os.kill(children_of(os.getpid(), "inference_process")[0], signal.SIGSTOP)
        finally:
            (tmp_path / "go").touch()

    freezer = threading.Thread(target=freeze_in_mid_episode)
    freezer.start()
    # The first task survives if its worker is still waiting when the successor has started.
    with suppress(rollpack.CollectionError):
        rollpack.collect(path, tmp_path / "out")
    freezer.join()
    assert "The inference process of cpu:0 hangs" in caplog.text
    assert len(rollpack.load(tmp_path / "out/second")) == 3


# It keeps a setting in its module, so the policy that was made last decides what all of them do. Given other than four
# numbers, it fails to load and spoils its process, as an error in CUDA does.
ONE_SIDED = """
import sys

import rollpack
import torch


class OneSided(torch.nn.Module):
    def forward(self, observations):
        if getattr(torch, "is_spoilt", False):
            raise RuntimeError("the device is in a bad state")
        return observations[:, :2] * 0 + torch.tensor([-99.0, 99.0] if pushes_right else [99.0, -99.0])


def make(observation_space, action_space, right):
    global pushes_right
    pushes_right = right
    if "rollpack.run.inference_process" in sys.modules and observation_space.shape != (4,):
        torch.is_spoilt = True
        raise RuntimeError("the device fell over")
    return rollpack.Network(OneSided(), outputs="logits")
"""


@pytest.fixture
def one_sided(tmp_path):
    (tmp_path / "one_sided.py").write_text(ONE_SIDED)
    yield f"py:{tmp_path}/one_sided.py:make"
    del sys.modules["one_sided"]
    sys.path.remove(str(tmp_path))


@pytest.mark.slow
def test_one_sources_code_does_not_reach_the_network_of_another(tmp_path, stand_in, one_sided, caplog):
    sources = {"left": {"kwargs": {"right": False}}, "right": {"kwargs": {"right": True}}}
    env = {"id": "CartPole-v1"}
    path = recipe_on_the_device(tmp_path, policy=one_sided, sources=sources, env=env, run={"workers": 2})
    data = rollpack.collect(path, tmp_path / "out")
    assert [set(episode.actions.tolist()) for episode in data] == [{0}] * 3 + [{1}] * 3
    assert not caplog.text


@pytest.mark.slow
def test_a_process_in_which_a_network_has_failed_to_load_is_replaced(tmp_path, stand_in, one_sided):
    five_numbers = {"id": "CartPole-v1", "wrappers": ["TimeAwareObservation"]}
    tasks = {"first": {"env": five_numbers}, "second": {"env": {"id": "CartPole-v1"}}}
    path = recipe_on_the_device(tmp_path, policy=one_sided, kwargs={"right": True}, tasks=tasks, run={"workers": 1})
    with pytest.raises(rollpack.RollpackError, match="the device fell over"):
        rollpack.collect(path, tmp_path / "out")
    assert len(rollpack.load(tmp_path / "out/second")) == 3
