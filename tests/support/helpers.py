"""What many tests need."""

import ast
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rollpack
from rollpack.collectors.trace import Trace
from rollpack.dataset.schema import spaces
from rollpack.dataset.storage.opening import open_dataset
from rollpack.policies.sample_factory import builtin
from rollpack.policies.sample_factory.builtin import Architecture
from rollpack.recipes.request import ONLY_TASK, read_request
from rollpack.recipes.resolve import resolve
from rollpack.report.reproducibility import verdict_on

ROOT = Path(__file__).parents[2]
DEMOS = ROOT / "rollpack" / "policies" / "demos"
TOYS = str(Path(__file__).with_name("toy_envs.py"))
UNRULY = str(Path(__file__).with_name("unruly_envs.py"))
LAB = str(Path(__file__).with_name("lab_envs.py"))
WATCHED = str(Path(__file__).with_name("watched_envs.py"))
DARTS = str(Path(__file__).with_name("darts.py"))
ROLLPACK = [sys.executable, "-m", "rollpack"]
OLD_GYMNASIUM = gymnasium.__version__.startswith("0.")
# pytest evaluates this text in the module of the test, so that only a test which uses it imports torch.
_WITHOUT_GPU = pytest.mark.skipif("not __import__('torch').cuda.is_available()", reason="no GPU")
GPU = pytest.param("cuda", marks=[pytest.mark.cuda, _WITHOUT_GPU])
TORCH_DEVICES = ["cpu", GPU]


def cli(*arguments, status=0, prefix=(), **options):
    command = [*prefix, *ROLLPACK, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def start_cli(*arguments, **options):
    command = [*ROLLPACK, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def children_of(pid, naming=""):
    """Those of all its threads, if they have this text in their command line."""
    children = [int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]
    return [child for child in children if naming in Path(f"/proc/{child}/cmdline").read_text()]


def info(folder):
    return json.loads(cli("info", folder, "--json").stdout)


def toy(name, **kwargs):
    """The flags for random play in one of toy_envs.py."""
    settings = [part for key, value in kwargs.items() for part in ("--set", f"env.kwargs.{key}={value}")]
    return ["random", "--env", name, "--import", TOYS, *settings]


def unruly(name, **kwargs):
    """The same for one of unruly_envs.py."""
    return [UNRULY if word == TOYS else word for word in toy(name, **kwargs)]


def collect_unruly(folder, name="Planted-v0", policy="random", episodes=12, workers=1, settings=None, **kwargs):
    settings = {"env.kwargs": kwargs, **(settings or {})}
    options = {"env": name, "imports": UNRULY, "episodes": episodes, "workers": workers, "settings": settings}
    return rollpack.collect(policy, folder, **options)


def collect_darts(folder, policy="random", episodes=6, workers=1, part=None, **keys):
    """A policy may be one of darts.py. In the other keys, __ stands for a dot."""
    policy = policy if policy == "random" else f"py:{DARTS}:{policy}"
    settings = {key.replace("__", "."): value for key, value in keys.items()}
    options = {"env": "Darts-v0", "imports": DARTS, "episodes": episodes, "workers": workers, "part": part}
    return rollpack.collect(policy, folder, settings=settings, **options)


def replayed(data, folder, *flags):
    cli("replay", data.path, "-o", folder, "--workers", 1, *flags)
    return rollpack.load(folder)


def is_reproducible(data):
    return verdict_on(open_dataset(data.path)).reproducible


def needs(condition, what):
    """A developer's machine may lack something. CI may not."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def needs_x86_with_fma():
    needs(platform.machine() == "x86_64" and " fma " in Path("/proc/cpuinfo").read_text(), "an x86 processor with FMA")


def with_mounts(script, folder):
    """Runs a shell script, in which $0 is the folder, in a mount namespace of its own."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    needs(shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0, "user namespaces")
    return subprocess.run([*prefix, script, folder], capture_output=True, text=True, timeout=200)


def public_policy(name):
    folder = os.environ.get("ROLLPACK_PUBLIC_POLICIES")
    if not folder:
        pytest.skip("ROLLPACK_PUBLIC_POLICIES is not set")
    return Path(folder, name)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def shards(folder):
    return sorted(Path(folder, "shards").glob("*.h5"))


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


def resolved_for(policy, **overrides):
    """The resolved recipe for a policy or a recipe file. In the overrides' keys, __ stands for a dot."""
    overrides = {"episodes": 1} | {key.replace("__", "."): value for key, value in overrides.items()}
    request = read_request(policy, overrides)
    return resolve(request.recipes[ONLY_TASK], None, request.access)


def first_episodes(resolved, count, lanes=4):
    """They are made in this process, and returned in order of id."""
    plan = resolved.plans["default"]
    with closing(plan.rollout(Trace.for_lanes(lanes))) as rollout:
        episodes = [episode for finished in rollout.play(map(plan.start_of, range(count))) for episode in finished]
    return sorted(episodes, key=lambda episode: episode.id)


def first_columns(policy, **overrides):
    """The columns of the first episode, made in this process."""
    return first_episodes(resolved_for(policy, **overrides), 1, lanes=1)[0].arrays


def assert_replays(resolved, episode):
    """A new environment gives the episode's rewards and last observation, from its seed and actions alone."""
    layout, env = resolved.header.layout, resolved.collector.make_env()
    env.reset(seed=episode.seed)
    steps = [env.step(action) for action in episode.arrays["actions"]]
    assert np.array([step[1] for step in steps], np.float32).tolist() == episode.arrays["rewards"].tolist()
    for path, value in spaces.flatten(layout.observation_space, "observations", steps[-1][0]).items():
        assert np.array_equal(spaces.decoded(episode.arrays[path])[-1], value)


def random_weights(config, observation_space, action_space):
    builder = builtin._Builder(Architecture(**config), {})
    builder.build(builtin._observation_keys(observation_space, {}), action_space, frozenset())
    random, weights = np.random.default_rng(0), {}
    for key, shape in builder._expected.items():
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) * (len(shape) > 1) or 10)
        weights[key] = (np.abs(values) + 0.5 if key.endswith("var") else values).astype(np.float32)
    return weights


