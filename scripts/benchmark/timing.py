"""What the peers' scripts share. Each runs one peer on one workload, and prints its steps a second."""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

import torch
from workloads import WORKLOADS

from rollpack.envs.mujoco.stability import silence_mujoco


def rate(step, steps_per_call, arguments, finish=lambda: None):
    for _ in range(10):
        step()
    if arguments.together:  # the caller starts several processes at once
        print("ready", flush=True)
        sys.stdin.readline()
    started, calls = time.perf_counter(), 0
    while time.perf_counter() - started < arguments.seconds:
        step()
        calls += 1
    finish()
    return calls * steps_per_call / (time.perf_counter() - started)


def main(peers):
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=peers)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--together", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    silence_mujoco()
    torch.set_num_threads(1)
    workload = WORKLOADS[arguments.workload]
    with torch.no_grad():
        print(peers[arguments.peer](workload, workload.experiment(arguments.scratch), arguments), flush=True)
    os._exit(0)  # under Gymnasium 0.29, closing an EnvPool environment raises
