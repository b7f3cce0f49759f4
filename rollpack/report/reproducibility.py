"""What can be said of whether a dataset's recipe makes it again."""

from typing import NamedTuple

from rollpack.collectors.families.registry import family_of_dataset
from rollpack.common import versions
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.policies.locations.references import is_code
from rollpack.recipes.schema import Recipe


class Verdict(NamedTuple):
    reproducible: bool | None  # It is None where nobody has checked.
    text: str


def verdict_on(dataset: StoredDataset) -> Verdict:
    if dataset.not_reproducible:
        return Verdict(False, f"no. {dataset.not_reproducible}")
    is_selection = bool(dataset.provenance.ancestors)
    if any(root.recipe is None for root in dataset.provenance.roots):
        return Verdict(False, "no. It has episodes without a recipe." if is_selection else "no. It has no recipe.")
    for _, provenance, made_with in dataset.ancestors:
        was_never_checked = made_with and all(map(versions.predates_isolation, made_with))
        if was_never_checked and not _is_vouched_for(provenance):
            return Verdict(None, "unknown. The version of rollpack that made it did not check.")
    if is_selection:
        return Verdict(True, "yes, from the recipes of the datasets that it was taken from")
    return Verdict(True, "yes, with portable arithmetic" if dataset.provenance.is_portable else "yes")


def _is_vouched_for(provenance: Provenance) -> bool:
    recipe = Recipe.recorded(provenance)
    runs_code = recipe.imports or any(is_code(str(source.policy)) for source in recipe.sources.values())
    return not runs_code and family_of_dataset(recipe.env).known_to_repeat