def save_experiment(folder, config, weights, name="checkpoint_p0/checkpoint_000000001_100.pth", **entries):
    import torch

    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    torch.save({"model": {key: torch.as_tensor(array) for key, array in weights.items()}, **entries}, path)
    return Path(folder)


def untrained_experiment(folder, env, edit=lambda weights: None, **config):
    layout = resolved_for("random", env__id=env).header.layout
    config = {"env": env, "use_rnn": False, "encoder_mlp_layers": [16], "encoder_conv_mlp_layers": [16], **config}
    weights = random_weights(config, layout.observation_space, layout.action_space)
    edit(weights)
    return save_experiment(folder, config, weights)


def classes_with_methods(*methods):
    """The names of rollpack's classes that define all of these methods. Protocols are left out."""
    nodes = [node for path in ROOT.glob("rollpack/**/*.py") for node in ast.parse(path.read_text()).body]
    return {
        node.name
        for node in nodes
        if isinstance(node, ast.ClassDef)
        and set(methods) <= {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
        and "Protocol" not in map(ast.unparse, node.bases)
    }


def with_plugged_in(folder, module, registry, list_name, class_name):
    """Copies rollpack, adds one module of tests/support to it, and lists that module's class first in a registry.

    Returns the environment variables under which a command runs that copy.
    """
    package = shutil.copytree(ROOT / "rollpack", folder / "checkout" / "rollpack")
    shutil.copy(Path(__file__).with_name(module), package / "plugged_in.py")
    text, count = re.subn(
        rf"^{list_name}: .*? = \[",
        rf"from rollpack.plugged_in import {class_name}\n\g<0>{class_name}(), ",
        (package / registry).read_text(),
        flags=re.MULTILINE,
    )
    assert count == 1
    (package / registry).write_text(text)
    return os.environ | {"PYTHONPATH": str(package.parent)}


def assert_same(first, second):
    """Of nested arrays: structure, dtypes and values."""
    if isinstance(first, dict | tuple):
        assert type(first) is type(second) and len(first) == len(second)
        for key in first if isinstance(first, dict) else range(len(first)):
            assert_same(first[key], second[key])
    else:
        assert np.asarray(first).dtype == np.asarray(second).dtype
        assert np.shape(first) == np.shape(second)
        np.testing.assert_array_equal(first, second)
