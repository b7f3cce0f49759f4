"""What a folder's shards hold of each source, and which ids that leaves to make."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rollpack.dataset.storage.attempts import Attempts
from rollpack.dataset.storage.episode_table import rows_of_source
from rollpack.dataset.storage.scanner import ShardScanner
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import CollectionError
from rollpack.recipes.plan import Plan
from rollpack.run.ids import WHOLE, IdsToTry, MissingIds, Part


class Holdings:
    """The stored episodes and the other attempts as of the latest scan, including any that lie past the budget."""

    def __init__(self, scanner: ShardScanner, plans: Mapping[str, Plan]) -> None:
        self._plans = dict(sorted(plans.items()))  # The tables know a source by its position in this order.
        self._episodes = scanner.distinct_episodes()
        self._attempts = scanner.attempts_apart_from(self._episodes)

    def missing_ids(self, part: Part = WHOLE, outcomes_only: bool = False) -> dict[str, MissingIds | IdsToTry]:
        """The ids that each source lacks, by its name. A source that has met its budget is left out.

        With `outcomes_only`, it gives just the ids of sources with `keep` whose outcomes are unknown.
        """
        by_source = self._ids_by_source(part, outcomes_only)
        return {name: ids for name, ids in by_source.items() if not ids.done or _has_given_up(ids)}

    def all_parts_have_ended(self, part_count: int) -> bool:
        """Whether no part has anything left to do. Only shards count, so there are no marker files to go stale."""
        unfinished = [name for name, ids in self._ids_by_source(WHOLE).items() if not ids.done]
        parts = (self._ids_by_source(Part(number, part_count)) for number in range(part_count))
        return not unfinished or all(by_source[name].done for by_source in parts for name in unfinished)

    def fruitless_sources(self, part_count: int) -> list[int]:
        """The positions of the sources that every part has tried, without one episode that passes."""
        fruitless = []
        for source in np.setdiff1d(self._attempts["source"], self._episodes["source"]).tolist():
            own = self._attempts[rows_of_source(self._attempts, source)]
            if not own["passed"].any() and len(np.unique(own["id"] % part_count)) == part_count:
                fruitless.append(source)
        return fruitless

    def known_ids(self, source: int) -> np.ndarray:
        tables = self._episodes, self._attempts
        return np.concatenate([table["id"][rows_of_source(table, source)] for table in tables])

    def require_attempts_to_suffice(self, dataset: StoredDataset, folder: Path) -> None:
        """Raises CollectionError if a source has tried all that it may, and still lacks episodes."""
        for name, ids in self._ids_by_source(WHOLE).items():
            attempts = dataset.attempts_of(name)
            if attempts and _has_given_up(ids):
                raise CollectionError(_on_giving_up(dataset, name, attempts, folder))

    def _ids_by_source(self, part: Part, outcomes_only: bool = False) -> dict[str, MissingIds | IdsToTry]:
        episodes, attempts = (table[table["id"] % part.of == part.number] for table in (self._episodes, self._attempts))
        by_source: dict[str, MissingIds | IdsToTry] = {}
        for position, (name, plan) in enumerate(self._plans.items()):
            stored, tried = episodes[rows_of_source(episodes, position)], attempts[rows_of_source(attempts, position)]
            lengths = dict(zip(stored["id"].tolist(), stored["length"].tolist(), strict=True))
            if plan.limits or len(tried):  # A copy has no limits of its own, but has its original's attempts.
                kept_lengths = np.where(tried["passed"], tried["length"], 0)
                lengths |= zip(tried["id"].tolist(), kept_lengths.tolist(), strict=True)
                to_store = set() if outcomes_only else set(tried["id"][tried["passed"]].tolist())
                by_source[name] = IdsToTry(plan.budget, lengths, to_store, plan.source.max_attempts, part)
            elif not outcomes_only:
                by_source[name] = MissingIds(plan.budget, lengths, plan.recipe.env.max_episode_steps, part)
        return by_source


def _has_given_up(ids: MissingIds | IdsToTry) -> bool:
    return isinstance(ids, IdsToTry) and ids.has_given_up


def _on_giving_up(dataset: StoredDataset, name: str, attempts: Attempts, folder: Path) -> str:
    sentences = [f"Source {name} has run out of attempts: {attempts}."]
    if "successful" in dataset.provenance.sources[name].keep and attempts.success_rate is None:
        sentences.append("The environment has not reported `success` or `is_success` in its info.")
    if attempts.kept:
        sentences.append(f"The kept episodes are in {folder}.")
        sentences.append("Raise max_attempts to go on, or lower the budget to finish with them.")
    elif len(dataset.episodes):
        sentences.append("Raise max_attempts, or take the other sources' episodes with `rollpack select`.")
    else:
        sentences.append("Raise max_attempts, or loosen `keep`.")
    return " ".join(sentences)
