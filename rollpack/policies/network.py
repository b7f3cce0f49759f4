"""`rollpack.Network`, which marks a torch module or a function as a policy that takes batches."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, get_args

from rollpack.errors import require
from rollpack.policies.base import OutputKind


class Network:
    """A policy that maps a batch of observations to a batch of actions, or of their distributions.

    Give it to `rollpack.collect`, or return it from a `py:` factory. rollpack runs it in tiles, and does the sampling
    and the exploring. It must draw no random numbers itself. See docs/networks.md.

    Args:
        function_or_module: A torch module, which gets tensors, or any other callable, which gets NumPy arrays. It
            returns one array or tensor, or several in a tuple or a dict.
        outputs: "logits", "probabilities", "q_values", "gaussian", "squashed_gaussian", "actions" or "unit_actions".
            By default it is "logits" or "probabilities" for discrete actions, and "actions" for continuous ones.
        state_size: If it is not 0, the network is recurrent. It is then called with a second argument, which has this
            many numbers for each row and starts as zeros. It returns the next state last, or under the key "state".
    """

    def __init__(
        self, function_or_module: Callable[..., Any], outputs: OutputKind | None = None, *, state_size: int = 0
    ) -> None:
        require(callable(function_or_module), f"A Network needs a module or a function, not {function_or_module!r:.80}")
        kinds = get_args(OutputKind)
        require(outputs is None or outputs in kinds, f"outputs is one of {', '.join(kinds)}, not {outputs!r:.80}")
        is_size = isinstance(state_size, Integral) and state_size >= 0
        require(is_size, f"state_size is a whole number, not {state_size!r:.80}")
        self._function = function_or_module
        self._outputs = outputs
        self._state_size = int(state_size)
