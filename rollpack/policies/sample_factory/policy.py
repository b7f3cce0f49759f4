"""A Sample Factory config and checkpoint, as a policy."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from rollpack.documents import read_json
from rollpack.errors import InputError, abridged
from rollpack.policies.actor import NetworkActor
from rollpack.policies.base import ActorRequest, Network
from rollpack.policies.inert import as_array
from rollpack.policies.sample_factory import builtin
from rollpack.policies.sample_factory.architecture import Architecture
from rollpack.policies.torch_file import TorchFile
from rollpack.settings import validate


class SampleFactoryPolicy:
    def __init__(self, config_file: Path, checkpoint: bytes, checkpoint_file: Path) -> None:
        self.config = read_json(config_file)
        file = TorchFile(checkpoint, checkpoint_file)
        if not isinstance(file.root, dict) or not isinstance(file.root.get("model"), dict):
            raise InputError(f"{checkpoint_file} is not a Sample Factory checkpoint: it has no 'model' entry.")
        self.weights = file.arrays(file.root["model"])
        best = as_array(file.root.get("best_performance"))
        # Until a best checkpoint has been saved, it is -1e9.
        scored = self.config.get("save_best_metric", "reward") == "reward" and best is not None and -1e8 < best < 1e30
        self.training_return = round(float(best), 3) if scored and best is not None else None
        self.architecture = None
        if not _custom_model_registered():
            if foreign := builtin.foreign_keys(self.weights):
                raise InputError(
                    f"{checkpoint_file} is of a custom model (it has {abridged(foreign, 2)}). Install the extra "
                    "[sample-factory] and pass --import MODULE with the module that registers the model."
                )
            self.architecture = validate(Architecture, self.config, str(config_file))

    @property
    def config_sha256(self) -> str:
        """Of the settings that can change an action. A custom model may read any of them."""
        settings = self.architecture.model_dump(exclude_defaults=True) if self.architecture else self.config
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    @property
    def trained_on(self) -> dict[str, Any]:
        config = self.config
        defaults = {"id": config.get("env"), "sample_factory_config": json.dumps(config, sort_keys=True)}
        defaults["pipeline"] = "envpool" if "env_agents" in config else "sample-factory"
        defaults["frame_skip"] = config.get("env_frameskip")
        # Sample Factory does not tell EnvPool how many frames to stack.
        defaults["frame_stack"] = 4 if "env_agents" in config else config.get("env_framestack")
        return {key: value for key, value in defaults.items() if value is not None}

    def network(self, request: ActorRequest) -> Network:
        if request.device != "cpu":
            from rollpack.policies.torch_network import make_reproducible

            make_reproducible(request.tf32)
        if self.architecture is None:
            from rollpack.policies.sample_factory.custom import custom_network

            return custom_network(self.config, self.weights, request)
        graph = builtin.build_graph(
            self.architecture, self.weights, request.observation_space, request.action_space, request.extras
        )
        if request.device == "cpu":
            from rollpack.policies.incremental import cpu_network

            return cpu_network(graph)
        from rollpack.policies.torch_network import from_graph

        return from_graph(graph, request.device)

    def actor(self, request: ActorRequest) -> NetworkActor:
        return NetworkActor(self.network(request), request)

    def libraries(self, device: str) -> list[str]:
        if self.architecture is None:
            return ["sample-factory", "torch"]
        return ["onnxruntime" if device == "cpu" else "torch"]


def _custom_model_registered() -> bool:
    context = sys.modules.get("sample_factory.algo.utils.context")
    if context is None:
        return False
    factory = context.global_model_factory()
    return vars(factory) != vars(type(factory)())
