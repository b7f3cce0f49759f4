"""Environments that a function of the user's makes, single ones and vector ones, with no registration."""

import functools
from contextlib import closing, suppress
from typing import Any

import gymnasium

from rollpack.collectors.base import Collector, TaskFamily, VectorFacts
from rollpack.collectors.gymnasium import GymnasiumCollector
from rollpack.collectors.settings import GymnasiumKeys, RecordSettings
from rollpack.common import user_modules
from rollpack.common.settings import changed
from rollpack.common.versions import packages_behind
from rollpack.envs import batches, carried_state
from rollpack.envs.base import Simulator
from rollpack.envs.batch_simulator import BatchSimulator
from rollpack.envs.factories import FunctionFactory
from rollpack.envs.inspection import layers_of
from rollpack.errors import blaming_input, require
from rollpack.policies.base import TrainingEnv

_KEYS_FOR_SINGLE_ENVIRONMENTS = ("wrappers", "reset_options", "stop_on", "vary", "frame_skip")
# An environment that begins alike this many times is taken to follow its seed.
_REPEATS = 3


class FunctionFamily(TaskFamily[GymnasiumKeys]):
    """The ids py:MODULE:NAME, and object:NAME for a function that was given in Python. `env.kwargs` go to it."""

    keys = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return user_modules.names_a_function(str(env.id))

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        factory = FunctionFactory(user_modules.function_called(str(env.id)), env.kwargs or {})
        env = changed(env, kwargs=env.kwargs or None)
        with blaming_input(f"Cannot make {env.id}"):
            example = factory()
            if batches.is_vector_env(example):
                with closing(batches.batch_of(example, seed=0)) as batch:
                    vector = VectorFacts(batch.size, batches.seeds_each_episode(batch))
                return VectorCollector(factory, vector, env, record)
            require(isinstance(example, gymnasium.Env), f"{env.id} must return an environment, not {example!r:.80}")
            example.close()
            with closing(factory()) as other:
                require(
                    other.unwrapped is not example.unwrapped,
                    f"{env.id} returns the same environment at each call. Episodes run side by side, so it must make "
                    "a new one each time",
                )
        return FunctionCollector(factory, env, record)


class FunctionCollector(GymnasiumCollector):
    """Makes sure that a function which was given in Python makes the same environment in the workers."""

    _callers_beginning: bytes | None = None

    def vet(self) -> None:
        super().vet()
        if self.env.id in user_modules.given_functions:
            beginnings = {self._finding_of(carried_state.beginning_of) for _ in range(_REPEATS)}
            self._callers_beginning = beginnings.pop() if len(beginnings) == 1 else None

    def simulator(self, lanes: int) -> Simulator:
        require(
            self._callers_beginning is None or self._callers_beginning == self._finding_of(carried_state.beginning_of),
            f"{self.env.id} makes another environment in a worker than in your script. Workers import your modules "
            "anew, and miss what the script has changed in them. Give such values to the function as arguments",
        )
        return super().simulator(lanes)


class VectorCollector(FunctionCollector):
    """Steps a vector environment as one batch, with a lane for each of its environments."""

    mends_endings = False

    def __init__(self, factory: FunctionFactory, vector: VectorFacts, env: GymnasiumKeys, record: RecordSettings):
        unusable = [f"env.{key}" for key in _KEYS_FOR_SINGLE_ENVIRONMENTS if getattr(env, key)]
        unusable += [f"record.{key}" for key in ("pixels", "sim_state") if getattr(record, key)]
        require(
            not unusable,
            f"{' and '.join(unusable)} cannot apply to a vector environment. Have {env.id} do that itself, or return "
            "a single environment",
        )
        self.vector = vector
        self._seeds_each_episode = vector.seeds_each_episode
        self._make_batch = functools.partial(batches.new_batch, factory)
        first = functools.partial(batches.FirstOfBatch, self._make_batch, vector.seeds_each_episode)
        super().__init__(first, env, record)
        self.lanes = vector.size

    def _vet_what_is_carried_over(self) -> None:
        with closing(self._make_batch(0)) as batch:
            carried_state.refuse_learning(carried_state.learning_normaliser(_all_layers_of(batch.env)))
        seeds_itself = False
        if not self._seeds_each_episode:
            with suppress(Exception):  # Either it forbids random actions, or the workers will meet this fault.
                seeds_itself = batches.seeds_itself(self._make_batch)
        require(
            not seeds_itself,
            f"{self.env.id} seeds itself, so every worker and every later run would make the same episodes. Use the "
            "seed that its reset is given, or give the function an argument `seed`, which rollpack fills in",
        )

    def _unstacked_simulator(self, lanes: int) -> Simulator:
        return BatchSimulator(
            self._make_batch,
            self._seeds_each_episode,
            self._frame_space,
            self.layout.action_space,
            with_infos=bool(self.record.infos),
            watch_rounding=self._watches_rounding,
        )

    def _libraries_of(self, example: Any) -> list[str]:
        return packages_behind(_all_layers_of(example.batch.env))


def _all_layers_of(env: Any) -> list[Any]:
    """The layers of a vector environment, and of its first environment where that is in this process."""
    layers = batches.vector_layers_of(env)
    first = next(iter(vars(layers[-1]).get("envs", ())), None)
    return layers + (layers_of(first) if isinstance(first, gymnasium.Env) else [])
