"""`rollpack replay`: a copy of a finished dataset with other columns, made from its seeds and actions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollpack.common.settings import changed
from rollpack.common.user_modules import module_name, split_reference
from rollpack.dataset.storage.opening import open_single_dataset
from rollpack.errors import require
from rollpack.recipes.first_release import with_old_noise_noted
from rollpack.recipes.merging import given
from rollpack.recipes.overrides import as_task
from rollpack.recipes.paths import absolute_import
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

    imports = [absolute_import(reference, Path.cwd()) for reference in imports]
    environment = RecordedEnvironment(original.provenance, imports, trust)
    record = changed(environment.recipe.record, **given(changes.record))
    recipe = changed(with_old_noise_noted(environment.recipe, folder), record=record, run=changes.run)
    collector = environment.collector(record)
    require(collector.layout.has_spaces_of(original.layout), "The environment's spaces are no longer the stored ones")
    policy_paths = [f"infos/{name}" for name in sorted(record.policy_extras)]
    layout = collector.layout.with_columns({path: original.layout.columns[path] for path in policy_paths})
    makers = replay_makers(original, recipe, layout, collector)
    # The copy keeps the weights, and the imports that only the policy needs, so that it can be grown like any dataset.
    recipe = changed(recipe, imports=_with_recorded_imports(imports, original.provenance.imports))
    kept_files = read_kept_files(folder)
    return ResolvedRecipe(recipe, recipe.header(layout), collector, makers, kept_files, original.not_reproducible)


def _with_recorded_imports(given: Sequence[str], recorded: Sequence[str]) -> list[str]:
    """A module that was given takes the place of a recorded one of the same name, which may have moved."""

    def name_of(reference: str) -> str:
        return module_name(split_reference(reference)[0])

    given_names = set(map(name_of, given))
    return [*given, *(reference for reference in recorded if name_of(reference) not in given_names)]
