"""An example of a format of saved policies: a .npy file with a matrix that maps observations to logits."""

import hashlib
import io

import numpy as np

from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import PolicyFormat


class LinearFormat(PolicyFormat):
    description = "a linear policy (a .npy file)"
    suffixes = (".npy",)

    def load(self, path, content, companions, trust):
        return LinearPolicy(np.load(io.BytesIO(content)))


class LinearPolicy:
    training_env = None
    training_return = None
    config_sha256 = hashlib.sha256(b"").hexdigest()  # The checkpoint alone decides its actions.

    def __init__(self, matrix):
        self.matrix = matrix

    def actor(self, request):
        return NetworkActor(LinearNetwork(self.matrix), request)

    def libraries(self, device):
        return []


class LinearNetwork:
    state_size = 0

    def __init__(self, matrix):
        self.matrix = matrix

    def __call__(self, inputs):
        return {"parameters": (inputs["observations"][:, None] * self.matrix).sum(axis=2)}
