"""rollpack beside its peers: the same networks and cores, in alternating repeats. Prints median ratios.

rollpack's figure is kept steps over its whole command's wall time. The peers' leave start-up out.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import PEERS, WORKLOADS

from rollpack.common import versions
from rollpack.run.machine import usable_cores

HERE = Path(__file__).parent


def run_rollpack(policy, folder, steps, *flags):
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "rollpack"]
    started = time.perf_counter()
    summary = output_of([*command, "collect", policy, "-o", folder, "--steps", steps, *flags])
    seconds = time.perf_counter() - started
    kept = json.loads(output_of([*command, "info", folder, "--json"]))["steps"]
    simulated, first_step = re.search(r"([\d,]+) steps simulated.*first after ([\d.]+) s", summary).groups()
    waste = 1 - kept / int(simulated.replace(",", ""))
    return {"rollpack": kept / seconds, "seconds": seconds, "waste": waste, "first step": float(first_step)}


def output_of(command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def together(command, copies):
    """The summed rate of processes that begin at the same moment."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    processes = [subprocess.Popen(list(map(str, command)), env=environment, **pipes) for _ in range(copies)]
    for process in processes:
        if "ready\n" not in iter(process.stdout.readline, ""):
            sys.exit(f"{command} failed")
    for process in processes:
        print(file=process.stdin, flush=True)
    return sum(float(process.communicate()[0].split()[-1]) for process in processes)


def peer_command(kind, arguments):
    if kind in ("prepare", "one-env"):
        return [arguments.sample_factory_python, HERE / "peer_sample_factory.py", kind]
    return [arguments.peer_python, HERE / "peer_libraries.py", kind]


def run_peers(name, scratch, dataset, arguments):
    def peer(kind):
        return [*peer_command(kind, arguments), name, scratch, "--seconds", arguments.peer_seconds]

    def alone(command):
        return float(output_of(command).split()[-1])

    cores = usable_cores()
    # EnvPool gets the better of one pool on all cores and a pool of its own on each.
    pools = alone([*peer("envpool"), "--threads", cores]), together([*peer("envpool"), "--together"], cores)
    return {
        "one-env": alone(peer("one-env")),
        "minari": alone(peer("minari")),
        "envpool": max(pools),
        "bare": together([sys.executable, HERE / "bare.py", dataset, arguments.peer_seconds], cores),
    }


def report(name, repeats):
    def median(key):
        return statistics.median(repeat[key] for repeat in repeats)

    cells = [name, f"{median('rollpack'):,.0f}"]
    for peer in PEERS:
        ratio = statistics.median(repeat["rollpack"] / repeat[peer] for repeat in repeats)
        cells.append(f"{ratio:.2f}x ({median(peer):,.0f})")
    cells += [f"{median('waste'):.1%}", f"{median('first step'):.1f} s", f"{median('seconds'):.0f} s"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--sample-factory-python", default=".venv-sf/bin/python")
    parser.add_argument("--peer-python", default=".venv-peers/bin/python", help="has EnvPool and Minari")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60, help="the length of rollpack's job")
    parser.add_argument("--peer-seconds", type=float, default=5)
    arguments = parser.parse_args()
    print(usable_cores(), "cores,", versions.current(["ale-py", "gymnasium", "mujoco", "onnxruntime"]))
    header = ["workload", "steps/s", *PEERS, "waste", "first step", "job"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        scratch, dataset = Path(temporary), Path(temporary, "dataset")
        for name in arguments.workloads:
            workload = WORKLOADS[name]
            output_of([*peer_command("prepare", arguments), name, scratch])
            policy, steps = workload.experiment(scratch), 8000 if workload.atari else 50_000
            trial = run_rollpack(policy, dataset, steps)
            pace = trial["rollpack"] * trial["seconds"] / (trial["seconds"] - trial["first step"])
            repeats = []
            for _ in range(arguments.repeats):
                ours = run_rollpack(policy, dataset, round(pace * arguments.seconds))
                repeats.append(ours | run_peers(name, scratch, dataset, arguments))
                print(name, {key: round(value, 3) for key, value in repeats[-1].items()}, file=sys.stderr, flush=True)
                pace = ours["rollpack"]
            report(name, repeats)


if __name__ == "__main__":
    main()
