"""Draws the values of `env.vary` from an episode's seed, and sets them in a Gymnasium environment."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium
import numpy as np

from rollpack.common.global_generators import derived_seed
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.schema.variation import stored_choices, variation_path
from rollpack.envs import true_endings
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.envs.inspection import mujoco_model
from rollpack.errors import require

Draws = dict[str, Any]  # These are one episode's values, by names such as "kwargs.g".

_RANDOM_BITS = 64
_FRACTION_BITS = 53
_LOGARITHM_BITS = 32
_SEED_COUNT = 2**31


class Distribution(Protocol):
    """Turns 64 random bits into a value, which is the same on any processor."""

    column: Column
    examples: Sequence[Any]  # These are the ends of a range, or all the choices.

    def value(self, bits: int) -> Any: ...

    def row(self, bits: int) -> Any:
        """The value as its column holds it."""


class Uniform:
    """Any number between two ends is as likely as any other."""

    column = Column(np.dtype(np.float64))

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = float(low), float(high)
        self.examples: Sequence[Any] = (self._low, self._high)

    def value(self, bits: int) -> float:
        share = (bits >> (_RANDOM_BITS - _FRACTION_BITS)) / 2**_FRACTION_BITS
        return min(max(self._low * (1 - share) + self._high * share, self._low), self._high)

    def row(self, bits: int) -> float:
        return self.value(bits)


class LogUniform(Uniform):
    """The logarithm is uniform. It uses only products and square roots, since exp and log round differently by library.

    The value is low * (high / low) ** share. Each binary digit of the share stands for one more root of that ratio.
    """

    def __init__(self, low: float, high: float) -> None:
        super().__init__(low, high)
        self._roots = [math.sqrt(high) / math.sqrt(low)]
        while len(self._roots) < _LOGARITHM_BITS:
            self._roots.append(math.sqrt(self._roots[-1]))

    def value(self, bits: int) -> float:
        value = self._low
        for digit, root in zip(f"{bits:064b}", self._roots, strict=False):
            if digit == "1":
                value *= root
        return min(value, self._high)


class Choice:
    """Each of the listed values is as likely as any other."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.examples = values
        self._rows = stored_choices(values)
        self.column = Column(self._rows.dtype, self._rows.shape[1:])

    def value(self, bits: int) -> Any:
        return self.examples[bits % len(self.examples)]

    def row(self, bits: int) -> Any:
        return self._rows[bits % len(self.examples)]


@dataclass(frozen=True)
class Variation:
    """The keys of `env.vary`. A key's draw follows from its name and the seed alone, whatever other keys there are."""

    distributions: dict[str, Distribution]

    def __bool__(self) -> bool:
        return bool(self.distributions)

    @property
    def columns(self) -> dict[str, Column]:
        return {variation_path(name): each.column for name, each in self.distributions.items()}

    def names_in(self, table: str) -> list[str]:
        """The keys of one table, such as "model", without its name in front."""
        return list(table_of(self.distributions, table))

    def draws(self, seed: int) -> Draws:
        return {name: each.value(derived_seed(seed, name)) for name, each in self.distributions.items()}

    def rows(self, seed: int) -> list[Any]:
        """The same draws as they are stored, in the order of `columns`."""
        return [each.row(derived_seed(seed, name)) for name, each in self.distributions.items()]


def table_of(draws: Mapping[str, Any], table: str) -> dict[str, Any]:
    """The entries of one table, such as "kwargs", without its name in front."""
    prefix = f"{table}."
    return {name.removeprefix(prefix): value for name, value in draws.items() if name.startswith(prefix)}


def with_drawn(fixed: Mapping[str, Any], drawn: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a table with the drawn values in it. A name with dots leads into the tables within."""
    result = copy.deepcopy(dict(fixed))
    for name, value in drawn.items():
        *parents, last = name.split(".")
        table = result
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = copy.deepcopy(value)
    return result


class VariedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sets the draws of each reset's seed. Where the arguments change, it makes the environment within anew."""

    def __init__(
        self,
        make: Callable[[dict[str, Any]], gymnasium.Env[Any, Any]],
        variation: Variation,
        fixed_options: dict[str, Any],
        draws: Draws,
    ) -> None:
        """`make` takes the drawn arguments. `draws` are those to begin with."""
        super().__init__(make(table_of(draws, "kwargs")))
        self._make = make
        self._variation = variation
        self._fixed_options = fixed_options
        self._draws = draws
        self._is_held = False
        self._later_seeds = np.random.default_rng()
        self._model: Any = None
        self._set(draws)

    def hold(self, draws: Draws) -> None:
        """Sets these draws now, and keeps them whatever the seeds of later resets are."""
        self._set(draws)
        self._is_held = True

    def hold_draws_of(self, seed: int) -> None:
        self.hold(self._variation.draws(seed))

    @property
    def options(self) -> dict[str, Any] | None:
        """What a reset gets that is given no options, or None if none of them is drawn."""
        drawn = table_of(self._draws, "reset_options")
        return with_drawn(self._fixed_options, drawn) if drawn else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if not self._is_held:
            if seed is None:  # A new environment has no generator to go on with, so every reset needs a seed.
                seed = int(self._later_seeds.integers(_SEED_COUNT))
            self._later_seeds = np.random.default_rng(derived_seed(seed, "later resets"))
        self._set(self._draws if seed is None or self._is_held else self._variation.draws(seed))
        result = self.env.reset(seed=seed, options=self.options if options is None else options)
        if self._model:
            self._model.require_kept(mujoco_model(self.env))
        return result

    def _set(self, draws: Draws) -> None:
        arguments = table_of(draws, "kwargs")
        # As text, 1 differs from 1.0 and from true.
        if repr(arguments) != repr(table_of(self._draws, "kwargs")):
            self.env.close()
            true_endings.release(self.env)
            self.env, self._model = self._make(arguments), None
        self._draws = draws
        factors = table_of(draws, "model")
        if not factors:
            return
        if self._model is None:
            model = mujoco_model(self.env)
            require(model is not None, "env.vary.model is for environments that run on MuJoCo")
            from rollpack.envs.mujoco.model_factors import EnvironmentModel

            self._model = EnvironmentModel(model, list(factors))
        self._model.scale(factors.values())


class VariationColumns(SimulatorWrapper):
    """Adds each episode's draws to its steps. It is for the simulator within to set them."""

    def __init__(self, simulator: Simulator, variation: Variation, lanes: int) -> None:
        super().__init__(simulator)
        self._variation = variation
        self._rows = {path: column.nulls(lanes) for path, column in variation.columns.items()}

    def reset(self, lane: int, seed: int) -> Arrays:
        for rows, row in zip(self._rows.values(), self._variation.rows(seed), strict=True):
            rows[lane] = row
        return self._simulator.reset(lane, seed)

    def observe(self, lanes: np.ndarray) -> Arrays:
        return self._simulator.observe(lanes)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        outcome = self._simulator.step(lanes, actions)
        for path, rows in self._rows.items():
            outcome.columns[path] = rows.take(lanes, axis=0)
        return outcome
