"""What can be said of whether a dataset's recipe makes it again."""

from typing import NamedTuple

from rollpack.common import versions
from rollpack.dataset.storage.stored_dataset import StoredDataset


class Verdict(NamedTuple):
    reproducible: bool | None  # It is None where nobody has checked.
    text: str


def verdict_on(dataset: StoredDataset) -> Verdict:
    if dataset.not_reproducible:
        return Verdict(False, f"no. {dataset.not_reproducible}")
    if dataset.provenance.recipe is None:
        return Verdict(False, "no. It has no recipe.")
    was_never_checked = dataset.versions and all(map(versions.predates_isolation, dataset.versions))
    if was_never_checked and not _is_vouched_for(dataset):
        return Verdict(None, "unknown. The version of rollpack that made it did not check.")
    return Verdict(True, "yes")


def _is_vouched_for(dataset: StoredDataset) -> bool:
    # These imports are slow, and `rollpack info` seldom needs them.
    from rollpack.collectors.families.registry import family_of_dataset
    from rollpack.policies.locations.references import is_code
    from rollpack.recipes.schema import Recipe

    recipe = Recipe.recorded(dataset.provenance)
    runs_code = recipe.imports or any(is_code(str(source.policy)) for source in recipe.sources.values())
    return not runs_code and family_of_dataset(recipe.env).known_to_repeat
