"""ONNX's GRU and LSTM, for any runtime that supplies a linear layer and the two activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollpack.policies.runtime.arrays import Array, library_of
from rollpack.policies.runtime.operators import split

_PLAIN_OPTIONS = {"direction": b"forward", "layout": 0, "input_forget": 0}


@dataclass(frozen=True)
class RecurrentLayers:
    # It takes rows, weights and a bias. The weights are as ONNX has them, with a first axis for the one direction.
    linear: Callable[[Array, Array, Array], Array]
    sigmoid: Callable[[Array], Array]
    tanh: Callable[[Array], Array]

    def gru(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Any = None,
        _lengths: Any = None,
        initial: Any = None,
        *,
        hidden_size: int,
        linear_before_reset: int = 0,
        **options: Any,
    ) -> tuple[Array, Array]:
        if not linear_before_reset:
            raise NotImplementedError("it resets before its linear layer")
        input_bias, hidden_bias = _biases_of_plain_layer(weight, bias, options)
        hidden = _first_state(initial, x, hidden_size)
        sequence = []
        for step in x:
            update, reset, candidate = split(self.linear(step, weight, input_bias), num_outputs=3, axis=1)
            from_hidden = split(self.linear(hidden, recurrence, hidden_bias), num_outputs=3, axis=1)
            candidate = self.tanh(candidate + self.sigmoid(reset + from_hidden[1]) * from_hidden[2])
            hidden = candidate + self.sigmoid(update + from_hidden[0]) * (hidden - candidate)
            sequence.append(hidden[None])
        return library_of(x).stack(sequence), hidden[None]

    def lstm(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Any = None,
        _lengths: Any = None,
        initial_hidden: Any = None,
        initial_cell: Any = None,
        *,
        hidden_size: int,
        **options: Any,
    ) -> tuple[Array, Array, Array]:
        input_bias, hidden_bias = _biases_of_plain_layer(weight, bias, options)
        hidden, cell = (_first_state(initial, x, hidden_size) for initial in (initial_hidden, initial_cell))
        sequence = []
        for step in x:
            gates = self.linear(step, weight, input_bias) + self.linear(hidden, recurrence, hidden_bias)
            input_gate, output_gate, forget_gate, candidate = split(gates, num_outputs=4, axis=1)
            cell = self.sigmoid(forget_gate) * cell + self.sigmoid(input_gate) * self.tanh(candidate)
            hidden = self.sigmoid(output_gate) * self.tanh(cell)
            sequence.append(hidden[None])
        return library_of(x).stack(sequence), hidden[None], cell[None]


def _biases_of_plain_layer(weight: Array, bias: Any, options: dict[str, Any]) -> tuple[Array, Array]:
    """The biases of the input and of the hidden state. It refuses all but a plain, forward layer."""
    if any(_PLAIN_OPTIONS.get(key) != value for key, value in options.items()) or len(weight) != 1:
        raise NotImplementedError(f"it has the options {options}")
    biases = library_of(weight).zeros((2, weight.shape[1]), dtype=weight.dtype) if bias is None else bias.reshape(2, -1)
    return biases[0], biases[1]


def _first_state(initial: Any, x: Array, hidden_size: int) -> Array:
    return library_of(x).zeros((x.shape[1], hidden_size), dtype=x.dtype) if initial is None else initial[0]
