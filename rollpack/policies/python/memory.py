"""What a policy that is a function remembers of an episode, kept so that a step can be taken from it again."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rollpack.errors import InputError
from rollpack.policies.acting.chunks import OpenChunk
from rollpack.policies.python.copies import snapshot_of


@dataclass
class FunctionMemory:
    """A function and its state, between two steps.

    A step may change either in place. The first step from here gets the very objects, as it would in a collection. Any
    later one gets a copy of them as they were before that.
    """

    function: Any
    seed: int
    state: Any = None
    chunk: OpenChunk | None = None
    global_states: dict[str, Any] = field(default_factory=dict)
    can_be_copied: bool = True  # Once a snapshot has failed, the episode's later steps do not try again.
    _is_used: bool = field(default=False, init=False)
    _snapshot: Callable[[], tuple[Any, Any]] | None = field(default=None, init=False)

    def for_one_step(self, function_has_memory: bool) -> "FunctionMemory":
        """A memory that the next step is free to change."""
        if hasattr(self.function, "begin_episode"):  # Its state may hold the environment, which must not be copied.
            return self
        if not self._is_used:
            self._is_used = True
            if self.can_be_copied:
                self._snapshot = snapshot_of(self.function, self.state, function_has_memory)
                self.can_be_copied = self._snapshot is not None
            return self
        if self._snapshot is None:
            raise InputError(
                "This state has been used, and the step may have changed it. No copy was kept, since the function's "
                "memory is too large or cannot be pickled. Pass the latest state."
            )
        function, state = self._snapshot()
        return replace(self, function=function, state=state)

    def followed_by(self, state: Any, chunk: OpenChunk | None, global_states: dict[str, Any]) -> "FunctionMemory":
        return replace(self, state=state, chunk=chunk, global_states=global_states)
