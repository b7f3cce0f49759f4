"""A Sample Factory config and checkpoint, as a policy."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollpack.common import sample_factory
from rollpack.common.documents import read_json
from rollpack.common.settings import validate
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.errors import InputError, abridged, require
from rollpack.policies.acting.distributions import parameter_count
from rollpack.policies.acting.network_actor import MASK_KEY, NetworkActor, mask_from_the_observation
from rollpack.policies.base import ActorRequest, BatchFunction, TrainingEnv
from rollpack.policies.runtime import engines
from rollpack.policies.safe_loading import ROUTES_FOR_TORCH, TorchFile, as_array
from rollpack.policies.sample_factory import builtin
from rollpack.policies.sample_factory.builtin import Architecture

_ENVPOOL_FRAME_STACK = 4


class SampleFactoryPolicy:
    """A Sample Factory config and checkpoint.

    `architecture` is None for a custom model, which runs through the real library.
    """

    def __init__(self, config_file: Path, checkpoint: bytes, checkpoint_file: Path) -> None:
        self.config = read_json(config_file)
        file = _read(checkpoint, checkpoint_file, self.config)
        if not isinstance(file.root, dict) or not isinstance(file.root.get("model"), dict):
            raise InputError(
                f"{checkpoint_file} is not a Sample Factory checkpoint: it has no 'model' entry. {ROUTES_FOR_TORCH}"
            )
        self.weights = file.arrays(file.root["model"])
        self.training_return = _best_return(self.config, file.root)
        self.architecture = None
        if not sample_factory.has_custom_model():
            foreign_keys = builtin.foreign_keys(self.weights, str(self.config.get("env")))
            if foreign_keys:
                raise InputError(
                    f"{checkpoint_file} is of a custom model (it has {abridged(foreign_keys, 2)}). Install the extra "
                    "[sample-factory] and pass --import MODULE with the module that registers the model."
                )
            self.architecture = validate(Architecture, self.config, str(config_file))

    @property
    def config_sha256(self) -> str:
        """A hash of the settings that can change an action. A custom model may read any of them."""
        settings = self.architecture.model_dump(exclude_defaults=True) if self.architecture else self.config
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    @property
    def training_env(self) -> TrainingEnv:
        config = self.config
        used_envpool = "env_agents" in config
        keys = {
            "sample_factory_config": json.dumps(config, sort_keys=True),
            "pipeline": "envpool" if used_envpool else "sample-factory",
            "frame_skip": config.get("env_frameskip"),
            # Sample Factory does not pass its own setting on to EnvPool, which then uses its default.
            "frame_stack": _ENVPOOL_FRAME_STACK if used_envpool else config.get("env_framestack"),
            **{f"kwargs.{name}": value for name, value in _doom_arguments(config).items()},
        }
        env_id = None if config.get("env") is None else str(config["env"])
        return TrainingEnv(env_id, {key: value for key, value in keys.items() if value is not None})

    def network(self, request: ActorRequest, without_mask: bool = False) -> BatchFunction:
        seen_space = request.observation_space
        if without_mask and isinstance(seen_space, dict):
            seen_space = {key: child for key, child in seen_space.items() if key != MASK_KEY}
        if self.architecture is None:
            from rollpack.policies.sample_factory.custom import custom_network

            return custom_network(self.config, self.weights, request, seen_space)
        graph = builtin.build_graph(self.architecture, self.weights, seen_space, request.action_space, request.extras)
        return engines.network_for(graph, request)

    def actor(self, request: ActorRequest) -> NetworkActor:
        """Makes an actor, which applies an observation's `action_mask` wherever the model does without that key.

        After version 2.1.1, the library keeps the mask from the model, and applies it to the logits. Before, that key
        was like any other.
        """
        is_custom = self.architecture is None
        require(
            not (is_custom and request.portable),
            "`portable` covers Sample Factory's built-in architectures, and not a custom model. Export it to ONNX",
        )
        space = request.observation_space
        if not isinstance(space, dict) or MASK_KEY not in space:
            return NetworkActor(self.network(request), request)
        has_weights_for_it = any(f".{MASK_KEY}." in key for key in self.weights)
        if (is_custom and sample_factory.masks_actions()) or not (is_custom or has_weights_for_it):
            return self._masked_actor(request, space[MASK_KEY])
        if not has_weights_for_it:
            with suppress(Exception):  # A custom model that reads the key fails without it.
                return self._masked_actor(request, space[MASK_KEY])
        return NetworkActor(self.network(request), request)

    def _masked_actor(self, request: ActorRequest, mask: Space) -> NetworkActor:
        actions = request.action_space
        is_discrete = isinstance(actions, Spec) and actions.kind == "Discrete"
        fits = is_discrete and isinstance(mask, Spec) and mask.shape == (parameter_count(actions),)
        require(fits, f"An {MASK_KEY} needs Discrete actions, and an entry for each of them")
        return NetworkActor(self.network(request, without_mask=True), request, masks=mask_from_the_observation)

    def libraries(self, device: str) -> list[str]:
        return ["sample-factory", "torch"] if self.architecture is None else [engines.library_for(device)]


def _doom_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """The flags that change a ViZDoom task, as its `env.kwargs`. None leaves a value to the task."""
    arguments = {name: config.get(name) for name in ("res_w", "res_h", "wide_aspect_ratio", "timelimit")}
    arguments["channels_last"] = config.get("pixel_format", "CHW") != "CHW"
    arguments["num_bots"] = None if config.get("num_bots") == -1 else config.get("num_bots")
    return arguments


def _read(checkpoint: bytes, path: Path, config: dict[str, Any]) -> TorchFile:
    """Opens a checkpoint, with advice if it may not be Sample Factory's.

    Other trainers also leave a config.json beside their checkpoints.
    """
    try:
        return TorchFile(checkpoint, path)
    except InputError as error:
        if "env" in config and path.suffix != ".pt2":
            raise
        raise InputError(f"{error} {ROUTES_FOR_TORCH}") from error


def _best_return(config: dict[str, Any], checkpoint: dict[str, Any]) -> float | None:
    best = as_array(checkpoint.get("best_performance"))
    if best is None or config.get("save_best_metric", "reward") != "reward":
        return None
    # Until a best checkpoint has been saved, the entry is -1e9.
    return round(float(best), 3) if -1e8 < best < 1e30 else None
