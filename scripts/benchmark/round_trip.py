"""What an inference process costs beyond the network's own time: for one call, and for the rows of many workers.

The CPU stands in for a GPU.
"""

import os
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import ActorRequest
from rollpack.policies.served.client import ServedPolicy
from rollpack.policies.served.messages import ServingTerms
from rollpack.run.gpus import InferenceProcess

CALLS = 5000
WORKERS, LANES, ROUNDS = 64, 16, 300
ACTIONS = Spec((), np.dtype("i8"), np.array(0), np.array(5), "Discrete")
FRAMES, VECTOR = Spec((4, 84, 84), np.dtype("u1")), Spec((17,), np.dtype("f4"))


class DoingNothing:
    """It is both the policy and its network."""

    state_size = 0

    def __call__(self, inputs):
        return {"parameters": np.zeros((len(inputs["observations"]), 6), np.float32)}

    def actor(self, request):
        return NetworkActor(self, request)

    def libraries(self, device):
        return []


class DoingNothingInTorch(DoingNothing):
    """Its rows take the way of a real network's, through the buffer that is sent to the device."""

    def actor(self, request):
        import torch

        from rollpack.policies.runtime.on_torch import TorchNetwork

        def forward(inputs):
            return {"parameters": torch.zeros(len(inputs["observations"]), 6)}

        return NetworkActor(TorchNetwork(forward, 0, request.device), request)


def served(policy, device, space, rows):
    request = ActorRequest(space, ACTIONS, lanes=rows, device=device.name, server_address=device.server_address)
    network = ServedPolicy(policy, ServingTerms([], "", timeout_seconds=300)).actor(request).network
    return network, {"observations": np.ones((rows, *space.shape), space.dtype)}


def time_calls(device):
    for space, rows in [(FRAMES, 1), (FRAMES, 16), (VECTOR, 256)]:
        network, inputs = served(DoingNothing(), device, space, rows)
        microseconds = []
        for _ in range(CALLS):
            started = time.perf_counter()
            network(inputs)
            microseconds.append(1e6 * (time.perf_counter() - started))
        median, slow = np.percentile(microseconds, [50, 99])
        print(f"{rows} rows of {space.shape}: {median:.0f} µs at the median, {slow:.0f} at the 99th percentile")


def time_many_workers(device, server_pid):
    """This process asks in the name of all workers. It writes their rows only once, so that it is never the slower."""
    connections = []
    for _ in range(WORKERS):
        network, inputs = served(DoingNothingInTorch(), device, FRAMES, LANES)
        network(inputs)
        connections.append(network._connection)
    started, used_before = time.perf_counter(), processor_seconds(server_pid)
    for round_number in range(ROUNDS + 1):
        for connection in connections:
            if round_number:
                assert not connection.recv_bytes()
            if round_number < ROUNDS:
                connection.send_bytes(LANES.to_bytes(4))
    seconds, used = time.perf_counter() - started, processor_seconds(server_pid) - used_before
    rows = WORKERS * LANES * ROUNDS
    print(
        f"{WORKERS} workers with {LANES} rows of {FRAMES.shape}, in tiles of {network.tile}: {rows / seconds:,.0f} "
        f"rows a second, and {rows / used:,.0f} for each second of the process's processor time"
    )


def processor_seconds(pid):
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def main():
    with closing(InferenceProcess("cpu:0")) as process:
        device = process.first_start.get()
        time_calls(device)
        time_many_workers(device, process._children[0].process.pid)


if __name__ == "__main__":
    main()
