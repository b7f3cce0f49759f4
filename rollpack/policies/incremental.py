"""Convolutions that redo only what has changed, since most of an Atari screen is as it was a step before.

Each layer keeps its latest output for each row of the batch, and recomputes the places whose patch of input differs. A
place is always computed from its whole patch, so the result depends on the image alone, and not on what came before.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from rollpack.dataset.spaces import Arrays, Spec
from rollpack.policies.base import Network
from rollpack.policies.graph import Graph, Node
from rollpack.policies.onnx_network import OnnxNetwork
from rollpack.policies.precision import precise_where_needed

_CELL = 4  # the first convolution's stride; a cell's row of pixels is one uint32
_PLACE_MULTIPLE = 6  # places go through in multiples of this, as libraries have other kernels for a row or two
_PER_PIXEL, _ACTIVATIONS = ("Cast", "Sub", "Mul", "Clip"), ("Relu", "Elu", "Tanh")
_FLOAT = np.dtype(np.float32)


def cpu_network(graph: Graph) -> Network:
    """Incremental wherever the graph allows it and that is seen to be exact."""
    rest = replace(graph, inputs=dict(graph.inputs), nodes=list(graph.nodes))
    encoders = {}
    for flatten in [node for node in graph.needed_nodes() if node.operator == "Flatten"]:
        if (encoder := _Encoder.before(flatten, graph)) and encoder.is_exact():
            encoders[name := f"features:{flatten.output}"] = encoder
            rest.inputs[name] = Spec(encoder.shape, _FLOAT)
            channels_first = Node("Transpose", (name,), f"{name}:transposed", {"perm": [0, 3, 1, 2]})
            position = rest.nodes.index(flatten)
            rest.nodes[position : position + 1] = channels_first, flatten._replace(inputs=(channels_first.output,))
    network = OnnxNetwork(precise_where_needed(rest))
    return IncrementalNetwork(encoders, network) if encoders else network


class IncrementalNetwork:
    def __init__(self, encoders: dict[str, "_Encoder"], rest: OnnxNetwork) -> None:
        self._encoders, self._rest, self.state_size = encoders, rest, rest.state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._rest(inputs | {name: encoder(inputs[encoder.path]) for name, encoder in self._encoders.items()})


@dataclass
class _Layer:
    network: OnnxNetwork  # from `patches`, and the `places` that they are at, to the `values` there
    patches: np.ndarray  # for each place, the entries of the layer below that it reads
    shape: tuple[int, int, int]  # height, width and channels

    def __post_init__(self) -> None:
        self.values = np.zeros((0, self.shape[2]), _FLOAT)  # a row for each place of each image

    def update(self, below: np.ndarray, entries_per_image: int, changed: np.ndarray) -> None:
        """`changed` has a flag for each place of each image."""
        if len(self.values) < changed.size:
            self.values = np.zeros((changed.size, self.shape[2]), _FLOAT)
        if not len(targets := np.flatnonzero(changed)):
            return
        targets = targets.take(np.arange(len(targets) + -len(targets) % _PLACE_MULTIPLE), mode="clip")
        images, places = np.divmod(targets, len(self.patches))
        entries = self.patches.take(places, axis=0)
        entries += (images * entries_per_image)[:, None]
        patches = below.take(entries, axis=0).reshape(len(targets), -1)
        patches = patches.view(np.uint8) if below.dtype == np.uint32 else patches
        self.values[targets] = self.network({"patches": patches, "places": places})["values"]


class _Encoder:
    """Its first layer normalises cells of 4 by 4 pixels. The first convolution then reads whole cells."""

    def __init__(self, path: str, shape: tuple[int, ...], steps: list[Node], constants: Arrays) -> None:
        self.path, self._previous = path, np.zeros((0, *shape), np.uint8)
        first_conv = next(index for index, node in enumerate(steps) if node.operator == "Conv")
        self._layers = [_normalising_layer(shape, steps[:first_conv], constants)]
        for conv, activation in zip(steps[first_conv::2], steps[first_conv + 1 :: 2], strict=True):
            weight, bias = (constants[name] for name in conv.inputs[1:])
            first = len(self._layers) == 1
            weight, stride = (
                (_cells(weight), 1) if first else (np.moveaxis(weight, 1, -1), conv.attributes["strides"][0])
            )
            self._layers.append(_conv_layer(self._layers[-1].shape, weight, bias, stride, activation.operator))
        self.shape = self._layers[-1].shape

    @classmethod
    def before(cls, flatten: Node, graph: Graph) -> "_Encoder | None":
        """None unless unpadded convolutions lead to this node from an image of bytes."""
        makers, steps, name = {node.output: node for node in graph.nodes}, [flatten], flatten.inputs[0]
        while name in makers:
            steps.insert(0, makers[name])
            name = steps[0].inputs[0]
        steps.pop()
        layers = list(itertools.dropwhile(lambda node: node.operator in _PER_PIXEL, steps))
        convs, image = layers[::2], graph.inputs[name]
        fits = (
            convs
            and all(node.operator == "Conv" and not any(node.attributes["pads"]) for node in convs)
            and all(node.operator in _ACTIVATIONS for node in layers[1::2])
            and convs[0].attributes["strides"] == [_CELL, _CELL]
            and not any(side % _CELL for side in (*image.shape[1:], *graph.constants[convs[0].inputs[1]].shape[2:]))
        )
        return cls(name, image.shape, steps, graph.constants) if fits and image.dtype == np.uint8 else None

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The features are valid until the next call."""
        images, count = np.ascontiguousarray(images, np.uint8), len(images)
        words, (height, width, _) = images.view(np.uint32), self._layers[0].shape
        if len(self._previous) < count:
            self._previous = ~images  # so that everything differs
        differences = np.bitwise_or.reduce(words ^ self._previous[:count].view(np.uint32), axis=1)
        changed = np.bitwise_or.reduce(differences.reshape(count, height, _CELL, width), axis=2).reshape(count, -1) != 0
        self._previous[:count] = images
        self._layers[0].update(words.reshape(-1), words[0].size, changed)
        for below, layer in itertools.pairwise(self._layers):
            changed = changed.take(layer.patches.T, axis=1).any(axis=1)
            layer.update(below.values, len(below.patches), changed)
        return self._layers[-1].values[: changed.size].reshape(count, *self.shape)

    def is_exact(self) -> bool:
        """Whether a few places at a time come out as they do all at once."""
        random = np.random.default_rng(0)
        images = random.integers(0, 256, (2, *self._previous.shape[1:]), np.uint8)
        self(images)
        for pixels in (1, 1, 2, 3, 5, 8, 13, 50):
            images.reshape(-1)[random.integers(images.size, size=pixels)] ^= 0x80
            piecemeal = self(images).copy()
            self._previous = ~images
            if not np.array_equal(piecemeal, self(images), equal_nan=True):
                return False
        return True


