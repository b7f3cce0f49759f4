"""The actor for any network. It adds tiles, each lane's recurrent state, chunks, action masks and exploration."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays, describe
from rollpack.errors import InputError, LaneError, require
from rollpack.policies.acting.chunks import GIVES_ONE_ACTION, Chunks, OpenChunk
from rollpack.policies.acting.distributions import ActionChooser
from rollpack.policies.acting.maths import maths_for
from rollpack.policies.acting.randomness import EpisodeRandomNumbers
from rollpack.policies.acting.tiles import BatchInvariantNetwork, TiledNetwork, UnstableTileError
from rollpack.policies.base import ActorRequest, BatchFunction, OutputKind

VECTOR_TILE = 128
IMAGE_TILE = 16
# A GPU's tile has room for the rows of many workers, whatever they hold.
GPU_TILE = 128

# It takes lanes, their observations and a function that gives a lane's environment. It gives a row for each lane, with
# a flag for each logit. It is pickled for workers, so its module must not import torch.
ActionMasks: TypeAlias = Callable[[np.ndarray, Arrays, Callable[[int], Any]], np.ndarray]

MASK_KEY = "action_mask"


class ActorOptions(NamedTuple):
    """How a network's outputs are to be read. A worker needs this to act on a network that runs elsewhere."""

    squashed: bool  # Continuous actions go through tanh, as those of SAC do.
    outputs: OutputKind | None  # It is set for a network whose files do not say what it gives.
    masks: ActionMasks | None


class NetworkMemory(NamedTuple):
    """What a network remembers of one episode."""

    state: np.ndarray
    chunk: OpenChunk | None


