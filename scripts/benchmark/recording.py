"""What `rollpack.record` adds to a step, beside Minari's DataCollector, and what share of SAC's training that is.

All times are the CPU time of the whole process, so the writing thread counts, and so does closing the dataset.
"""

import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import ale_py
import gymnasium
import minari
import torch
from stable_baselines3 import SAC

import rollpack

ROUNDS, STEPS, SAC_STEPS = 5, 10_000, 3000
gymnasium.register_envs(ale_py)


def half_cheetah():
    return gymnasium.make("HalfCheetah-v5")


def screens():
    return gymnasium.make("ALE/Pong-v5")


def frames():
    return gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))


def stacks():
    return gymnasium.wrappers.FrameStackObservation(frames(), 4)


TASKS = {"HalfCheetah": half_cheetah, "Pong, 4x84x84": stacks, "Pong, 210x160x3": screens}


class Timed(gymnasium.Wrapper):
    """Adds up the environment's own time. Taking that from the same run leaves far less noise than a second run."""

    seconds = 0.0

    def step(self, action):
        return self.timed(self.env.step, action)

    def reset(self, **kwargs):
        return self.timed(self.env.reset, **kwargs)

    def timed(self, method, *args, **kwargs):
        started = time.thread_time()
        result = method(*args, **kwargs)
        self.seconds += time.thread_time() - started
        return result

    @property
    def spec(self):
        return self.env.spec


def unrecorded(env, _folder):
    return env, lambda: None


def with_rollpack(env, folder, **options):
    recorded = rollpack.record(env, folder, **options)
    return recorded, recorded.close


def with_minari(env, folder):
    os.environ["MINARI_DATASETS_PATH"] = folder
    collector = minari.DataCollector(env)
    return collector, lambda: collector.create_dataset("timed-v0")


RECORDERS = {
    "rollpack": with_rollpack,
    "rollpack, zstd": lambda env, folder: with_rollpack(env, folder, compression="zstd"),
    "Minari": with_minari,
}


def cost_of_a_step(make, recorder):
    """The microseconds beyond the environment's own, in all and on the stepping thread, and the bytes on disk."""
    timed = Timed(make())
    timed.action_space.seed(0)
    actions = [timed.action_space.sample() for _ in range(STEPS)]
    with tempfile.TemporaryDirectory() as folder:
        process, thread = time.process_time(), time.thread_time()
        env, finish = recorder(timed, folder)
        env.reset(seed=0)
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        finish()
        seconds = time.process_time() - process, time.thread_time() - thread
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return [1e6 * (each - timed.seconds) / STEPS for each in seconds] + [size / STEPS]


def share_of_sac():
    """The recording's time, on both threads, as a share of the rest of the same run of training."""
    inner = Timed(half_cheetah())
    with tempfile.TemporaryDirectory() as folder:
        outer = Timed(inner)
        model = SAC("MlpPolicy", outer, seed=0, device="cpu")
        process, thread = time.process_time(), time.thread_time()
        outer.env = outer.timed(rollpack.record, inner, folder)
        model.learn(SAC_STEPS)
        outer.timed(outer.close)
        total, on_this_thread = time.process_time() - process, time.thread_time() - thread
    recording = outer.seconds - inner.seconds + total - on_this_thread
    return recording / (total - recording), 1e6 * recording / SAC_STEPS, 1e3 * total / SAC_STEPS


def medians(rounds):
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for task, make in TASKS.items():
        recorders = {"nothing": unrecorded, **RECORDERS}
        rounds = [{name: cost_of_a_step(make, each) for name, each in recorders.items()} for _ in range(ROUNDS)]
        costs = {name: medians([each[name] for each in rounds]) for name in recorders}
        loop = costs["nothing"][0]
        for name in RECORDERS:
            total, on_thread, size = costs[name]
            print(
                f"{task}, {name}: {total - loop:.0f} µs a step, of which {on_thread - loop:.0f} on the stepping thread. "
                f"That is {(total - loop) / (costs['Minari'][0] - loop):.1%} of Minari's. {size:,.0f} bytes a step",
                flush=True,
            )
    share, microseconds, milliseconds = medians([share_of_sac() for _ in range(3)])
    print(f"SAC on HalfCheetah: {microseconds:.0f} µs of a step's {milliseconds:.1f} ms, which adds {share:.2%}")
