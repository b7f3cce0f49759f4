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
from rollpack.policies.base import BatchFunction
from rollpack.policies.runtime.graph import Graph, Node

_Engine: TypeAlias = Callable[[Graph], BatchFunction]
# It takes patches and the places that they are at, and gives the values there.
_Compute: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A cell is this many pixels wide and high. One row of a cell is then four bytes, which are moved as one uint32.
_CELL = 4
# Places are computed in multiples of this, because libraries use other kernels, with other bits, for a row or two.
_PLACE_MULTIPLE = 6
# Each of these operators applies a function with each of its constants.
_PER_PIXEL: dict[str, list[np.ufunc]] = {
    "Cast": [],
    "Sub": [np.subtract],
    "Mul": [np.multiply],
    "Div": [np.divide],
    "Clip": [np.maximum, np.minimum],
}
_ACTIVATIONS = ("Relu", "Elu", "Tanh")
_FLOAT = np.dtype(np.float32)


def with_incremental_encoders(graph: Graph, engine: _Engine) -> BatchFunction:
    """Runs each image encoder incrementally where its layers allow that, and it is seen to be exact."""
    rest = replace(graph, inputs=dict(graph.inputs), nodes=list(graph.nodes))
    encoders = {}
    for flatten in graph.needed_nodes():
        if flatten.operator != "Flatten":
            continue
        encoder = _encoder_before(flatten, graph, engine)
        if encoder is None or not encoder.is_exact():
            continue
        # The rest of the graph takes the encoder's features as a new input, and flattens those instead.
        name = f"features:{flatten.output}"
        encoders[name] = encoder
        rest.inputs[name] = Spec(encoder.output_shape, _FLOAT)
        channels_first = Node("Transpose", (name,), f"{name}:transposed", {"perm": [0, 3, 1, 2]})
        position = rest.nodes.index(flatten)
        rest.nodes[position : position + 1] = [channels_first, flatten._replace(inputs=(channels_first.output,))]
    network = engine(rest)
    return IncrementalNetwork(encoders, network) if encoders else network


class IncrementalNetwork:
    """A network whose image encoders run incrementally, in front of the rest of its graph."""

    def __init__(self, encoders: dict[str, "_Encoder"], rest: BatchFunction) -> None:
        self._encoders = encoders
        self._rest = rest
        self.state_size = rest.state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        features = {name: encoder(inputs[encoder.input_name]) for name, encoder in self._encoders.items()}
        return self._rest(inputs | features)


class _Layer:
    """One layer of an encoder, with its latest values.

    It numbers the places of all images in one series, and does the same with the entries of the layer below.
    """

    def __init__(
        self, compute: _Compute, patches: np.ndarray, entries_per_image: int, shape: tuple[int, int, int]
    ) -> None:
        """Makes a layer without room for any image.

        `patches` has a row for each place of one image, which lists the entries of the layer below that it reads.
        """
        self._compute = compute
        self._patches_of_one = patches
        self._entries_per_image = entries_per_image
        self.shape = shape  # This is the height, the width and the number of channels.
        self.make_room(0)

    def make_room(self, images: int) -> None:
        """Sizes the layer for this many images, and forgets all of its values."""
        patches, image_numbers = self._patches_of_one, np.arange(images)[:, None, None]
        self._place_count = place_count = images * len(patches)
        self._patches = (patches + image_numbers * self._entries_per_image).reshape(place_count, patches.shape[1])
        readers = _readers_of(patches, self._entries_per_image)
        # The places of an entry that has fewer readers than others are filled up with one that does not exist.
        readers = np.where(readers < 0, place_count, readers + image_numbers * len(patches))
        self._readers = readers.reshape(-1, readers.shape[-1]).astype(np.int32)
        self._positions = np.arange(place_count + _PLACE_MULTIPLE)
        self.values = np.zeros((place_count, self.shape[2]), _FLOAT)
        # With each place as one item, NumPy moves it with one copy.
        self._items = self.values.view(f"V{self.shape[2] * _FLOAT.itemsize}")

    def places_that_read(self, entries: np.ndarray) -> np.ndarray:
        is_reader = np.zeros(self._place_count + 1, bool)
        is_reader.put(self._readers.take(entries, axis=0), True)
        return is_reader[:-1].nonzero()[0]

    def update(self, below: np.ndarray, places: np.ndarray) -> None:
        padded_count = divide_rounding_up(len(places), _PLACE_MULTIPLE) * _PLACE_MULTIPLE
        places = places.take(self._positions[:padded_count], mode="clip")  # The padding repeats the last place.
        patches = below.take(self._patches.take(places, axis=0), axis=0).reshape(padded_count, -1)
        self._items.put(places, self._compute(patches, places).view(self._items.dtype))


def _readers_of(patches: np.ndarray, entry_count: int) -> np.ndarray:
    """A row for each entry, with the places that read it, and then -1."""
    entries = patches.ravel()
    order = entries.argsort()
    counts = np.bincount(entries, minlength=entry_count)
    readers = np.full((entry_count, counts.max()), -1)
    readers[np.arange(counts.max()) < counts[:, None]] = order // patches.shape[1]
    return readers


