"""An ONNX model as a policy, and its files: the model itself, and any that hold its weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.dataset.schema.spaces import Space
from rollpack.errors import RefusedError, abridged, require
from rollpack.policies.acting.model_outputs import actor_for, explained_mismatch
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.acting.output_roles import ModelMismatchError
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest, PolicyFormat, SavedPolicy
from rollpack.policies.onnx.binding import MOST_BYTES, Binding, BoundModel, agree
from rollpack.policies.runtime import engines
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.portable.network import require_portable_dtypes

_MOST_PORTS_SHOWN = 12
_TRIAL_ROWS = 4
_ROUNDING, _TF32_ROUNDING = 1e-3, 5e-2


class OnnxFormat(PolicyFormat):
    """Finds a .onnx file and the files of its weights."""

    description = "an ONNX model (a .onnx file)"
    suffixes = (".onnx",)
    can_be_portable = True
    most_bytes = MOST_BYTES

    def load(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> SavedPolicy:
        from rollpack.policies.onnx import model_file

        model = model_file.parse(content, path)
        external = {}
        for name in model_file.external_files(model, path):
            require(_kept_name(name) in companions, f"{path} keeps its weights in {name}, which is missing")
            file = companions[_kept_name(name)]
            _require_in_folder_of(path, file)
            self.require_small_enough(file)
            external[name] = file.read_bytes()
            refuse_lfs_pointer(external[name], file)
        return OnnxPolicy(model, external, path)

    def checkpoints(self, files: list[str]) -> list[str]:
        """The models at the top, or else those in folders, since a repository often has onnx/model.onnx."""
        return super().checkpoints(files) or [file for file in files if file.endswith(self.suffixes)]

    def recognises_folder(self, files: list[str]) -> bool:
        return bool(super().checkpoints(files))

    def companions(self, files: list[str], checkpoint: str, content: bytes, where: str) -> dict[str, str]:
        from rollpack.policies.onnx import model_file

        names = model_file.external_files(model_file.parse(content, checkpoint), checkpoint)
        places = {name: (PurePosixPath(checkpoint).parent / name).as_posix() for name in names}
        return {_kept_name(name): place for name, place in places.items()}


def _kept_name(name: str) -> str:
    """The file's name without slashes, since a dataset keeps all of a policy's files in one folder."""
    return quote(name, safe="")


def _require_in_folder_of(model: Path, weights: Path) -> None:
    """Refuses weights that are missing, or that link to another place.

    In a download cache, the model and its weights are both links, into one other folder.
    """
    require(weights.is_file(), f"{model} keeps its weights in {weights}, which is missing. Copy that file too")
    target = weights.resolve()
    if not target.is_relative_to(model.parent.resolve()) and target.parent != model.resolve().parent:
        raise RefusedError(f"{weights} is a link that leads out of the model's folder. Replace it with a copy.")


class OnnxPolicy:
    """An ONNX model, which is tied to the observation space when its first actor is made."""

    training_env = None
    training_return = None

    def __init__(self, model: Any, external: Mapping[str, bytes], path: Path) -> None:
        """Makes the model self-contained.

        `external` has the files of its weights, by the names that the model gives them.
        """
        from rollpack.policies.onnx import model_file

        self._model = model = model_file.self_contained(model, external, path)
        hashes = [hashlib.sha256(external[name]).digest() for name in sorted(external)]
        self.config_sha256 = hashlib.sha256(b"".join(hashes)).hexdigest()
        inputs, outputs = model_file.inputs_of(model), model_file.outputs_of(model)
        takes, gives = (abridged(map(str, ports), _MOST_PORTS_SHOWN) for ports in (inputs, outputs))
        self._description = f"{path.name} takes {takes or 'nothing'}, and gives {gives}."
        self._last_operations = model_file.last_operations_of(model)
        self._bound: tuple[Space, Binding] | None = None
        self._portable_graph: Graph | None = None  # It is that of the binding, once a portable actor has needed it.

    def __getstate__(self) -> dict[str, Any]:
        """Workers get only the binding and its graph. So they all run it in one way, and need not import `onnx`."""
        return {**self.__dict__, "_model": None}

    def actor(self, request: ActorRequest) -> NetworkActor:
        binding = self._binding_for(request)
        is_interpreted = request.portable or request.device != "cpu"
        model = self._interpreted(binding, request) if is_interpreted else self._on_onnx_runtime(binding)
        return actor_for(model, replace(request, tile=request.tile or binding.fixed_rows), self._last_operations)

    def libraries(self, device: str) -> list[str]:
        return [engines.library_for(device)]

    def _binding_for(self, request: ActorRequest) -> Binding:
        if self._bound is None or self._bound[0] != request.observation_space:
            from rollpack.policies.onnx.preparing import bind

            try:
                self._bound = request.observation_space, bind(self._model, request)
            except ModelMismatchError as error:
                raise explained_mismatch(error, self._description, request) from None
            self._portable_graph = None
        return self._bound[1]

    def _on_onnx_runtime(self, binding: Binding) -> BoundModel:
        from rollpack.policies.runtime.on_onnxruntime import model_runner

        return BoundModel(binding, model_runner(binding.content), self._description)

    def _interpreted(self, binding: Binding, request: ActorRequest) -> BoundModel:
        """Runs the model with rollpack's own operators, once they are seen to give what ONNX Runtime gives."""
        if request.portable and self._portable_graph:
            return BoundModel(binding, engines.interpreter_for(self._portable_graph, request), self._description)
        from rollpack.policies.onnx.model_file import graph_of

        graph = graph_of(binding.content)
        if request.portable:
            require_portable_dtypes(graph, [feed.port.dtype for feed in binding.observations + binding.states])
            how, remedy, tolerance = "With portable arithmetic", "Set portable = false", _ROUNDING
        else:
            how, remedy = f"On {request.device}", "Use --device cpu"
            tolerance = _TF32_ROUNDING if request.tf32 else _ROUNDING
        model = BoundModel(binding, engines.interpreter_for(graph, request), self._description)
        inputs = random_inputs(request.observation_space, model.state_size, _TRIAL_ROWS)
        require(
            agree(model(inputs), self._on_onnx_runtime(binding)(inputs), _TRIAL_ROWS, tolerance),
            f"{how}, the model does not give what ONNX Runtime gives. {remedy}",
        )
        if request.portable:
            self._portable_graph = graph
        return model
