"""Kills collections at random moments, resumes them, and compares each digest with that of an undisturbed run."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

JOBS = {
    "mujoco": ["demo:hopper", "--steps", "20k", "--set", "run.lanes=4", "--set", "env.max_episode_steps=600"],
    "atari": ["demo:pong", "--episodes", "16", "--set", "run.lanes=2", "--set", "env.max_episode_steps=150"],
}
ROLLPACK = [sys.executable, "-m", "rollpack"]


def start(job, folder, workers):
    # Small, frequent shards, so that kills land in writes too.
    command = [*ROLLPACK, "collect", *job, "-o", folder, "--workers", str(workers), "--set", "run.shard_seconds=0.1"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process, folder):
    """The digest, once the run has succeeded and the dataset has been verified."""
    errors = process.communicate(timeout=600)[1]
    if process.returncode or subprocess.run([*ROLLPACK, "verify", folder], stdout=subprocess.DEVNULL).returncode:
        sys.exit(f"{folder} did not come out sound:\n{errors}")
    facts = json.loads(subprocess.check_output([*ROLLPACK, "info", folder, "--json"]))
    return facts["digest"] if facts["complete"] else "unfinished"


def children_of(process):
    """Each thread lists only the children that it has started."""
    with suppress(FileNotFoundError, ProcessLookupError):
        lists = Path(f"/proc/{process.pid}/task").glob("*/children")
        return [int(child) for path in lists for child in path.read_text().split()]
    return []


def is_worker(pid):
    """Libraries start children too. GLFW, for one, fails to import if the child that checks its version is killed."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return "rollpack.run.worker" in Path(f"/proc/{pid}/cmdline").read_text()
    return False


def require_workers(process):
    """If this script could not see the workers, it would never kill one or find one left behind."""
    while not any(map(is_worker, children_of(process))):
        if process.poll() is not None:
            sys.exit(f"The job ended before any of its workers was seen:\n{process.stderr.read()}")
        time.sleep(0.05)


def alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def disturbed_run(job, folder, seconds, chance, most_kills):
    """Returns the digest, and how many kills landed."""
    kills, process = 0, start(job, folder, chance.choice([1, 2, 3]))
    while kills < most_kills:
        with suppress(subprocess.TimeoutExpired):
            process.wait(chance.uniform(0.05, 0.8) * seconds)
            break
        children = children_of(process)
        workers = list(filter(is_worker, children))
        if workers and chance.random() < 0.4:
            with suppress(ProcessLookupError):
                os.kill(chance.choice(workers), signal.SIGKILL)
                kills += 1
            continue
        process.kill()
        process.communicate(timeout=10)  # the pipe stays open for as long as any worker lives
        time.sleep(0.1)
        if any(map(alive, children)):
            sys.exit(f"A child process of {folder} outlived its parent.")
        kills, process = kills + 1, start(job, folder, chance.choice([1, 2, 3]))
    return finish(process, folder), kills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, shared between the two domains")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in JOBS.items():
            started, folder = time.monotonic(), os.path.join(scratch, name)
            process = start(job, folder, 2)
            require_workers(process)
            process.wait()
            seconds, expected = time.monotonic() - started, finish(process, folder)
            kills = rounds = 0
            while kills < (wanted := -(-arguments.kills // len(JOBS))):
                rounds += 1
                digest, landed = disturbed_run(job, f"{folder}-{rounds}", seconds, chance, min(3, wanted - kills))
                if digest != expected:
                    sys.exit(f"{name}, round {rounds}: the digest is {digest}, not {expected}.")
                kills += landed
            print(f"{name}: {kills} kills over {rounds} datasets, all with the digest {expected[:16]}", flush=True)


if __name__ == "__main__":
    main()
