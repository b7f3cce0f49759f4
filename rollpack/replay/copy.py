"""`rollpack replay`: a copy of a finished dataset with other columns, made from its seeds and actions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollpack.collectors.base import Collector
from rollpack.common.settings import changed
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage.opening import open_single_dataset
from rollpack.errors import require
from rollpack.recipes import recipe_file
from rollpack.recipes.merging import overlay, replacing_namesakes
from rollpack.recipes.paths import absolute_import
from rollpack.recipes.plan import Plan
from rollpack.recipes.policy_files import read_kept_files
from rollpack.recipes.request import as_task
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.recipes.schema import Recipe, Task
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.groups import Replay, ReplayGroup, replay_groups, require_all_collected
from rollpack.replay.plan import ReplayPlan

_CHANGEABLE = ("record.pixels", "record.sim_state", "record.infos", "env.instruction", "run.")


def resolve_copy(
    folder: Path, output: Path, overrides: Mapping[str, Any], imports: Sequence[str], trust: bool
) -> Replay:
    """The replay that makes the copy. It gives the digest that collecting with those columns would have given."""
    for key in overrides:
        require(
            key.startswith(_CHANGEABLE),
            f"A replay can change record.pixels, .sim_state, .infos, env.instruction and run.*, not {key}",
        )
    changes = as_task(overrides)
    require(changes.run.executor == "local" and changes.run.device == "cpu", "A replay runs on this machine's CPUs")
    original = open_single_dataset(folder)
    require(original.complete, f"{folder} is unfinished. Finish it first")
    require_all_collected(original)

    begun = recipe_file.read(output) if recipe_file.was_written_by_rollpack(output) else None
    changes = changes.with_detail_of(begun)
    imports = [absolute_import(reference, Path.cwd()) for reference in imports]
    groups = replay_groups(original, ColumnReader.of(original))
    resolved = [
        replace(
            _resolve(group, changes, folder, imports, trust),
            not_reproducible=original.not_reproducible,
            checked=original.checked,
            attempts=original.attempts_to_hand_on(),
        )
        for group in groups
    ]
    provenance = original.provenance
    ancestors = [
        ancestor._replace(provenance=_with_changes_of(each, ancestor.provenance))
        for ancestor, each in zip(provenance.ancestors, resolved, strict=False)
    ]
    layout = _with_columns_of(resolved[0].collector, original.layout)
    return Replay(original, groups, resolved, replace(provenance, ancestors=tuple(ancestors)), layout)


def _resolve(group: ReplayGroup, changes: Task, folder: Path, imports: Sequence[str], trust: bool) -> ResolvedRecipe:
    environment = RecordedEnvironment.of(group.provenance, imports, trust)
    record = overlay(environment.recipe.record, changes.record)
    recipe = changed(
        environment.recipe, env=overlay(environment.recipe.env, changes.env), record=record, run=changes.run
    )
    collector = environment.collector(record)
    require(group.fits(collector), "The environment's spaces are no longer the stored ones")
    layout = _with_columns_of(collector, group.layout_for(collector))
    redrawn = tuple(layout.pixel_paths) if record.pixels != environment.recipe.record.pixels else ()
    plans: dict[str, Plan] = {
        name: ReplayPlan(recipe, name, layout, collector, source, may_differ=redrawn)
        for name, source in group.sources.items()
    }
    # The copy keeps the weights, and the imports that only the policy needs, so that it can be grown like any dataset.
    recipe = changed(recipe, imports=replacing_namesakes(Recipe.recorded(group.provenance).imports, imports))
    return ResolvedRecipe(recipe, recipe.header(layout), collector, plans, read_kept_files(folder))


def _with_columns_of(collector: Collector, layout: Layout) -> Layout:
    """The layout with the collector's `pixels` and `sim_state`, and without info keys, which show later."""
    probed = {path: probe.column for path, probe in collector.probes.items()}
    return layout.without_probes_and_info_keys().with_columns(probed)


def _with_changes_of(resolved: ResolvedRecipe, provenance: Provenance) -> Provenance:
    recipe, instruction = provenance.recipe or {}, resolved.recipe.env.instruction
    env = recipe["env"] | ({"instruction": instruction} if instruction else {})
    return Provenance.from_recipe(recipe | {"env": env, "record": resolved.recipe.document()["record"]})
