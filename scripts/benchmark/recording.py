"""What `rollpack.record` adds to a step, beside Minari's DataCollector, and what share of SAC's training that is.

All times include opening and closing the dataset. Those on the clock need two idle cores. Each comparison needs the
virtual environment that has its library.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium

import rollpack
from rollpack.envs.mujoco.stability import silence_mujoco

ROUNDS, SAC_STEPS = 5, 3000
MEASURES = "on the clock", "of CPU on the stepping thread", "of CPU on both threads"
# Under Gymnasium 1.0, ALE does not register its games.
gymnasium.register("TimedPong-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong"})


def half_cheetah():
    return gymnasium.make("HalfCheetah-v5")


def screens():
    return gymnasium.make("TimedPong-v0")


def frames():
    return gymnasium.wrappers.AtariPreprocessing(gymnasium.make("TimedPong-v0", frameskip=1))


def stacks():
    return gymnasium.wrappers.FrameStackObservation(frames(), 4)


# Each has its number of steps.
TASKS = {"HalfCheetah": (half_cheetah, 100_000), "Pong, 4x84x84": (stacks, 10_000), "Pong, 210x160x3": (screens, 5000)}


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
    import minari

    os.environ["MINARI_DATASETS_PATH"] = folder
    collector = minari.DataCollector(env)
    return collector, lambda: collector.create_dataset("timed-v0")


RECORDERS = {
    "rollpack": with_rollpack,
    "rollpack, zstd": lambda env, folder: with_rollpack(env, folder, compression="zstd"),
    "Minari": with_minari,
}


def cost_of_a_step(make, steps, recorder):
    """The microseconds beyond the environment's own, by each of `MEASURES`, and then the bytes on disk."""
    timed = Timed(make())
    timed.action_space.seed(0)
    actions = [timed.action_space.sample() for _ in range(steps)]
    with tempfile.TemporaryDirectory() as folder:
        clocks = time.perf_counter, time.thread_time, time.process_time
        starts = [clock() for clock in clocks]
        env, finish = recorder(timed, folder)
        env.reset(seed=0)
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        finish()
        seconds = [clock() - start for clock, start in zip(clocks, starts, strict=True)]
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return [1e6 * (each - timed.seconds) / steps for each in seconds] + [size / steps]


def share_of_sac():
    """The recording's time, on both threads, as a share of the rest of the same run of training."""
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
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


def against_minari():
    for task, (make, steps) in TASKS.items():
        recorders = {"nothing": unrecorded, **RECORDERS}
        rounds = [{name: cost_of_a_step(make, steps, each) for name, each in recorders.items()} for _ in range(ROUNDS)]
        costs = {name: medians([each[name] for each in rounds]) for name in recorders}
        for name in RECORDERS:
            print(f"{task}, {name}: {costs[name][-1]:,.0f} bytes a step")
            for index, measure in enumerate(MEASURES):
                added, minaris = (costs[each][index] - costs["nothing"][index] for each in (name, "Minari"))
                print(f"  {added:.1f} µs {measure}, which is {added / minaris:.0%} of Minari's", flush=True)


def against_sac():
    share, microseconds, milliseconds = medians([share_of_sac() for _ in range(3)])
    print(f"SAC on HalfCheetah: {microseconds:.0f} µs of a step's {milliseconds:.1f} ms, which adds {share:.2%}")


if __name__ == "__main__":
    comparisons = {"minari": against_minari, "sac": against_sac}
    parser = argparse.ArgumentParser()
    parser.add_argument("comparison", choices=comparisons)
    warnings.simplefilter("ignore")
    silence_mujoco()
    comparisons[parser.parse_args().comparison]()
