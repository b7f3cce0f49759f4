"""Sample Factory's built-in architectures, as a graph. Every saved weight must be used, and have the right shape."""

import math
import re
from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field

from rollpack.common.settings import Settings
from rollpack.dataset.schema.spaces import Arrays, Space, Spec, describe, path_part
from rollpack.errors import InputError, abridged
from rollpack.policies.acting.distributions import parameter_count
from rollpack.policies.runtime.graph import ELEMENT_TYPES, Graph

Size = Annotated[int, Field(ge=1, le=2**20)]
Layers = Annotated[list[Size], Field(max_length=256)]

# Each layer has its channels, its kernel size and its stride.
_CONVNETS = {
    "convnet_simple": [(32, 8, 4), (64, 4, 2), (128, 3, 2)],
    "convnet_impala": [(16, 8, 4), (32, 4, 2)],
    "convnet_atari": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
}
_RESNET_CHANNELS = (16, 32, 32)
_NORMALISER = "obs_normalizer.running_mean_std.running_mean_std"
_ENCODER_KEY = re.compile(r"(?:actor_|critic_)?encoder\.encoders\.([^.]+)\.(?:mlp_head|enc|conv_head|mlp_layers)\.")
_DOOM_ENCODER_KEY = re.compile(
    r"(?:actor_|critic_)?encoder\.(?:basic_encoder\.(?:enc|conv_head|mlp_layers)|measurements_head)\."
)
_DOOM_MEASUREMENT_LAYERS = [128, 128]
_OTHER_KEY = re.compile(
    r"(?:actor_|critic_)?(?:core\.core\.(?:weight|bias)_[ih]h_l\d+$|decoder\.mlp\.\d+\.)|obs_normalizer\.|"
    r"returns_normalizer\.|critic_linear\.|action_parameterization\.(?:distribution_linear\.|learned_stddev$)"
)


class Architecture(Settings):
    """The part of an experiment's config that decides what its built-in model computes.

    The defaults are Sample Factory's, for configs older than a key.
    """

    model_config = ConfigDict(extra="ignore", strict=False)

    encoder_mlp_layers: Layers = [512, 512]  # noqa: RUF012 - pydantic copies it
    encoder_conv_architecture: str = "convnet_simple"
    encoder_conv_mlp_layers: Layers = [512]  # noqa: RUF012
    decoder_mlp_layers: Layers = []  # noqa: RUF012
    nonlinearity: Literal["elu", "relu", "tanh"] = "elu"
    use_rnn: bool = True
    rnn_type: Literal["gru", "lstm"] = "gru"
    rnn_size: Size = 512
    rnn_num_layers: Annotated[int, Field(ge=1, le=256)] = 1
    actor_critic_share_weights: bool = True
    adaptive_stddev: bool = True
    continuous_tanh_scale: float = 0.0
    obs_subtract_mean: float = 0.0
    obs_scale: Annotated[float, Field(gt=0)] = 1.0
    normalize_input: bool = True
    normalize_input_keys: list[str] | None = None


def foreign_keys(weights: Arrays, trained_on: str) -> list[str]:
    """Names that no built-in architecture has. The encoder of the ViZDoom examples is built in for their tasks."""
    known = [_ENCODER_KEY, _OTHER_KEY, *([_DOOM_ENCODER_KEY] if trained_on.startswith("doom_") else [])]
    return [key for key in weights if not any(pattern.match(key) for pattern in known)]


def build_graph(
    architecture: Architecture, weights: Arrays, observation_space: Space, action_space: Space, extras: frozenset[str]
) -> Graph:
    builder = _Builder(architecture, weights)
    builder.build(_observation_keys(observation_space, weights), action_space, extras)
    problems = builder.problems()
    if problems:
        raise InputError(
            f"The weights do not fit the config and the environment (observations {describe(observation_space)}, "
            f"actions {describe(action_space)}): {'; '.join(problems)}. Check --env and the experiment's config."
        )
    return builder.graph


