"""Policies written in Python: `py:MODULE:FACTORY`, an object given to `rollpack.collect`, or a task's expert."""

import inspect
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rollpack.common.versions import packages_behind
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.errors import InputError, require
from rollpack.policies.acting.chunks import GIVES_ONE_ACTION
from rollpack.policies.base import ActorRequest, Policy, PolicyActor, TrainingEnv
from rollpack.policies.python.actor import PolicyFunction, actor_of_function
from rollpack.policies.python.copies import NeedsNoCopy, PolicyCopier, is_cheap_to_copy
from rollpack.policies.python.factory import Factory
from rollpack.policies.python.network import Network, actor_of_network, is_torch_module
from rollpack.policies.python.off_the_gpu import ArrivingOnTheCpu, loading_onto_the_cpu


class StandsForPolicy(NeedsNoCopy):
    """A base for the function that `rollpack.load_policy` makes of another policy."""

    _original: Policy


class PythonPolicy:
    """A policy that is the user's code: a callable, a `Network`, or a factory that makes either."""

    training_return = None

    def __init__(self, origin: Factory | Network | PolicyFunction) -> None:
        self._origin = origin
        self._makes_a_module = False  # A factory shows this when it is first called, before any worker gets it.
        self._latest_function: PolicyFunction | None = None
        self._libraries = packages_behind([origin.function() if isinstance(origin, Factory) else origin])
        self.training_env: TrainingEnv | None = None
        if isinstance(origin, StandsForPolicy):
            self.training_env, self._libraries = origin._original.training_env, origin._original.libraries("cpu")

    def __getstate__(self) -> dict[str, Any]:
        origin = ArrivingOnTheCpu(self._origin) if _is_around_a_module(self._origin) else self._origin
        return {**self.__dict__, "_origin": origin, "_latest_function": None}

    def actor(self, request: ActorRequest) -> PolicyActor:
        made = self._make(request, seed=0)
        if isinstance(self._origin, Factory):
            request = replace(request, surroundings=self._origin.surroundings)
        if isinstance(made, Network):
            return actor_of_network(made, request)
        require(callable(made), f"A policy in Python is a callable or a rollpack.Network, not {made!r:.80}")
        if is_torch_module(made) and not _takes_three_arguments(made):
            raise InputError("To use a torch module as a policy, wrap it: rollpack.Network(module).")
        self._latest_function = made
        if not request.copy_for_each_episode:
            return actor_of_function(lambda _seed: made, request)
        with suppress(Exception):
            return actor_of_function(PolicyCopier(made).copy, request)
        # It cannot be pickled, so its factory is called for each episode instead.
        return actor_of_function(lambda seed: self._make(request, seed), request)

    def is_cheap_to_copy(self) -> bool:
        """Whether the latest actor's policy is small. Ask after it has acted, as it may load its weights late."""
        return self._latest_function is not None and is_cheap_to_copy(self._latest_function)

    def libraries(self, device: str) -> list[str]:
        return self._libraries

    def _make(self, request: ActorRequest, seed: int) -> Any:
        if not isinstance(self._origin, Factory):
            return self._origin
        observation_space, action_space = to_gymnasium(request.observation_space), to_gymnasium(request.action_space)
        action_space.seed(seed % 2**31)
        if self._makes_a_module:
            # A factory that fails like this computes on a GPU by itself, and needs its weights there.
            with suppress(InputError), loading_onto_the_cpu():
                return self._origin.make(observation_space, action_space)
        made = self._origin.make(observation_space, action_space)
        self._makes_a_module = _is_around_a_module(made)
        return made


def _is_around_a_module(policy: Any) -> bool:
    return isinstance(policy, Network) and is_torch_module(policy._function)


def _takes_three_arguments(module: Any) -> bool:
    has_own_call = not type(module).__call__.__module__.startswith("torch.")
    function = module if has_own_call else module.forward
    try:
        inspect.signature(function).bind(None, None, None)
    except TypeError:
        return False
    except ValueError:  # A compiled function has no signature to go by.
        pass
    return True


class TaskExpert:
    """The policy `expert`. It gets its function from the task, once that is known."""

    training_env = None
    training_return = None

    def __init__(self, function: PolicyFunction | None = None) -> None:
        self._function = function

    def actor(self, request: ActorRequest) -> PolicyActor:
        function = self._function
        if function is None:
            raise InputError(
                "This task has no expert. Meta-World's tasks have one, and so do BabyAI's without env.frame_skip; "
                "`rollpack list` shows them."
            )
        require(not request.chunk, f"An expert {GIVES_ONE_ACTION}")
        return actor_of_function(lambda _seed: function, request)

    def libraries(self, device: str) -> list[str]:
        return []  # It comes from the task's own library.
