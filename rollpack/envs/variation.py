"""Draws the values of `env.vary` from an episode's seed, and adds them to its steps as columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollpack.common.global_generators import derived_seed
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.schema.variation import stored_choices, variation_path
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper

Draws = dict[str, Any]  # These are one episode's values, by names such as "kwargs.g".

_LOGARITHM_BYTES = 4


class Distribution(Protocol):
    """Turns 64 random bits into a value, which is the same on any processor."""

    column: Column
    examples: Sequence[Any]  # These are the ends of a range, or all the choices.

    def draw(self, bits: int) -> tuple[Any, Any]:
        """The value, and the same as its column holds it."""


class Uniform:
    """Any number between two ends is as likely as any other."""

    column = Column(np.dtype(np.float64))

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = float(low), float(high)
        self.examples: Sequence[Any] = (self._low, self._high)

    def draw(self, bits: int) -> tuple[float, float]:
        value = min(self._low + (self._high - self._low) * (bits / 2**64), self._high)
        return value, value


class LogUniform(Uniform):
    """The logarithm is uniform. It uses only products and square roots, since libraries round exp and log differently.

    The value is low * (high / low) ** share. That power is a product, with a factor for each byte of the share.
    """

    def __init__(self, low: float, high: float) -> None:
        super().__init__(low, high)
        self._factors_by_byte: list[list[float]] = []
        root = math.sqrt(high) / math.sqrt(low)
        for _ in range(_LOGARITHM_BYTES):
            factors = [1.0]
            for _ in range(8):  # Each further bit is worth half as much, which is one more square root.
                factors = [product for factor in factors for product in (factor, factor * root)]
                root = math.sqrt(root)
            self._factors_by_byte.append(factors)

    def draw(self, bits: int) -> tuple[float, float]:
        value = self._low
        for byte, factors in zip(bits.to_bytes(8, "big"), self._factors_by_byte, strict=False):
            value *= factors[byte]
        value = min(value, self._high)
        return value, value


class Choice:
    """Each of the listed values is as likely as any other."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.examples = values
        self._rows = stored_choices(values)
        self.column = Column(self._rows.dtype, self._rows.shape[1:])

    def draw(self, bits: int) -> tuple[Any, Any]:
        position = bits % len(self.examples)
        return self.examples[position], self._rows[position]


class _EpisodeDraws(NamedTuple):
    """One episode's draws, both as values and as they are stored."""

    seed: int
    draws: Draws
    rows: list[Any]


class Variation:
    """The keys of `env.vary`. A key's draw follows from its name and the seed alone, whatever other keys there are."""

    def __init__(self, distributions: dict[str, Distribution]) -> None:
        self.distributions = distributions
        self._latest: _EpisodeDraws | None = None

    def __bool__(self) -> bool:
        return bool(self.distributions)

    @property
    def columns(self) -> dict[str, Column]:
        return {variation_path(name): each.column for name, each in self.distributions.items()}

    def names_in(self, table: str) -> list[str]:
        """The keys of one table, such as "model", without its name in front."""
        return list(table_of(self.distributions, table))

    def draws(self, seed: int) -> Draws:
        return self._drawn_for(seed).draws

    def rows(self, seed: int) -> list[Any]:
        """The same draws as they are stored, in the order of `columns`."""
        return self._drawn_for(seed).rows

    def _drawn_for(self, seed: int) -> _EpisodeDraws:
        # A reset asks for both forms, and with short episodes it is worth drawing them only once.
        latest = self._latest
        if latest is None or latest.seed != seed:
            draws, rows = {}, []
            for name, distribution in self.distributions.items():
                draws[name], row = distribution.draw(derived_seed(seed, name))
                rows.append(row)
            self._latest = latest = _EpisodeDraws(seed, draws, rows)
        return latest


def table_of(draws: Mapping[str, Any], table: str) -> dict[str, Any]:
    """The entries of one table, such as "kwargs", without its name in front."""
    prefix = f"{table}."
    return {name.removeprefix(prefix): value for name, value in draws.items() if name.startswith(prefix)}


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
