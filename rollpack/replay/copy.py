"""`rollpack replay`: a copy of a finished dataset with other columns, made from its seeds and actions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollpack.common.settings import changed
from rollpack.dataset.storage.opening import open_single_dataset
from rollpack.errors import require
from rollpack.recipes.merging import given
from rollpack.recipes.overrides import as_task
from rollpack.recipes.policy_files import read_kept_files
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.episode_maker import replay_makers

_CHANGEABLE = ("record.pixels", "record.sim_state", "record.infos", "run.")


def resolve_copy(folder: Path, overrides: Mapping[str, Any], imports: Sequence[str], trust: bool) -> ResolvedRecipe:
    """The copy has the identity, and so the digest, that collecting with those columns would have given."""
    for key in overrides:
        require(
            key.startswith(_CHANGEABLE), f"A replay can change record.pixels, .sim_state, .infos and run.*, not {key}"
        )
    changes = as_task(overrides)
    require(changes.run.executor == "local" and changes.run.device == "cpu", "A replay runs on this machine's CPUs")
    original = open_single_dataset(folder)
    require(original.complete, f"{folder} is unfinished. Finish it first")

    environment = RecordedEnvironment(original.provenance, imports, trust)
    record = changed(environment.recipe.record, **given(changes.record))
    recipe = changed(environment.recipe, record=record, run=changes.run)
    collector = environment.collector(record)
    require(collector.layout.has_spaces_of(original.layout), "The environment's spaces are no longer the stored ones")
    policy_paths = [f"infos/{name}" for name in sorted(record.policy_extras)]
    layout = collector.layout.with_columns({path: original.layout.columns[path] for path in policy_paths})
    makers = replay_makers(original, recipe, layout, collector)
    # The copy keeps the weights too, so that it can be grown like any dataset.
    return ResolvedRecipe(recipe, recipe.header(layout), collector, makers, read_kept_files(folder))
