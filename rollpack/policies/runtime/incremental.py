"""Convolutions that redo only what has changed, since most of an Atari screen is as it was a step before.

A "place" is one position in a layer's output, and its "patch" is the part of the layer below that it reads. Each layer
keeps its latest output for each row of the batch, and recomputes the places whose patch has changed. A place is always
computed from its whole patch, so the result depends on the image alone, and not on what came before.

The first layer is not a convolution. It cuts the image into cells of 4 by 4 pixels and normalises them. The first
convolution has a stride of 4, so it then reads whole cells.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.policies.base import Network
from rollpack.policies.runtime.graph import Graph, Node

Runtime: TypeAlias = Callable[[Graph], Network]

# A cell is this many pixels wide and high. One row of a cell is then four bytes, which are moved as one uint32.
_CELL = 4
# Places are computed in multiples of this, because libraries use other kernels, with other bits, for a row or two.
_PLACE_MULTIPLE = 6
_PER_PIXEL_OPERATORS = ("Cast", "Sub", "Mul", "Clip")
_ACTIVATIONS = ("Relu", "Elu", "Tanh")
_FLOAT = np.dtype(np.float32)


def with_incremental_encoders(graph: Graph, runtime: Runtime) -> Network:
    """Runs each image encoder incrementally where its layers allow that, and it is seen to be exact."""
    rest = replace(graph, inputs=dict(graph.inputs), nodes=list(graph.nodes))
    encoders = {}
    for flatten in graph.needed_nodes():
        if flatten.operator != "Flatten":
            continue
        encoder = _encoder_before(flatten, graph, runtime)
        if encoder is None or not encoder.is_exact():
            continue
        # The rest of the graph takes the encoder's features as a new input, and flattens those instead.
        name = f"features:{flatten.output}"
        encoders[name] = encoder
        rest.inputs[name] = Spec(encoder.output_shape, _FLOAT)
        channels_first = Node("Transpose", (name,), f"{name}:transposed", {"perm": [0, 3, 1, 2]})
        position = rest.nodes.index(flatten)
        rest.nodes[position : position + 1] = [channels_first, flatten._replace(inputs=(channels_first.output,))]
    network = runtime(rest)
    return IncrementalNetwork(encoders, network) if encoders else network


class IncrementalNetwork:
    def __init__(self, encoders: dict[str, "_Encoder"], rest: Network) -> None:
        self._encoders = encoders
        self._rest = rest
        self.state_size = rest.state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        features = {name: encoder(inputs[encoder.input_name]) for name, encoder in self._encoders.items()}
        return self._rest(inputs | features)


class _Layer:
    def __init__(self, network: Network, patches: np.ndarray, shape: tuple[int, int, int]) -> None:
        self._network = network  # It maps `patches`, and the `places` that they are at, to the `values` there.
        self.patches = patches  # Each place has a row here, which lists the entries of the layer below that it reads.
        self.shape = shape  # This is the height, the width and the number of channels.
        self.values = np.zeros((0, shape[2]), _FLOAT)  # There is a row for each place of each image.

    def update(self, below: np.ndarray, entries_per_image: int, changed: np.ndarray) -> None:
        """`changed` has a flag for each place of each image."""
        if len(self.values) < changed.size:
            self.values = np.zeros((changed.size, self.shape[2]), _FLOAT)
        targets = np.flatnonzero(changed)
        if not len(targets):
            return
        padded_count = divide_rounding_up(len(targets), _PLACE_MULTIPLE) * _PLACE_MULTIPLE
        targets = targets.take(np.arange(padded_count), mode="clip")  # The padding repeats the last place.
        images, places = np.divmod(targets, len(self.patches))
        entries = self.patches.take(places, axis=0)
        entries += (images * entries_per_image)[:, None]
        patches = below.take(entries, axis=0).reshape(len(targets), -1)
        if below.dtype == np.uint32:
            patches = patches.view(np.uint8)
        self.values[targets] = self._network({"patches": patches, "places": places})["values"]


class _Encoder:
    def __init__(self, input_name: str, image_shape: tuple[int, ...], layers: list[_Layer]) -> None:
        self.input_name = input_name
        self.output_shape = layers[-1].shape
        self._layers = layers
        self._previous = np.zeros((0, *image_shape), np.uint8)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The features are valid until the next call."""
        images = np.ascontiguousarray(images, np.uint8)
        cell_rows = images.view(np.uint32)
        changed = self._changed_cells(images)
        self._layers[0].update(cell_rows.reshape(-1), cell_rows[0].size, changed)
        for below, layer in itertools.pairwise(self._layers):
            changed = np.logical_or.reduce(changed.take(layer.patches.T, axis=1), axis=1)
            layer.update(below.values, len(below.patches), changed)
        return self._layers[-1].values[: changed.size].reshape(len(images), *self.output_shape)

    def _changed_cells(self, images: np.ndarray) -> np.ndarray:
        """A flag for each cell of each image. The images are then remembered for the next call."""
        count = len(images)
        height, width, _ = self._layers[0].shape
        if len(self._previous) < count:
            self._previous = ~images  # Every pixel now differs, so everything is computed.
        changed_bits = images.view(np.uint32) ^ self._previous[:count].view(np.uint32)
        in_any_channel = np.bitwise_or.reduce(changed_bits, axis=1)
        in_any_row_of_a_cell = np.bitwise_or.reduce(in_any_channel.reshape(count, height, _CELL, width), axis=2)
        self._previous[:count] = images
        return in_any_row_of_a_cell.reshape(count, -1) != 0

    def is_exact(self) -> bool:
        """Whether computing a few places at a time gives the same bits as computing them all at once."""
        random = np.random.default_rng(0)
        images = random.integers(0, 256, (2, *self._previous.shape[1:]), np.uint8)
        self(images)
        for changed_pixels in (1, 1, 2, 3, 5, 8, 13, 50):
            images.reshape(-1)[random.integers(images.size, size=changed_pixels)] ^= 0x80
            piecemeal = self(images).copy()
            self._previous = ~images
            if not np.array_equal(piecemeal, self(images), equal_nan=True):
                return False
        return True


