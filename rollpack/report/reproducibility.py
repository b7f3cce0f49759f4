"""What can be said of whether a dataset's recipe makes it again."""

from typing import NamedTuple

from rollpack.collectors.registry import family_of_dataset
from rollpack.common import versions
from rollpack.dataset.schema.provenance import Ancestor
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.recipes.schema import Recipe


class Verdict(NamedTuple):
    """Whether a dataset is reproducible, as a value and in words."""

    reproducible: bool | None  # It is None where nobody has checked.
    text: str


def verdict_on(dataset: StoredDataset) -> Verdict:
    if dataset.not_reproducible:
        return Verdict(False, f"no. {dataset.not_reproducible}")
    is_selection = bool(dataset.provenance.ancestors)
    if any(root.recipe is None for root in dataset.provenance.roots):
        return Verdict(False, "no. It has episodes without a recipe." if is_selection else "no. It has no recipe.")
    unproven = [ancestor for ancestor in dataset.ancestors if not _is_vouched_for(ancestor)]
    if not all(ancestor.checked for ancestor in unproven):
        return Verdict(None, "unknown. No whole episode has been made again to check.")
    if any(_was_made_in_several_ways(ancestor) for ancestor in dataset.ancestors):
        return Verdict(None, "unknown. Its episodes were made with different hardware or library versions.")
    text = "yes, with portable arithmetic" if dataset.provenance.is_portable else "yes"
    if is_selection:
        text = "yes, from the recipes of the datasets that it was taken from"
    checked = sum(ancestor.checked for ancestor in unproven)
    if checked:
        whose = "their episodes" if is_selection else f"{len(dataset.episodes):,} episodes"
        text += f", as far as checked: {checked:,} of {whose} made again, whole"
    return Verdict(True, text)


def _is_vouched_for(ancestor: Ancestor) -> bool:
    recipe = Recipe.recorded(ancestor.provenance)
    has_policy_in_python = any(source.runs_users_code for source in recipe.sources.values())
    return not (ancestor.provenance.code or has_policy_in_python) and family_of_dataset(recipe.env).known_to_repeat


def _was_made_in_several_ways(ancestor: Ancestor) -> bool:
    """No single machine would then give all of its last bits."""
    sets = [{key: value for key, value in each.items() if key not in versions.OWN_KEYS} for each in ancestor.versions]
    return not ancestor.provenance.is_portable and any(versions.changes(sets, each) for each in sets)
