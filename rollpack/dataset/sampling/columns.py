"""Fills a batch's columns, stored and derived, for given steps of given episodes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset import trees
from rollpack.dataset.store import Store
from rollpack.errors import require

TRANSITION = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
POSITION = ("episode_index", "timestep")
DERIVED = (*POSITION, "source", "discounts", "returns_to_go", "tail_discounts")
BOOKKEEPING = ("mask", "index", "weights")  # a sampler that has these always gives them
_OUTCOME = ("rewards", "terminations", "truncations", "discounts")
_SHIFTS = ("next_", "final_")
_FLAG, _NUMBER = np.dtype(bool), np.dtype(np.float32)


class RewardRules(NamedTuple):
    gamma: float
    clip_rewards: bool
    life_loss_terminal: bool


class BatchColumns:
    def __init__(self, store: Store, rows: np.ndarray, names: Sequence[str], rules: RewardRules) -> None:
        require(0 <= rules.gamma <= 1, f"gamma must be from 0 to 1, not {rules.gamma}")
        require(
            not rules.life_loss_terminal or "infos/lives" in store.layout.columns,
            "life_loss_terminal needs infos/lives",
        )
        self._store, self._rows, self._rules = store, rows, rules
        self.names = [name for name in ([names] if isinstance(names, str) else names) if name not in BOOKKEEPING]
        tree = trees.column_tree(store.layout)
        # For each stored name: its columns, and whether it is read at the step, after it, or at the episode's end.
        self._stored: dict[str, tuple[Any, str]] = {}
        self._shifts: dict[str, list[str]] = {}
        for name in self.names:
            if name not in (*DERIVED, *_OUTCOME):
                shift = next((each for each in _SHIFTS if name.startswith(each)), "")
                branch = trees.subtree(tree, name.removeprefix(shift), ["next_observations", *DERIVED])
                self._stored[name] = branch, shift
                for path in trees.paths(branch):
                    require(not shift or store.layout.columns[path].extra_row, f"Only a state has a {name}")
                    self._shifts[path] = list(dict.fromkeys([*self._shifts.get(path, []), shift]))
        # Now rather than on first use, so that forked workers share what is held.
        for path in [*self._shifts, *_OUTCOME[:3], *["infos/lives"] * rules.life_loss_terminal]:
            store.hold(path)

    def fill(self, episodes: np.ndarray, steps: np.ndarray, n_step: int = 1) -> dict[str, Any]:
        """`episodes` are positions in the view, in an array that broadcasts to the shape of `steps`."""
        store, rows = self._store, self._rows[episodes]
        values, spans = self._single_steps(rows, steps) if n_step == 1 else self._several_steps(rows, steps, n_step)
        times = {"": steps, "next_": steps + spans}
        read = {}
        for path, shifts in self._shifts.items():
            if "final_" in shifts:
                times["final_"] = np.broadcast_to(store.lengths[rows], steps.shape)
            # In one go, as the rows before and after a step mostly share a chunk.
            gathered = store.gather(path, rows, np.stack([times[shift] for shift in shifts]))
            read.update({(shift, path): array for shift, array in zip(shifts, gathered, strict=True)})
        for name, (branch, shift) in self._stored.items():
            values[name] = trees.map_tree(lambda path, shift=shift: read[shift, path], branch)  # type: ignore[misc]
        return {name: values[name] if name in values else self._derived(name, episodes, steps) for name in self.names}

    def _single_steps(self, rows: np.ndarray, steps: np.ndarray) -> tuple[dict[str, Any], Any]:
        values: dict[str, Any] = {}
        if "rewards" in self.names:
            values["rewards"] = self._clipped(self._store.gather("rewards", rows, steps))
        if "terminations" in self.names or "discounts" in self.names:
            values["terminations"] = self._terminations(rows, steps)
        if "truncations" in self.names:
            values["truncations"] = self._store.gather("truncations", rows, steps)
        if "discounts" in self.names:
            values["discounts"] = np.where(values["terminations"], 0, self._rules.gamma).astype(_NUMBER)
        return values, 1

    def _several_steps(self, rows: np.ndarray, steps: np.ndarray, n_step: int) -> tuple[dict[str, Any], Any]:
        """Stops early at a termination, which zeroes the discount, or at a truncation, which does not."""
        store, gamma = self._store, self._rules.gamma
        ahead, last = steps[:, None] + np.arange(n_step), store.lengths[rows][:, None] - 1
        within = np.minimum(ahead, last)
        terminal = self._terminations(rows[:, None], within)
        counts = (ahead <= last) & (terminal.cumsum(axis=1) == terminal)
        rewards = self._clipped(store.gather("rewards", rows[:, None], within))
        spans, terminations = counts.sum(axis=1), (terminal & counts).any(axis=1)
        return {
            "rewards": (rewards * counts * gamma ** np.arange(n_step)).sum(axis=1).astype(rewards.dtype),
            "terminations": terminations,
            "truncations": store.gather("truncations", rows, steps + spans - 1),
            "discounts": np.where(terminations, 0, float(gamma) ** spans).astype(_NUMBER),
        }, spans

    def _derived(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rows = self._rows[episodes]
        if name in ("returns_to_go", "tail_discounts"):
            compute = functools.partial(self._to_go, name)
            return self._store.derive((name, self._rules), _NUMBER, compute, rows, steps)
        values = {"episode_index": episodes, "timestep": steps}.get(name)
        values = self._store.table["source"][rows] if values is None else values
        return np.broadcast_to(values, steps.shape).astype(np.int64)

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        return rewards.clip(-1, 1) if self._rules.clip_rewards else rewards

    def _terminations(self, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self._rules.life_loss_terminal:
            return self._store.derive("lost lives", _FLAG, self._episode_terminations, rows, steps)
        return self._store.gather("terminations", rows, steps)

    def _episode_terminations(self, row: int) -> np.ndarray:
        terminations = self._store.episode("terminations", row)
        if self._rules.life_loss_terminal:
            lives = self._store.episode("infos/lives", row)
            terminations[1:] |= (lives[1:] < lives[:-1]) & (lives[1:] > 0)
        return terminations

    def _to_go(self, name: str, row: int) -> np.ndarray:
        """The discounted rewards up to the next termination, or the weight of what a truncation has cut off."""
        discounts = np.where(self._episode_terminations(row), 0, float(self._rules.gamma))[::-1]
        if name == "tail_discounts":
            return discounts.cumprod()[::-1]
        backwards = zip(
            self._clipped(self._store.episode("rewards", row))[::-1].tolist(), discounts.tolist(), strict=True
        )
        totals = itertools.accumulate(backwards, lambda later, step: step[0] + step[1] * later, initial=0.0)
        return np.fromiter(totals, np.float64)[:0:-1]
