"""What a call to an inference process costs beyond the network's own time. The CPU stands in for a GPU."""

import time
from contextlib import closing

import numpy as np

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import ActorRequest
from rollpack.policies.served.client import ServedPolicy
from rollpack.policies.served.messages import ServingTerms
from rollpack.run.gpus import InferenceProcess

CALLS = 5000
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


def main():
    with closing(InferenceProcess("cpu:0")) as process:
        device = process.first_start.get()
        for space, rows in [(FRAMES, 1), (FRAMES, 16), (VECTOR, 256)]:
            request = ActorRequest(space, ACTIONS, lanes=rows, device=device.name, server_address=device.server_address)
            network = ServedPolicy(DoingNothing(), ServingTerms([], "", timeout_seconds=300)).actor(request).network
            inputs, microseconds = {"observations": np.ones((rows, *space.shape), space.dtype)}, []
            for _ in range(CALLS):
                started = time.perf_counter()
                network(inputs)
                microseconds.append(1e6 * (time.perf_counter() - started))
            median, slow = np.percentile(microseconds, [50, 99])
            print(f"{rows} rows of {space.shape}: {median:.0f} µs at the median, {slow:.0f} at the 99th percentile")


if __name__ == "__main__":
    main()
