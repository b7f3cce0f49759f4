"""Adds to a recorded recipe what the first release did without saying so."""

from pathlib import Path

from rollpack.common import versions
from rollpack.common.settings import changed
from rollpack.dataset.storage.opening import metadata_of_sound_shards
from rollpack.recipes.schema import Recipe


def with_old_noise_noted(recipe: Recipe, folder: Path) -> Recipe:
    """That release added `noise` before a policy's tanh. A dataset that it began must go on in that way."""
    noisy = [name for name, source in recipe.sources.items() if source.noise and source.noise_before_tanh is None]
    first_shard = next(metadata_of_sound_shards(folder), None) if noisy else None
    if first_shard is None or not versions.predates_isolation(first_shard.versions):
        return recipe
    noted = {name: changed(recipe.sources[name], noise_before_tanh=True) for name in noisy}
    return changed(recipe, sources=recipe.sources | noted)