def _observation_keys(space: Space, weights: Arrays) -> dict[str, tuple[str, Spec]]:
    """The column path and spec behind each key of the model's observation dict."""
    if isinstance(space, Spec):
        trained = {match[1] for match in map(_ENCODER_KEY.match, weights) if match}
        key = trained.pop() if len(trained) == 1 else "obs"
        keys = {key: ("observations", space)}
    elif isinstance(space, dict) and all(isinstance(child, Spec) for child in space.values()):
        keys = {key: (f"observations/{path_part(key)}", spec) for key, spec in space.items() if isinstance(spec, Spec)}
    else:
        keys = {}
    if not keys or any(len(spec.shape) not in (1, 3) for _, spec in keys.values()):
        raise InputError(
            f"Sample Factory's built-in encoders take vectors, images or a flat Dict of them, not {describe(space)}. "
            "Check --env."
        )
    return dict(sorted(keys.items()))


class _Builder:
    """Adds layers to a graph.

    In its methods, `key` is a layer's name in the checkpoint, `value` names the layer's input in the graph,
    and `width` is the size of that input.
    """

    def __init__(self, architecture: Architecture, weights: Arrays) -> None:
        self.graph = Graph()
        self._config = architecture
        self._weights = weights
        self._expected: dict[str, tuple[int, ...]] = {}

    def problems(self) -> list[str]:
        misshapen, missing, unexpected = [], [], []
        for key, shape in self._expected.items():
            if key not in self._weights:
                missing.append(f"{key} {list(shape)}")
            elif self._weights[key].shape != shape:
                misshapen.append(f"{key} is {list(self._weights[key].shape)}, not {list(shape)}")
        for key, array in self._weights.items():
            # The scale of returns matters to training alone.
            if key not in self._expected and not key.startswith("returns_normalizer."):
                unexpected.append(f"{key} {list(array.shape)}")
        labelled = [("", misshapen), ("missing ", missing), ("unexpected ", unexpected)]
        return [label + abridged(items, 3) for label, items in labelled if items]

    def _weight(self, key: str, *shape: int) -> np.ndarray:
        self._expected[key] = shape
        array = self._weights.get(key)
        # A stand-in lets the build go on, so that the error can list every misfit.
        return array.astype(np.float32) if array is not None and array.shape == shape else np.ones(1, np.float32)

    def build(self, keys: dict[str, tuple[str, Spec]], action_space: Space, extras: frozenset[str]) -> None:
        config, graph = self._config, self.graph
        inputs = {key: (self._normalised(key, path, spec), spec.shape) for key, (path, spec) in keys.items()}
        # Without shared weights, the actor and the critic each have a tower of their own, with its own state.
        prefixes = [""] if config.actor_critic_share_weights else ["actor_", "critic_"]
        tower_state = config.rnn_num_layers * config.rnn_size * (2 if config.rnn_type == "lstm" else 1)
        features, states = [], []
        for index, prefix in enumerate(prefixes):
            encoded = self._encoders(f"{prefix}encoder", inputs)
            value, width = graph.join([output for output, _ in encoded]), sum(size for _, size in encoded)
            if config.use_rnn:
                value, state = self._recurrent(f"{prefix}core.core", value, width, index * tower_state)
                width = config.rnn_size
                states.append(state)
            value, width = self._mlp(f"{prefix}decoder.mlp", value, width, config.decoder_mlp_layers)
            features.append(value)

        graph.outputs["parameters"] = self._parameters(features[0], width, action_space)
        values = graph.add("Squeeze", self._linear("critic_linear", features[-1], width, 1), np.array([1], np.int64))
        if "values" in extras:
            graph.outputs["values"] = values
        if states:
            if not extras & {"values", "rnn_state"}:
                states = states[:1]  # Nothing needs a separate critic's state, so that tower is not run.
            graph.inputs["state"] = Spec((tower_state * len(states),), np.dtype(np.float32))
            graph.outputs["state"] = graph.join(states)

    def _normalised(self, key: str, path: str, spec: Spec) -> str:
        """Adds an input and its normalising.

        Keeps Sample Factory's order and precision, since a pixel that never varied magnifies rounding 300 times.
        """
        config, graph = self._config, self.graph
        graph.inputs[path] = Spec(spec.shape, np.dtype(np.uint8 if spec.dtype == np.uint8 else np.float32))
        value = graph.add("Cast", path, to=ELEMENT_TYPES["float32"])
        if key == "obs" and abs(config.obs_subtract_mean) > 1e-8:
            value = graph.add("Sub", value, config.obs_subtract_mean)
        if key == "obs" and abs(config.obs_scale - 1) > 1e-8:
            value = graph.add("Mul", value, 1 / config.obs_scale)
        if config.normalize_input and (config.normalize_input_keys is None or key in config.normalize_input_keys):
            mean = self._weight(f"{_NORMALISER}.{key}.running_mean", *spec.shape)
            variance = self._weight(f"{_NORMALISER}.{key}.running_var", *spec.shape)
            self._weight(f"{_NORMALISER}.{key}.count", 1)  # It is not used, but a checkpoint has it.
            with np.errstate(all="ignore"):  # A NaN here is reported as an error on the first step.
                scale = np.float32(1) / np.sqrt(variance + np.float32(1e-5))
            value = graph.add("Clip", graph.add("Mul", graph.add("Sub", value, mean), scale), -5.0, 5.0)
        return value

    def _activation(self, value: str) -> str:
        return self.graph.add(self._config.nonlinearity.title(), value)

    def _linear(self, key: str, value: str, width: int, size: int) -> str:
        weight, bias = self._weight(f"{key}.weight", size, width), self._weight(f"{key}.bias", size)
        return self.graph.add("Gemm", value, weight, bias, transB=1)

    def _mlp(self, key: str, value: str, width: int, sizes: list[int]) -> tuple[str, int]:
        for index, size in enumerate(sizes):
            # Activations take the odd places in the library's list of layers.
            value = self._activation(self._linear(f"{key}.{2 * index}", value, width, size))
            width = size
        return value, width

    def _conv(self, key: str, value: str, depth: int, channels: int, kernel: int, stride: int, pad: int) -> str:
        weight = self._weight(f"{key}.weight", channels, depth, kernel, kernel)
        bias = self._weight(f"{key}.bias", channels)
        return self.graph.add("Conv", value, weight, bias, strides=[stride] * 2, pads=[pad] * 4)

    def _encoders(self, key: str, inputs: dict[str, tuple[str, tuple[int, ...]]]) -> list[tuple[str, int]]:
        """The output and the width of each input's encoder, in the order in which they are joined."""
        if "obs" not in inputs or not any(map(_DOOM_ENCODER_KEY.match, self._weights)):
            return [self._encoder(f"{key}.encoders.{name}", *each) for name, each in inputs.items()]
        encoded = [self._encoder(f"{key}.basic_encoder", *inputs["obs"])]
        if "measurements" in inputs:
            value, shape = inputs["measurements"]
            encoded.append(self._mlp(f"{key}.measurements_head", value, shape[0], _DOOM_MEASUREMENT_LAYERS))
        return encoded

    def _encoder(self, key: str, value: str, shape: tuple[int, ...]) -> tuple[str, int]:
        if len(shape) == 1:
            return self._mlp(f"{key}.mlp_head", value, shape[0], self._config.encoder_mlp_layers)
        name = self._config.encoder_conv_architecture
        depth, *sides = shape
        if name in _CONVNETS:
            key += ".enc"
            for index, (channels, kernel, stride) in enumerate(_CONVNETS[name]):
                value = self._activation(
                    self._conv(f"{key}.conv_head.{2 * index}", value, depth, channels, kernel, stride, 0)
                )
                depth = channels
                sides = [max((side - kernel) // stride + 1, 0) for side in sides]
        elif name == "resnet_impala":
            for index, channels in enumerate(_RESNET_CHANNELS):
                value = self._resnet_stage(f"{key}.conv_head", 4 * index, value, depth, channels)
                depth = channels
                sides = [(side + 1) // 2 for side in sides]
            value = self._activation(value)
        else:
            accepted = ", ".join([*_CONVNETS, "resnet_impala"])
            raise InputError(f"The config's encoder_conv_architecture is {name}, which is none of {accepted}.")
        flat = self.graph.add("Flatten", value)
        return self._mlp(f"{key}.mlp_layers", flat, depth * math.prod(sides), self._config.encoder_conv_mlp_layers)

    def _resnet_stage(self, key: str, first: int, value: str, depth: int, channels: int) -> str:
        value = self._conv(f"{key}.{first}", value, depth, channels, 3, 1, 1)
        value = self.graph.add("MaxPool", value, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for block in (first + 2, first + 3):
            inner = value
            for layer in (1, 3):
                name = f"{key}.{block}.res_block_core.{layer}"
                inner = self._conv(name, self._activation(inner), channels, channels, 3, 1, 1)
            value = self.graph.add("Add", inner, value)
        return value

    def _recurrent(self, key: str, value: str, width: int, offset: int) -> tuple[str, str]:
        """The output and the next state, which lists the layers in turn: h for a GRU, h then c for an LSTM."""
        graph, size = self.graph, self._config.rnn_size
        is_lstm = self._config.rnn_type == "lstm"
        all_gates = 4 * size if is_lstm else 3 * size
        add = graph.add
        states: list[str] = []

        def part(whole: str, index: int, start: int = 0) -> str:
            return graph.columns(whole, start + index * size, start + (index + 1) * size)

        def project(source: str, source_width: int, side: str, layer: int) -> str:
            weight = self._weight(f"{key}.weight_{side}_l{layer}", all_gates, source_width)
            bias = self._weight(f"{key}.bias_{side}_l{layer}", all_gates)
            return add("Gemm", source, weight, bias, transB=1)

        for layer in range(self._config.rnn_num_layers):
            hidden = part("state", len(states), offset)
            from_input = project(value, width, "ih", layer)
            from_hidden = project(hidden, size, "hh", layer)
            both = add("Add", from_input, from_hidden)
            if is_lstm:
                input_gate = add("Sigmoid", part(both, 0))
                forget_gate = add("Sigmoid", part(both, 1))
                remembered = add("Mul", forget_gate, part("state", len(states) + 1, offset))
                cell = add("Add", remembered, add("Mul", input_gate, add("Tanh", part(both, 2))))
                output_gate = add("Sigmoid", part(both, 3))
                value = add("Mul", output_gate, add("Tanh", cell))
                states += [value, cell]
            else:
                reset_gate = add("Sigmoid", part(both, 0))
                update_gate = add("Sigmoid", part(both, 1))
                candidate = add("Tanh", add("Add", part(from_input, 2), add("Mul", reset_gate, part(from_hidden, 2))))
                value = add("Add", candidate, add("Mul", update_gate, add("Sub", hidden, candidate)))
                states.append(value)
            width = size
        return value, graph.join(states)

    def _parameters(self, value: str, width: int, action_space: Space) -> str:
        config, graph, count = self._config, self.graph, parameter_count(action_space)
        key = "action_parameterization.distribution_linear"
        if config.adaptive_stddev or not (isinstance(action_space, Spec) and action_space.continuous):
            return self._linear(key, value, width, count)
        means = self._linear(key, value, width, count // 2)
        scale = config.continuous_tanh_scale
        if scale > 0:
            means = graph.add("Mul", graph.add("Tanh", graph.add("Div", means, scale)), scale)
        # The deviations are one learned row. Adding them to the means times zero repeats that row for the whole batch.
        deviations = self._weight("action_parameterization.learned_stddev", count // 2)
        return graph.join([means, graph.add("Add", graph.add("Mul", means, 0.0), deviations)])
