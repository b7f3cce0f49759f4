"""A dataset as it is on disk: its header, its shards, and the table of the episodes that count."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import Ancestor, Provenance
from rollpack.dataset.storage import episode_table
from rollpack.dataset.storage.attempts import Attempts, as_passed_attempts, no_attempts
from rollpack.dataset.storage.shard import Shard

# By source, the ids of the episodes that a check has made again, whole, and has found to be the same.
CheckedIds: TypeAlias = dict[str, list[int]]


def read_checked(document: dict[str, Any]) -> CheckedIds:
    """The checked ids in a manifest or a thin file. A malformed entry raises ValueError or TypeError."""
    return {name: list(map(int, ids)) for name, ids in dict(document.get("checked", {})).items()}


class Totals(NamedTuple):
    """The size and the returns of a dataset. The manifest and `info --json` have these fields, under these names."""

    episodes: int
    steps: int
    return_mean: float | None
    return_std: float | None
    bytes: int


@dataclass
class StoredDataset:
    """A dataset's header, its shards, and the table of the episodes that count."""

    header: Header
    shards: list[Shard]
    versions: list[dict[str, str]]  # There is one entry for each set of libraries and hardware that made a shard.
    episodes: np.ndarray  # This is an episode table, in the order of the dataset.
    complete: bool
    not_reproducible: str | None = None  # It gives the cause, if its recipe is known not to make it again.
    checked: CheckedIds = field(default_factory=dict)
    rejects: np.ndarray = field(default_factory=no_attempts)  # These are the attempts that `keep` has left out.

    @property
    def layout(self) -> Layout:
        return self.header.layout

    @property
    def provenance(self) -> Provenance:
        return self.header.provenance

    @cached_property
    def digest(self) -> str:
        return episode_table.digest_of(self.episodes, self.header.source_names)

    @property
    def ancestors(self) -> list[Ancestor]:
        """The datasets that a selection's episodes were first stored in. Any other is its own only ancestor."""
        names = {name: name for name in self.header.source_names}
        return list(self.provenance.ancestors) or [Ancestor(names, self.provenance, self.versions, self.checked_count)]

    @property
    def checked_count(self) -> int:
        """How many of its episodes are among the checked ones. Others may lie past the budget."""
        names = self.checked.keys() & set(self.header.source_names)
        return sum(int(np.isin(self.episodes_of(name)["id"], self.checked[name]).sum()) for name in names)

    def rows_of(self, source: str) -> np.ndarray:
        """The positions of one source's episodes in `episodes`."""
        return np.flatnonzero(self.episodes["source"] == self.header.source_names.index(source))

    def episodes_of(self, source: str) -> np.ndarray:
        return self.episodes[self.rows_of(source)]

    def attempts_of(self, source: str) -> Attempts | None:
        """All that a source with `keep` has tried. It is None for any other, and before its first episode has ended.

        Of an unfinished source, only the ids before the first missing one count, since the missing tend to be long.
        """
        if self.provenance.recipe is None or not self.provenance.sources[source].keep:
            return None
        rejects = self.rejects[self.rejects["source"] == self.header.source_names.index(source)]
        tried = np.concatenate([as_passed_attempts(self.episodes_of(source)), rejects])
        tried = tried[tried["id"].argsort()]
        tried = tried[tried["id"] == np.arange(len(tried))]
        if not len(tried):
            return None
        success_rate = _share_succeeded(tried) if _reports_success(tried) else None
        return Attempts(len(tried), int(tried["passed"].sum()), float(tried["return"].mean()), success_rate)

    def facts_of(self, source: str) -> list[tuple[str, str]]:
        """Labelled lines on a source's target, teacher, limits and attempts, where it has any."""
        attempts = self.attempts_of(source)
        if attempts is None:
            return self.provenance.sources[source].facts()
        remark = "" if self.complete else ", up to the first missing id"
        return [*self.provenance.sources[source].facts(), ("attempts", f"{attempts}{remark}")]

    def attempts_to_hand_on(self) -> np.ndarray:
        """The outcomes that tell a copy which ids to make. Only sources that have rejects need any."""
        kept = self.episodes[np.isin(self.episodes["source"], self.rejects["source"])]
        return np.concatenate([as_passed_attempts(kept), self.rejects])

    def success_rate(self) -> float | None:
        """The share of the episodes that succeeded. It is None where the environment has reported on none."""
        return _share_succeeded(self.episodes) if _reports_success(self.episodes) else None

    def success_rates(self) -> dict[str, float]:
        """The same for each source that has one."""
        names = self.header.source_names if _reports_success(self.episodes) else []
        rates = {name: _share_succeeded(self.episodes_of(name)) for name in names}
        return {name: rate for name, rate in rates.items() if rate is not None}

    def returns(self, source: str | None = None) -> np.ndarray:
        """The returns of all episodes, or of one source's. A dataset without rewards has none."""
        episodes = self.episodes if source is None else self.episodes_of(source)
        return episodes["return"] if self.layout.has_rewards else np.zeros(0)

    def totals(self) -> Totals:
        returns = self.returns()
        return Totals(
            episodes=len(self.episodes),
            steps=int(self.episodes["length"].sum()),
            return_mean=float(returns.mean()) if len(returns) else None,
            return_std=float(returns.std()) if len(returns) else None,
            bytes=sum(shard.size or 0 for shard in self.shards),
        )


def _reports_success(episodes: np.ndarray) -> bool:
    return bool(np.isin(episodes["success"], [episode_table.SUCCEEDED, episode_table.FAILED]).any())


def _share_succeeded(episodes: np.ndarray) -> float | None:
    """The share of the episodes that succeeded, or None unless a report was looked for in all of them.

    Some environments report a success only when there is one, so an episode without a report counts as a failure.
    """
    is_known = len(episodes) and (episodes["success"] != episode_table.UNKNOWN).all()
    return float((episodes["success"] == episode_table.SUCCEEDED).mean()) if is_known else None