class NetworkActor:
    """Runs a network in tiles, keeps each lane's state, and draws actions from its outputs."""

    uses_the_device = True  # It is false for a plain function, which runs wherever it likes.

    def __init__(
        self,
        network: BatchFunction,
        request: ActorRequest,
        squashed: bool = False,
        outputs: OutputKind | None = None,
        masks: ActionMasks | None = None,
        *,
        always_whole_tiles: bool = False,
    ) -> None:
        self.options = ActorOptions(squashed, outputs, masks)
        self.exploration = request.exploration
        self._environment = request.environment
        maths = maths_for(request.portable)
        self._chooser = chooser = ActionChooser(request.action_space, request.exploration, squashed, maths)
        self._random_numbers = EpisodeRandomNumbers(request.lanes, chooser.normal_count, chooser.uniform_count, maths)
        self._state = np.zeros((request.lanes, network.state_size), np.float32)
        self._chunks = Chunks(request.lanes, request.chunk) if request.chunk else None
        self._extras = request.extras
        self.network = (
            network if isinstance(network, BatchInvariantNetwork) else _in_tiles(network, request, always_whole_tiles)
        )
        self.tile = self.network.tile
        parameter_shape = self.network.trial_outputs["parameters"].shape[1:]
        if request.chunk:
            require(parameter_shape[:-1] == (request.chunk,), f"This policy {GIVES_ONE_ACTION}")
            parameter_shape = parameter_shape[1:]
        if parameter_shape != (chooser.parameter_count,):
            raise InputError(
                f"The model gives distribution parameters of shape {list(parameter_shape)}, but the action space "
                f"{describe(request.action_space)} needs [{chooser.parameter_count}]."
            )
        if "rnn_state" in request.extras and not network.state_size:
            raise InputError("This policy has no recurrent state, so record.rnn_state must be off.")
        if "values" in request.extras and "values" not in self.network.trial_outputs:
            raise InputError("This policy has no critic, so record.values must be off.")
        for name in sorted(request.extras & {"values", "rnn_state"}):
            require(
                request.chunk in (None, 1),
                f"With chunk = {request.chunk}, the network skips observations, so record.{name} must be off",
            )
        shapes = {"distribution": parameter_shape, "values": (), "rnn_state": (network.state_size,)}
        self.columns = {f"infos/{name}": Column(np.dtype(np.float32), shapes[name]) for name in sorted(request.extras)}

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._random_numbers.begin(lane, noise_seed)
        self.forget(lane)

    def forget(self, lanes: int | np.ndarray) -> None:
        self._state[lanes] = 0
        if self._chunks:
            self._chunks.discard(lanes)

    def memories(self, lanes: np.ndarray) -> list[NetworkMemory | None]:
        if not self._state.size and not self._chunks:
            return [None] * len(lanes)
        return [
            NetworkMemory(self._state[lane].copy(), self._chunks.open_chunk(lane) if self._chunks else None)
            for lane in lanes.tolist()
        ]

    def resume(self, lanes: np.ndarray, memories: list[NetworkMemory | None], rng: np.random.Generator) -> None:
        self._random_numbers.take_next_from(rng, lanes)
        self.forget(lanes)
        for lane, memory in zip(lanes.tolist(), memories, strict=True):
            if memory:
                self._state[lane] = memory.state
                if self._chunks:
                    self._chunks.resume(lane, memory.chunk)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        state = self._state.take(lanes, axis=0) if "rnn_state" in self._extras else None
        if self._chunks:
            outputs = self._chunks.next_step(lanes, observations, self._run_network)
        else:
            outputs = self._run_network(lanes, observations)
        normals, uniforms = self._random_numbers.draw(lanes)
        masks = self.options.masks
        allowed = masks(lanes, observations, self._environment) if masks else outputs.get("allowed")
        decision = self._chooser.choose(outputs["parameters"], normals, uniforms, allowed)
        if "distribution" in self._extras:
            decision["infos/distribution"] = outputs["parameters"]
        if "values" in self._extras:
            decision["infos/values"] = outputs["values"]
        if state is not None:
            decision["infos/rnn_state"] = state
        return decision

    def _run_network(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        """Advances these lanes' state, and returns the network's other outputs."""
        inputs = {**observations, "state": self._state.take(lanes, axis=0)} if self._state.size else observations
        outputs = self.network(inputs)
        _require_finite(outputs, observations, lanes)
        if self._state.size:
            self._state[lanes] = outputs.pop("state")
        return outputs


def _require_finite(outputs: Arrays, observations: Arrays, lanes: np.ndarray) -> None:
    for name, values in outputs.items():
        finite = np.isfinite(values)
        if np.count_nonzero(finite) < finite.size:
            row = finite.reshape(len(lanes), -1).all(axis=1).argmin()
            floats = [array for array in observations.values() if array.dtype.kind == "f"]
            finite_input = all(np.isfinite(array[row]).all() for array in floats)
            cause = "" if finite_input else ", for an observation that was not finite either"
            raise LaneError(lanes[row], f"the policy gave NaN or infinity in its {name}{cause}")


def _in_tiles(network: BatchFunction, request: ActorRequest, always_whole: bool) -> TiledNetwork:
    """Uses the tile that the recipe sets. Otherwise it tries the default, and falls back to one row at a time."""
    # A GPU has other kernels for nearly every size of batch, so it only ever gets one.
    always_whole = always_whole or request.device != "cpu"
    if request.tile:
        return TiledNetwork(network, request.observation_space, request.tile, always_whole)
    try:
        return TiledNetwork(network, request.observation_space, _default_tile(request), always_whole)
    except UnstableTileError:
        row_by_row = TiledNetwork(network, request.observation_space, 1)
    row_by_row.fell_back = True
    return row_by_row


def _default_tile(request: ActorRequest) -> int:
    if request.device != "cpu" or request.stands_in_for_a_gpu:
        return GPU_TILE
    has_images = any(len(spec.shape) > 1 for spec in trees.leaves(request.observation_space))
    return IMAGE_TILE if has_images else VECTOR_TILE


def mask_from_the_observation(
    _lanes: np.ndarray, observations: Arrays, _environment: Callable[[int], Any]
) -> np.ndarray:
    """The choices that the observation's `action_mask` allows."""
    allowed = observations[f"observations/{MASK_KEY}"] != 0
    # Where a mask allows nothing, Sample Factory chooses among all actions.
    return allowed | ~allowed.any(axis=1, keepdims=True)


def mask_from_the_environment(
    lanes: np.ndarray, _observations: Arrays, environment: Callable[[int], Any]
) -> np.ndarray:
    """The choices that each environment's method `action_masks` allows."""
    masks = []
    for lane in lanes.tolist():
        env = environment(lane)
        while "action_masks" not in dir(env):
            env = env.env
        masks.append(np.ravel(env.action_masks()).astype(bool))
    return np.stack(masks)
