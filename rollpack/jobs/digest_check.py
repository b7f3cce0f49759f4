"""Holds a finished dataset to its recipe's `expected_digest`."""

from pathlib import Path

from rollpack.common import versions
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DigestMismatchError, abridged
from rollpack.recipes.resolve import ResolvedRecipe


def require_expected_digest(resolved: ResolvedRecipe, dataset: StoredDataset, folder: Path) -> None:
    expected = resolved.recipe.expected_digest
    if expected is None or not dataset.complete or dataset.digest == expected:
        return
    lines = [
        f"The digest is not the one that the recipe expects. The data is kept in {folder}.",
        f"  expected  {expected}",
        f"  found     {dataset.digest}",
        "Any of these may differ from where the expected digest was made. That dataset's manifest.json lists its own.",
        *(f"  - {suspect}" for suspect in _suspects(resolved, dataset)),
    ]
    raise DigestMismatchError("\n".join(lines))


def _suspects(resolved: ResolvedRecipe, dataset: StoredDataset) -> list[str]:
    suspects = []
    if dataset.not_reproducible:
        suspects.append(f"Every run, as the dataset is not reproducible. {dataset.not_reproducible}")
    suspects.append("The recipe, if it has been edited since.")
    for name, source in resolved.recipe.sources.items():
        if source.checkpoint_sha256:
            weights = source.checkpoint_file or source.policy
            suspects.append(f"The policy of source {name}: here {weights}, with the hash {source.checkpoint_sha256}.")
    if not all(plan.is_known_to_repeat for plan in resolved.plans.values()):
        suspects.append("The code of the environment or the policy.")
    ordinary = [name for name, source in resolved.recipe.sources.items() if not source.portable]
    if ordinary:
        suspects.append(f"How the processor rounds, as `portable` is not set for source {abridged(ordinary)}.")
    # These are the versions that made the shards, which on a cluster are not this machine's.
    immaterial = {"rollpack", *frozenset.intersection(*(plan.indifferent_to for plan in resolved.plans.values()))}
    for key in dict.fromkeys(key for made_with in dataset.versions for key in made_with if key not in immaterial):
        values = dict.fromkeys(made_with[key] for made_with in dataset.versions if key in made_with)
        suspects.append(f"{versions.DESCRIPTIONS.get(key, key)}: here {' and '.join(values)}.")
    return suspects
