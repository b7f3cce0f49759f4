"""What an inference process and its clients say to each other, and the memory that they share.

A client connects and sends a `NetworkRequest`. If the answer is `PolicyWanted`, it sends the pickled policy. It gets
`NetworkFacts`. It then sends the `Slots` of its rows, and the descriptor of the memory that holds them.

From then on, it writes rows to that memory and sends their count. The answer is `DONE`, once the outputs are there too.
In the place of any answer, there may be a `RollpackError`.

To its parent, the process sends `Alive` again and again, and `ReplacementWanted` before it ends of its own accord.
"""

import math
import mmap
from typing import NamedTuple

import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.spaces import Arrays
from rollpack.policies.acting.network_actor import ActorOptions
from rollpack.policies.base import ActorRequest, Exploration

DONE = b""
_ALIGNMENT = 64


class Alive(NamedTuple):
    """A heartbeat from an inference process to its parent."""

    patience_seconds: float  # If it then says nothing for this long, it hangs.


class ReplacementWanted:
    """The process wants a new one to take its place. That is no fault of its own."""


class ServingTerms(NamedTuple):
    """What a recipe asks of the process that runs one source's network."""

    imports: list[str]  # They may register a custom model.
    policy_code: str  # A process runs networks only as long as this is the same for them.
    timeout_seconds: float


class NetworkRequest(NamedTuple):
    """A client's first message, which says what network it needs."""

    terms: ServingTerms
    policy_sha256: str
    actor_request: ActorRequest


class PolicyWanted:
    """The answer that asks a client for its pickled policy. Weights are large, so they are sent only after this."""


class NetworkFacts(NamedTuple):
    """What a client needs in order to make the same actor as the policy itself has made."""

    tile: int
    fell_back: bool
    state_size: int
    trial_outputs: Arrays
    exploration: Exploration
    options: ActorOptions


class RowForm(NamedTuple):
    """The shape and the dtype of one row of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype


def forms_of(arrays: Arrays) -> dict[str, RowForm]:
    return {name: RowForm(array.shape[1:], array.dtype) for name, array in arrays.items()}


class Slots(NamedTuple):
    """How one client's memory is laid out. It has room for this many rows of each input, and then of each output."""

    rows: int
    inputs: dict[str, RowForm]
    outputs: dict[str, RowForm]

    @property
    def size(self) -> int:
        return sum(map(self._bytes_for, [*self.inputs.values(), *self.outputs.values()]))

    def map(self, descriptor: int) -> tuple[Arrays, Arrays]:
        """The inputs and the outputs. The memory has no name, and goes when the last array that uses it does."""
        memory, offset = mmap.mmap(descriptor, self.size), 0
        sides: tuple[Arrays, Arrays] = {}, {}
        for arrays, forms in zip(sides, (self.inputs, self.outputs), strict=True):
            for name, form in forms.items():
                arrays[name] = np.ndarray((self.rows, *form.shape), form.dtype, memory, offset)
                offset += self._bytes_for(form)
        return sides

    def _bytes_for(self, form: RowForm) -> int:
        return divide_rounding_up(self.rows * math.prod(form.shape) * form.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
