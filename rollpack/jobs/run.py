"""Brings one dataset up to its budget on this machine. Every executor ends up here."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rollpack.dataset import files, table
from rollpack.dataset.inventory import Depth, Inventory, caches_lost
from rollpack.dataset.manifest import Catalog, publish
from rollpack.dataset.shard import DamagedShardError
from rollpack.errors import CollectionError, RollpackError
from rollpack.jobs import folder as output
from rollpack.jobs import machine
from rollpack.jobs.job import Job, resolve
from rollpack.jobs.planner import WHOLE, Part, Planner
from rollpack.jobs.pool import Pool, Status
from rollpack.jobs.recipe import Recipe
from rollpack.jobs.sources import Access

log = logging.getLogger(__name__)

Show = Callable[[Status], None]


@dataclass
class Result:
    catalog: Catalog
    runs: list[Status] = field(default_factory=list)  # none where there was nothing to do


class Run:
    def __init__(self, folder: Path, make_job: Callable[[Recipe | None], Job]) -> None:
        """Checks all input, and writes nothing. `make_job` gets the recipe that the folder has recorded."""
        self.folder = folder.absolute()
        self._existing = existing = output.inspect(folder)
        self.job = output.adopt(make_job(existing.recipe if existing else None), existing, folder)
        self._inventory = Inventory(self.folder, self.job.header, existing.manifest if existing else None)

    @classmethod
    def of(cls, recipe: Recipe, folder: Path, access: Access) -> "Run":
        access = replace(access, copies=(folder, *access.copies))
        return cls(folder, lambda recorded: resolve(recipe, recorded, access))

    def finished(self) -> Catalog | None:
        """The dataset, if it is whole, sound and of this very budget."""
        manifest = self._existing.manifest if self._existing else None
        if manifest is None or manifest.header.budgets != self.job.header.budgets:
            return None
        catalog = manifest.catalog(self.folder)
        if not (catalog and catalog.complete and (self.folder / files.RECIPE).exists()):
            return None
        if set(files.shard_names(self.folder)) != manifest.shards.keys():
            return None
        try:
            for shard in catalog.shards:
                shard.check_checksum()
        except DamagedShardError:
            return None
        return catalog

    def survey(self, depth: Depth = Depth.CHECKSUMS) -> Catalog:
        """What the folder's sound shards hold."""
        lost = self._existing and caches_lost(self.folder, self._existing.manifest)
        self._inventory.scan(Depth.CONTENT if lost else depth)
        return self._inventory.catalog()

    def prepare(self, depth: Depth = Depth.CHECKSUMS) -> Catalog:
        """Claims the folder, sets damaged shards aside and records the budget."""
        output.claim(self.job, self.folder)
        self.survey(depth)
        catalog = self.publish()
        if (unread := len(table.distinct(self._inventory.all_episodes())) - len(catalog.episodes)) and self._shrinks():
            log.warning("The budget is smaller than before. %d episodes stay on disk, unread until it grows.", unread)
        return catalog

    def _shrinks(self) -> bool:
        before = self._existing.header.budgets if self._existing and self._existing.header else None
        return before is not None and before != self.job.header.budgets

    def collect(self, show: Show, part: Part = WHOLE, cores: int | None = None) -> Result:
        """`cores` is what a scheduler has granted, where this process cannot see that."""
        if catalog := self.finished():
            return Result(catalog)
        devices = machine.choose_devices(self.job.recipe.run.device)
        # Were each of many parts to hash every shard, they would spend their time reading.
        catalog = self.prepare(Depth.CHECKSUMS if part == WHOLE else Depth.TABLES)
        self._warn_of_other_versions(catalog, devices[0])
        workers = self.job.recipe.run.workers or cores or machine.usable_cores()
        try:
            runs = self._make(part, devices, workers, show)
            if part != WHOLE and self._all_parts_finished(part.of):
                self._inventory.recheck()
                self.publish()
                runs += self._make(WHOLE, devices, workers, show)
        except BaseException:
            with suppress(RollpackError):  # the first failure is the one to report
                self.publish()
            raise
        catalog = self.publish()
        if part == WHOLE and not catalog.complete:
            raise CollectionError(f"Shards in {self.folder} were lost or damaged during the run. Run it again.")
        return Result(catalog, runs)

    def publish(self) -> Catalog:
        """Goes round again if shards appear meanwhile, so that the last of several runs to write has seen them all."""
        self._inventory.scan(Depth.TABLES)
        try:
            while True:
                self._inventory.set_aside_damaged()
                publish(self.folder, catalog := self._inventory.catalog())
                if not self._inventory.scan(Depth.TABLES):
                    return catalog
        except OSError as error:
            raise CollectionError(
                f"Cannot write the manifest in {self.folder}: {error.strerror}. The shards are safe; run it again."
            ) from error

    def planner(self, name: str, part: Part = WHOLE) -> Planner:
        episodes = table.distinct(self._inventory.all_episodes())
        own = episodes[
            (episodes["source"] == self.job.header.sources.index(name)) & (episodes["id"] % part.of == part.number)
        ]
        stored = dict(zip(own["id"].tolist(), own["length"].tolist(), strict=True))
        return Planner(self.job.assignment(name).budget, stored, self.job.recipe.env.max_episode_steps, part)

    def _make(self, part: Part, devices: list[str], workers: int, show: Show) -> list[Status]:
        runs = []
        for name in self.job.header.sources:
            self._inventory.scan(Depth.TABLES)
            if not (planner := self.planner(name, part)).done:
                runs.append(Pool(self.job.assignment(name), planner, self.folder, devices, workers).run(show))
        return runs

    def _all_parts_finished(self, parts: int) -> bool:
        """Judged from the shards alone, so there are no marker files to go stale."""
        self._inventory.scan(Depth.TABLES)
        episodes = table.distinct(self._inventory.all_episodes())
        for index, budget in enumerate(self.job.header.budgets):
            ids, lengths = (episodes[field][episodes["source"] == index] for field in ("id", "length"))
            if budget.cut(ids, lengths)[1]:
                continue
            for number in range(parts):
                own, share = np.flatnonzero(ids % parts == number), Part(number, parts).share(budget)
                if share.episodes != 0 and not share.cut(ids[own] // parts, lengths[own])[1]:
                    return False
        return True

    def _warn_of_other_versions(self, catalog: Catalog, device: str) -> None:
        if catalog.versions and not catalog.complete:
            assignments = map(self.job.assignment, self.job.header.sources)
            current = {key: value for each in assignments for key, value in each.versions(device).items()}
            if differences := machine.differences(catalog.versions, current):
                log.warning(
                    "Since this dataset began, %s. Its digest may differ from one run's.", "; ".join(differences)
                )
