"""The record that a dataset gives for one episode."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from rollpack.dataset.storage.episode_metadata import INSTRUCTION


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """One episode of T steps, as `data[position]` gives it. `len(episode)` is T.

    `actions[t]` is taken at `observations[t]`, and leads to `rewards[t]` and `observations[t + 1]`. Observations and
    actions are arrays, or dicts and tuples of arrays that are nested as their spaces are. A column that was not
    stored, or not selected, is None. Each column is read from disk when it is first used, and is then kept.

    Attributes:
        source: The name of the source that made it.
        id: Its number within that source, from 0.
        seed: The seed that the environment was reset with, or None if that is not known.
        length: Its number of steps, T.
        score: The sum of its rewards, or None if the dataset has no rewards.
        observations: T+1 rows. The last is the true final observation, if `has_final_observation`.
        actions: T rows, as they were passed to the environment.
        rewards: T rewards, neither clipped nor scaled. An import may have none.
        terminations: T flags. The last is true if the task ended.
        truncations: T flags. The last is true if a time limit cut the episode short.
        log_probs: The log-probability of each action under the policy, exploration included.
        pixels: T+1 RGB pictures, if the recipe set `record.pixels`. With a list of cameras, it is a dict by camera.
        sim_state: T+1 states of the simulator, if the recipe set `record.sim_state`.
        infos: A dict of further columns with T rows, such as `lives` or `raw_actions`.
        metadata: A dict of facts about the whole episode, such as `reset_info`, which has the info of its reset if
            the recipe set `record.infos`. A recorded episode has `run_steps`, and an import may add more.
        has_final_observation: False if it was imported without one. The last row of `observations`, `pixels` and
            `sim_state` then only fills the place, and must not be learned from.
        variation: A dict of the values that `env.vary` drew for it, by names such as "kwargs.g". A file goes by its
            name, without its folder.
    """

    source: str
    id: int
    seed: int | None
    length: int
    score: float | None
    observations: Any = None
    actions: Any = None
    rewards: np.ndarray | None = None
    terminations: np.ndarray | None = None
    truncations: np.ndarray | None = None
    log_probs: np.ndarray | None = None
    pixels: Any = None
    sim_state: np.ndarray | None = None
    infos: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    has_final_observation: bool = True
    variation: dict[str, Any] = field(default_factory=dict)

    @property
    def instruction(self) -> str | None:
        """Its task as a sentence, or None if it has none."""
        instruction = self.metadata.get(INSTRUCTION)
        return instruction if isinstance(instruction, str) else None

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        score = "None" if self.score is None else f"{self.score:g}"
        return f"Episode(source={self.source!r}, id={self.id}, length={self.length}, score={score})"


class _ReadOnFirstUse:
    """Stands for a column until an episode has an attribute of that name, which Python then prefers."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, episode: Any, _owner: type) -> Any:
        if episode is None:
            return self
        column = episode._read(self._name)
        if column is None and self._name in ("infos", "variation"):
            column = {}
        object.__setattr__(episode, self._name, column)
        return column


def _column() -> Any:
    return _ReadOnFirstUse()


class _StoredEpisode(Episode):
    """An episode whose columns are still in its shard."""

    observations = _column()
    actions = _column()
    rewards = _column()
    terminations = _column()
    truncations = _column()
    log_probs = _column()
    pixels = _column()
    sim_state = _column()
    infos = _column()
    metadata = _column()
    variation = _column()

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Gives `vars(episode)` every field, as any `Episode` has."""
        return {member.name: getattr(self, member.name) for member in fields(self)}

    def __dir__(self) -> list[str]:
        """Lists the fields without looking at `__dict__`, which would read every column."""
        return sorted({*dir(type(self)), *(member.name for member in fields(self))})

    def __reduce__(self) -> tuple[Any, ...]:
        """Puts all the columns in a pickle or a copy, so that it does not need the dataset's files."""
        return Episode, tuple(vars(self).values())


def stored_episode(facts: dict[str, Any], read: Callable[[str], Any]) -> Episode:
    """An episode that gets each column from `read` when it is first used. `facts` are its other fields."""
    episode = object.__new__(_StoredEpisode)
    for name, value in {**facts, "_read": read}.items():
        object.__setattr__(episode, name, value)
    return episode