def _cells(array: np.ndarray) -> np.ndarray:
    """From (..., channels, height, width) to (..., cell row, cell column, the cell's entries)."""
    *leading, channels, height, width = array.shape
    split = array.reshape(-1, channels, height // _CELL, _CELL, width // _CELL, _CELL)
    return split.transpose(0, 2, 4, 1, 3, 5).reshape(*leading, height // _CELL, width // _CELL, -1)


def _normalising_layer(shape: tuple[int, ...], steps: list[Node], constants: Arrays) -> _Layer:
    pixels = _cells(np.arange(np.prod(shape)).reshape(shape))
    height, width, size = pixels.shape
    graph = Graph({"patches": Spec((size,), np.dtype(np.uint8)), "places": Spec((), np.dtype(np.int64))})
    value = "patches"
    for node in steps:
        operands = [
            graph.add("Gather", _cells(each).reshape(-1, size), "places") if each.ndim else each
            for each in map(constants.__getitem__, node.inputs[1:])
        ]
        value = graph.add(node.operator, value, *operands, **node.attributes)
    graph.outputs["values"] = value
    return _Layer(OnnxNetwork(graph), pixels.reshape(-1, size)[:, ::_CELL] // _CELL, (height, width, size))


def _conv_layer(below: tuple[int, ...], weight: np.ndarray, bias: np.ndarray, stride: int, activation: str) -> _Layer:
    """`weight` has its input channels last."""
    places = np.arange(below[0] * below[1]).reshape(below[:2])
    windows = np.lib.stride_tricks.sliding_window_view(places, weight.shape[1:3])[::stride, ::stride]
    graph = Graph({"patches": Spec((weight[0].size,), _FLOAT)})
    product = graph.add("Gemm", "patches", weight.reshape(len(weight), -1), bias, transB=1)
    graph.outputs["values"] = graph.add(activation, product)
    height, width = windows.shape[:2]
    return _Layer(OnnxNetwork(graph), windows.reshape(height * width, -1).copy(), (height, width, len(weight)))