def _encoder_before(flatten: Node, graph: Graph, runtime: Runtime) -> _Encoder | None:
    """None unless unpadded convolutions lead to this node from an image of bytes that divides into cells."""
    input_name, chain = _chain_from_input(flatten.inputs[0], graph)
    normalising = list(itertools.takewhile(lambda node: node.operator in _PER_PIXEL_OPERATORS, chain))
    rest = chain[len(normalising) :]
    convolutions, activations = rest[::2], rest[1::2]
    if not convolutions or any(node.operator not in _ACTIVATIONS for node in activations):
        return None
    if any(node.operator != "Conv" or any(node.attributes["pads"]) for node in convolutions):
        return None
    image = graph.inputs[input_name]
    first_kernel = graph.constants[convolutions[0].inputs[1]].shape[2:]
    if image.dtype != np.uint8 or convolutions[0].attributes["strides"] != [_CELL, _CELL]:
        return None
    if any(side % _CELL for side in (*image.shape[1:], *first_kernel)):
        return None

    layers = [_normalising_layer(image.shape, normalising, graph.constants, runtime)]
    for convolution, activation in zip(convolutions, activations, strict=True):
        weight, bias = (graph.constants[name] for name in convolution.inputs[1:])
        if convolution is convolutions[0]:
            weight, stride = _as_cells(weight), 1
        else:
            weight, stride = np.moveaxis(weight, 1, -1), convolution.attributes["strides"][0]
        layers.append(_convolution_layer(layers[-1].shape, weight, bias, stride, activation.operator, runtime))
    return _Encoder(input_name, image.shape, layers)


def _chain_from_input(value: str, graph: Graph) -> tuple[str, list[Node]]:
    """Follows first inputs back from a value. Returns the graph's input that this reaches, and the nodes from there."""
    node_that_gives = {node.output: node for node in graph.nodes}
    chain = []
    while value in node_that_gives:
        chain.append(node_that_gives[value])
        value = chain[-1].inputs[0]
    return value, chain[::-1]


def _as_cells(array: np.ndarray) -> np.ndarray:
    """Rearranges (..., channels, height, width) into (..., cell row, cell column, the cell's entries)."""
    *leading, channels, height, width = array.shape
    split = array.reshape(-1, channels, height // _CELL, _CELL, width // _CELL, _CELL)
    return split.transpose(0, 2, 4, 1, 3, 5).reshape(*leading, height // _CELL, width // _CELL, -1)


def _normalising_layer(image_shape: tuple[int, ...], nodes: list[Node], constants: Arrays, runtime: Runtime) -> _Layer:
    pixel_numbers = _as_cells(np.arange(np.prod(image_shape)).reshape(image_shape))
    height, width, cell_size = pixel_numbers.shape
    graph = Graph({"patches": Spec((cell_size,), np.dtype(np.uint8)), "places": Spec((), np.dtype(np.int64))})
    value = "patches"
    for node in nodes:
        operands: list[str | np.ndarray] = []
        for name in node.inputs[1:]:
            constant = constants[name]
            if constant.ndim:  # It has a value for each pixel, so each place needs its own part of it.
                operands.append(graph.add("Gather", _as_cells(constant).reshape(-1, cell_size), "places"))
            else:
                operands.append(constant)
        value = graph.add(node.operator, value, *operands, **node.attributes)
    graph.outputs["values"] = value
    uint32_numbers = pixel_numbers.reshape(-1, cell_size)[:, ::_CELL] // _CELL
    return _Layer(runtime(graph), uint32_numbers, (height, width, cell_size))


def _convolution_layer(
    shape_below: tuple[int, ...], weight: np.ndarray, bias: np.ndarray, stride: int, activation: str, runtime: Runtime
) -> _Layer:
    """`weight` has its input channels last."""
    places_below = np.arange(shape_below[0] * shape_below[1]).reshape(shape_below[:2])
    windows = np.lib.stride_tricks.sliding_window_view(places_below, weight.shape[1:3])[::stride, ::stride]
    graph = Graph({"patches": Spec((weight[0].size,), _FLOAT)})
    product = graph.add("Gemm", "patches", weight.reshape(len(weight), -1), bias, transB=1)
    graph.outputs["values"] = graph.add(activation, product)
    height, width = windows.shape[:2]
    return _Layer(runtime(graph), windows.reshape(height * width, -1).copy(), (height, width, len(weight)))