class _Encoder:
    """The layers from an image to its features, which it updates where the image has changed."""

    def __init__(self, input_name: str, image_shape: tuple[int, ...], layers: list[_Layer]) -> None:
        self.input_name = input_name
        self.output_shape = layers[-1].shape
        self._image_shape = image_shape
        self._layers = layers
        self._previous = np.zeros(0, np.uint32)  # These are the images that the layers' values belong to.
        self._cell_of_row = np.zeros(0, np.int32)  # It is for the rows of cells in one channel of each image.

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The features of these images. They are valid until the next call."""
        count, cell_rows = len(images), np.ascontiguousarray(images, np.uint8).reshape(-1).view(np.uint32)
        if len(self._previous) < len(cell_rows):
            self._make_room(count)
            self._previous = ~cell_rows  # Every pixel now differs, so everything is computed.
        below: np.ndarray = cell_rows
        changed = self._changed_cells(cell_rows, count)
        for layer in self._layers:
            if below is not cell_rows:
                changed = layer.places_that_read(changed)
            if not len(changed):
                break
            layer.update(below, changed)
            below = layer.values
        return self._layers[-1].values.reshape(-1, *self.output_shape)[:count]

    def _make_room(self, count: int) -> None:
        for layer in self._layers:
            layer.make_room(count)
        height, width, _ = self._layers[0].shape
        cells = np.arange(count * height * width, dtype=np.int32).reshape(-1, width)
        self._cell_of_row = cells.repeat(_CELL, axis=0).ravel()

    def _changed_cells(self, cell_rows: np.ndarray, count: int) -> np.ndarray:
        """The cells that differ from the last call's. The images are then remembered for the next call."""
        previous = self._previous[: len(cell_rows)]
        differs = (cell_rows != previous).reshape(count, self._image_shape[0], -1)
        previous[:] = cell_rows
        in_any_channel = np.bitwise_or.reduce(differs.view(np.uint8), axis=1).view(bool)
        has_changed = np.zeros(in_any_channel.size // _CELL, bool)
        has_changed.put(self._cell_of_row.take(in_any_channel.ravel().nonzero()[0]), True)
        return has_changed.nonzero()[0]

    def is_exact(self) -> bool:
        """Whether computing a few places at a time gives the same bits as computing them all at once."""
        random = np.random.default_rng(0)
        images = random.integers(0, 256, (2, *self._image_shape), np.uint8)
        self(images)
        for changed_pixels in (1, 1, 2, 3, 5, 8, 13, 50):
            images.reshape(-1)[random.integers(images.size, size=changed_pixels)] ^= 0x80
            piecemeal = self(images).copy()
            self._previous = ~self._previous
            if not np.array_equal(piecemeal, self(images), equal_nan=True):
                return False
        return True


def _encoder_before(flatten: Node, graph: Graph, engine: _Engine) -> _Encoder | None:
    """The encoder that ends at this node, if unpadded convolutions lead there from bytes that divide into cells."""
    input_name, chain = _chain_from_input(flatten.inputs[0], graph)
    normalising = list(itertools.takewhile(lambda node: node.operator in _PER_PIXEL, chain))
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

    layers = [_normalising_layer(image.shape, normalising, graph.constants)]
    for convolution, activation in zip(convolutions, activations, strict=True):
        weight, bias = (graph.constants[name] for name in convolution.inputs[1:])
        if convolution is convolutions[0]:
            weight, stride = _as_cells(weight), 1
        else:
            weight, stride = np.moveaxis(weight, 1, -1), convolution.attributes["strides"][0]
        layers.append(_convolution_layer(layers[-1].shape, weight, bias, stride, activation.operator, engine))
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


def _normalising_layer(image_shape: tuple[int, ...], nodes: list[Node], constants: Arrays) -> _Layer:
    """The first layer, which normalises cells with NumPy.

    That is quicker at these few steps than an engine is, and IEEE 754 leaves them only one result.
    """
    pixel_numbers = _as_cells(np.arange(np.prod(image_shape)).reshape(image_shape))
    height, width, cell_size = pixel_numbers.shape
    steps = [
        (function, _as_cells(constant).reshape(-1, cell_size) if constant.ndim else constant)
        for node in nodes
        for function, constant in zip(
            _PER_PIXEL[node.operator], map(constants.__getitem__, node.inputs[1:]), strict=True
        )
    ]

    def normalise(patches: np.ndarray, places: np.ndarray) -> np.ndarray:
        values, places_in_image = patches.view(np.uint8).astype(_FLOAT), places % (height * width)
        for function, constant in steps:
            # A constant may have a value for each pixel. Each place then needs its own part of it.
            function(values, constant.take(places_in_image, axis=0) if constant.ndim else constant, out=values)
        return values

    uint32_numbers = pixel_numbers.reshape(-1, cell_size)[:, ::_CELL] // _CELL
    return _Layer(normalise, uint32_numbers, uint32_numbers.size, (height, width, cell_size))


def _convolution_layer(
    shape_below: tuple[int, ...], weight: np.ndarray, bias: np.ndarray, stride: int, activation: str, engine: _Engine
) -> _Layer:
    """A convolution and its activation, as a product over patches. `weight` has its input channels last."""
    places_below = np.arange(shape_below[0] * shape_below[1]).reshape(shape_below[:2])
    windows = np.lib.stride_tricks.sliding_window_view(places_below, weight.shape[1:3])[::stride, ::stride]
    graph = Graph({"patches": Spec((weight[0].size,), _FLOAT)})
    product = graph.add("Gemm", "patches", weight.reshape(len(weight), -1), bias, transB=1)
    graph.outputs["values"] = graph.add(activation, product)
    height, width = windows.shape[:2]
    network = engine(graph)

    def convolve(patches: np.ndarray, _places: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(network({"patches": patches})["values"])

    return _Layer(convolve, windows.reshape(height * width, -1), places_below.size, (height, width, len(weight)))
