"""`rollpack replay`: a copy of a finished dataset with other columns, made from its seeds and actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollpack.dataset import files
from rollpack.dataset.header import Header
from rollpack.dataset.inventory import open_single
from rollpack.errors import require
from rollpack.jobs.compose import nested
from rollpack.jobs.recipe import RunSettings, Task
from rollpack.jobs.replay import ReplayJob, recorded_collector
from rollpack.jobs.run import Run
from rollpack.settings import validate

_CHANGEABLE = ("record.pixels", "record.sim_state", "record.infos", "run.")


@dataclass(frozen=True)
class _CopyJob(ReplayJob):
    origin: Path

    def keep_policies(self, folder: Path) -> None:
        """So that the copy can be grown, like any dataset."""
        for path in self.origin.glob(f"{files.POLICIES}/*/*"):
            parts = path.relative_to(self.origin).parts
            (target := files.inside(folder, *parts)).parent.mkdir(parents=True, exist_ok=True)
            files.update(target, files.inside(self.origin, *parts).read_bytes())


def rerecording(origin: Path, folder: Path, overrides: Mapping[str, Any], imports: Sequence[str], trust: bool) -> Run:
    """The copy has the identity, and so the digest, that collecting with those columns would have given."""
    for key in overrides:
        require(
            key.startswith(_CHANGEABLE), f"A replay can change record.pixels, .sim_state, .infos and run.*, not {key}"
        )
    require(origin.resolve() != folder.resolve(), "A replay makes a copy, so -o must be another folder")
    changes = nested(overrides)
    validate(Task, changes, "")
    settings = validate(RunSettings, changes.get("run", {}), "run")
    require((settings.executor, settings.device) == ("local", "cpu"), "A replay runs on this machine's CPUs")
    catalog = open_single(origin)
    require(catalog.complete, f"{origin} is unfinished. Finish it first")

    recipe, collector = recorded_collector(catalog.header.recipe, imports, trust, **changes.get("record", {}))
    recipe, stored = recipe.model_copy(update={"run": settings}), catalog.header.layout
    require(
        collector.layout.spaces_json() == stored.spaces_json(), "The environment's spaces are no longer the stored ones"
    )
    from_policy = {f"infos/{name}": stored.columns[f"infos/{name}"] for name in sorted(recipe.record.policy_extras)}
    layout = replace(collector.layout, columns=collector.layout.columns | from_policy)
    job = _CopyJob(recipe, Header(recipe.identity_hash(), recipe.document(), layout), collector, {}, catalog, origin)
    return Run(folder, lambda _: job)
