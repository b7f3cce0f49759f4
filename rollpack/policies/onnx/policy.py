"""An ONNX model as a policy."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Arrays, Space
from rollpack.errors import abridged, require
from rollpack.policies.acting.model_outputs import actor_for, misfit
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.acting.output_roles import MisfitError
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest
from rollpack.policies.onnx.bound_model import Binding, BoundModel, agree
from rollpack.policies.runtime import devices
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.portable.network import portable_network, require_portable_dtypes

_MOST_PORTS_SHOWN = 12
_TRIAL_ROWS = 4
_ROUNDING, _TF32_ROUNDING = 1e-3, 5e-2


class OnnxPolicy:
    training_env = None
    training_return = None

    def __init__(self, model: Any, external: Mapping[str, bytes], path: Path) -> None:
        """`external` has the files of its weights, by the names that the model gives them."""
        from rollpack.policies.onnx import model_file

        self._model = model = model_file.self_contained(model, external, path)
        hashes = [hashlib.sha256(external[name]).digest() for name in sorted(external)]
        self.config_sha256 = hashlib.sha256(b"".join(hashes)).hexdigest()
        inputs, outputs = model_file.inputs_of(model), model_file.outputs_of(model)
        takes, gives = (abridged(map(str, ports), _MOST_PORTS_SHOWN) for ports in (inputs, outputs))
        self._description = f"{path.name} takes {takes or 'nothing'}, and gives {gives}."
        self._endings = model_file.endings_of(model)
        self._bound: tuple[Space, Binding] | None = None
        self._portable_graph: Graph | None = None  # It is that of the binding, once a portable actor has needed it.

    def __getstate__(self) -> dict[str, Any]:
        """Workers get only the binding and its graph. So they all run it in one way, and need not import `onnx`."""
        return {**self.__dict__, "_model": None}

    def actor(self, request: ActorRequest) -> NetworkActor:
        binding = self._binding_for(request)
        if request.portable:
            model = self._portable(binding, request)
        elif request.device == "cpu":
            model = self._on_onnx_runtime(binding)
        else:
            model = self._on_device(binding, request)
        return actor_for(model, replace(request, tile=request.tile or binding.fixed_rows), self._endings)

    def libraries(self, device: str) -> list[str]:
        return [devices.library_for(device)]

    def _binding_for(self, request: ActorRequest) -> Binding:
        if self._bound is None or self._bound[0] != request.observation_space:
            from rollpack.policies.onnx.preparing import bind

            try:
                self._bound = request.observation_space, bind(self._model, request)
            except MisfitError as error:
                raise misfit(error, self._description, request) from None
            self._portable_graph = None
        return self._bound[1]

    def _on_onnx_runtime(self, binding: Binding) -> BoundModel:
        from rollpack.policies.runtime.onnx_network import open_session

        return BoundModel(binding, open_session(binding.content).run, self._description)

    def _portable(self, binding: Binding, request: ActorRequest) -> BoundModel:
        graph = self._portable_graph
        if graph is None:
            from rollpack.policies.runtime.onnx_graph import graph_of

            graph = graph_of(binding.content)
            require_portable_dtypes(graph, [feed.port.dtype for feed in binding.observations + binding.states])
        network = portable_network(graph, request.device)

        def run(names: list[str], inputs: Arrays) -> list[np.ndarray]:
            outputs = network(inputs)
            return [outputs[name] for name in names]

        model = BoundModel(binding, run, self._description)
        if self._portable_graph is None:
            require(
                self._agrees_with_onnx_runtime(model, binding, request, _ROUNDING),
                "With portable arithmetic, the model does not give what ONNX Runtime gives. Set portable = false",
            )
            self._portable_graph = graph
        return model

    def _on_device(self, binding: Binding, request: ActorRequest) -> BoundModel:
        from rollpack.policies.runtime import onnx_on_torch, torch_network

        torch_network.make_reproducible(request.tf32)
        model = BoundModel(binding, onnx_on_torch.TorchSession(binding.content, request.device).run, self._description)
        is_same = self._agrees_with_onnx_runtime(model, binding, request, _TF32_ROUNDING if request.tf32 else _ROUNDING)
        require(is_same, f"On {request.device}, the model does not give what ONNX Runtime gives. Use --device cpu")
        return model

    def _agrees_with_onnx_runtime(
        self, model: BoundModel, binding: Binding, request: ActorRequest, tolerance: float
    ) -> bool:
        inputs = random_inputs(request.observation_space, model.state_size, _TRIAL_ROWS)
        return agree(model(inputs), self._on_onnx_runtime(binding)(inputs), _TRIAL_ROWS, tolerance)
