"""Runs a network on many lanes: tiles, recurrent state and action noise."""

import logging

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.layout import Column
from rollpack.dataset.spaces import Arrays, describe
from rollpack.errors import InputError, LaneError
from rollpack.policies.base import ActorRequest, Network
from rollpack.policies.distributions import Behaviour
from rollpack.policies.noise import Noise
from rollpack.policies.tiles import Tiled, UnstableTileError

log = logging.getLogger(__name__)

VECTOR_TILE, IMAGE_TILE = 128, 16


class NetworkActor:
    def __init__(self, network: Network, request: ActorRequest, squashed: bool = False) -> None:
        self._behaviour = Behaviour(request.action_space, request.exploration, squashed)
        self._noise = Noise(request.lanes, self._behaviour.normals, self._behaviour.uniforms)
        self._state = np.zeros((request.lanes, network.state_size), np.float32)
        self.tile, self._network = _tiled(network, request)
        found = self._network.sample["parameters"].shape[1:]
        if found != (self._behaviour.size,):
            raise InputError(
                f"The model gives distribution parameters of shape {list(found)}, but the action space "
                f"{describe(request.action_space)} needs [{self._behaviour.size}]."
            )
        if "rnn_state" in request.extras and not network.state_size:
            raise InputError("This policy has no recurrent state, so record.rnn_state must be off.")
        shapes = {"distribution": (self._behaviour.size,), "values": (), "rnn_state": (network.state_size,)}
        self.columns = {f"infos/{name}": Column(np.dtype(np.float32), shapes[name]) for name in sorted(request.extras)}

    def begin(self, lane: int, seed: int) -> None:
        self._noise.begin(lane, seed)
        self._state[lane] = 0

    def forget(self, lanes: np.ndarray) -> None:
        self._state[lanes] = 0

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        inputs = {**observations, "state": self._state.take(lanes, axis=0)} if self._state.size else observations
        outputs = self._network(inputs)
        for name, values in outputs.items():
            if not (finite := np.isfinite(values)).all():
                row = finite.reshape(len(lanes), -1).all(axis=1).argmin()
                blameless = not all(np.isfinite(array[row]).all() for array in observations.values())
                cause = ", for an observation that was not finite either" if blameless else ""
                raise LaneError(lanes[row], f"the policy gave NaN or infinity in its {name}{cause}")
        if self._state.size:
            self._state[lanes] = outputs["state"]
        decision = self._behaviour.choose(outputs["parameters"], *self._noise.draw(lanes))
        for path in self.columns:
            origin, name = (inputs, "state") if path == "infos/rnn_state" else (outputs, _OUTPUTS[path])
            decision[path] = origin[name]
        return decision


_OUTPUTS = {"infos/distribution": "parameters", "infos/values": "values"}


def _tiled(network: Network, request: ActorRequest) -> tuple[int, Tiled]:
    images = any(len(spec.shape) > 1 for spec in spaces.leaves(request.observation_space, "").values())
    tile = request.tile or (IMAGE_TILE if images else VECTOR_TILE)
    try:
        return tile, Tiled(network, request.observation_space, tile)
    except UnstableTileError:
        if request.tile:
            raise
    single = Tiled(network, request.observation_space, 1)
    log.warning("In batches, this network's results depend on a row's position. It will run on one row at a time.")
    return 1, single
