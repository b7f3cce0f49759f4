"""Plans how the episodes of a thin file are made again. Each is held to the digest that the file has for it."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollpack.collectors.base import Collector, with_probes
from rollpack.collectors.gymnasium import GymnasiumCollector
from rollpack.common.settings import changed
from rollpack.dataset.schema import compatibility
from rollpack.dataset.schema.layout import is_pixels
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.envs.base import Simulator
from rollpack.envs.resizing import resize_in_floats
from rollpack.errors import require
from rollpack.recipes.plan import Plan
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.recipes.schema import Recipe, RunSettings
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.groups import Replay, ReplayGroup, replay_groups, require_all_collected
from rollpack.replay.plan import ReplayPlan
from rollpack.replay.thin.file import ThinDataset, ThinReader
from rollpack.replay.thin.stored_simulator import StoredSimulator

# These keys of [run] suit the episodes, where the others suit the machine that collected them.
_AS_RECORDED = ("compression", "shard_mb", "shard_seconds", "timeout_seconds")


@dataclass(frozen=True)
class ExpansionPlan(ReplayPlan):
    """Makes the episodes of one source of a thin file, and holds each to its digest."""

    has_states: bool
    versions_then: dict[str, str]
    changes: list[str]  # These are the versions and ROMs that are not as they were.

    def simulator(self, lanes: int) -> Simulator:
        if not self.has_states:
            return super().simulator(lanes)
        scene = super().simulator(lanes) if self.layout.pixel_paths else None
        return StoredSimulator(self.original, lanes, scene)

    def versions(self) -> dict[str, str]:
        """The versions of then. An episode that has its digest is to the bit what those made."""
        return self.versions_then

    def restore(self, episode: EncodedEpisode) -> None:
        row = self.original.row_of(episode.id)
        episode.success = int(self.original.reader.table["success"][row])
        episode.metadata = self.original.reader.metadata(row)

    def fault_of(self, episode: EncodedEpisode) -> str | None:
        entry = self.original.reader.table[self.original.row_of(episode.id)]
        if episode.digest.encode() == entry["digest"]:
            return None
        fault = "does not come out with the digest that it had"
        if (episode.length, episode.score) != (entry["length"], entry["return"]):
            fault += (
                f": it had {entry['length']:,} steps and a return of {entry['return']:g}, "
                f"and now has {episode.length:,} and {episode.score:g}"
            )
        if self.changes:
            return f"{fault}. Since it was collected, {'; '.join(self.changes)}"
        return f"{fault}. No recorded version differs, but the environment's code or a system library may"


def resolve_expansion(thin: ThinDataset, run: RunSettings, imports: Sequence[str], trust: bool) -> Replay:
    """The replay that expands a thin file. `run` has what the user has chosen, such as the number of workers."""
    original = thin.stored
    require_all_collected(original)
    groups = replay_groups(original, ThinReader(thin))
    resolved = [_resolve(thin, group, run, imports, trust) for group in groups]
    return Replay(original, groups, resolved, original.provenance, original.layout)


def _resolve(
    thin: ThinDataset, group: ReplayGroup, run: RunSettings, imports: Sequence[str], trust: bool
) -> ResolvedRecipe:
    environment = RecordedEnvironment.of(group.provenance, imports, trust)
    collector = environment.collector()
    changes = group.changes(collector)
    since = f" Since it was collected, {'; '.join(changes)}" if changes else " Check the environment's code"
    require(group.fits(collector), f"The environment's spaces are no longer those in {thin.path}.{since}")
    recorded_run = Recipe.recorded(group.provenance).run
    as_recorded = {key: getattr(recorded_run, key) for key in _AS_RECORDED if key not in run.model_fields_set}
    recipe = for_plans = changed(environment.recipe, run=changed(run, **as_recorded))
    layout = group.layout_for(collector)
    if thin.has_states:  # The infos and `sim_state` come from the file, and only pictures from the simulator.
        for_plans = changed(recipe, record=changed(recipe.record, infos=False))
        collector = with_probes(collector, {path: probe for path, probe in collector.probes.items() if is_pixels(path)})
        layout = group.layout
    plans: dict[str, Plan] = {}
    for name, source in group.sources.items():
        then = thin.versions_by_source[source.name]
        as_then = _as_collected(collector, group.provenance.env_table, then)
        plans[name] = ExpansionPlan(for_plans, name, layout, as_then, source, thin.has_states, then, changes)
    header = recipe.header(layout) if group.is_selection else thin.stored.header
    return ResolvedRecipe(
        recipe,
        header,
        collector,
        plans,
        {},
        checks_every_episode=True,
        checked=thin.stored.checked,
        attempts=thin.stored.attempts_to_hand_on(),
    )


def _as_collected(collector: Collector, env_table: dict[str, Any], versions: dict[str, str]) -> Collector:
    """A collector that gives the bits that a thin file's episodes had."""
    collector = copy.copy(collector)
    if isinstance(collector, GymnasiumCollector) and compatibility.has_unmended_endings(versions):
        collector.mends_endings = False
    pixels = collector.probes.get("pixels")
    read: Any = pixels.read if pixels else None
    is_resized = isinstance(read, functools.partial)
    if pixels and is_resized and compatibility.has_pixels_resized_in_floats(env_table, versions):
        pixels = pixels._replace(read=functools.partial(read, resize=resize_in_floats))
        collector.probes = collector.probes | {"pixels": pixels}
    return collector
