"""A job brings one dataset up to its budget, with the workers of this machine. Every executor ends up running one."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollpack.common import versions
from rollpack.common.announcements import announcements_in
from rollpack.common.device import Device
from rollpack.dataset.schema.local_paths import without_folders
from rollpack.dataset.storage import files
from rollpack.dataset.storage.manifest import read_manifest, write_manifest
from rollpack.dataset.storage.opening import has_lost_manifest_or_index
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.shard import DamagedShardError
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.dataset.storage.stored_dataset import CheckedIds, StoredDataset
from rollpack.errors import CollectionError, InputError, RollpackError
from rollpack.jobs.checks.sequence import CheckSequence
from rollpack.jobs.folder import claimed, find_earlier_run, require_same_identity
from rollpack.jobs.holdings import Holdings
from rollpack.jobs.target_returns import with_targets_met
from rollpack.recipes import recipe_file
from rollpack.recipes.audit import recipe_differences
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.resolve import ResolvedRecipe, resolve
from rollpack.recipes.schema import Recipe
from rollpack.run.gpus import Gpus
from rollpack.run.ids import WHOLE, IdsToTry, MissingIds, Part
from rollpack.run.progress import Progress, ShowProgress, show_nothing
from rollpack.run.runner import Runner
from rollpack.run.sinks import ShardSink
from rollpack.run.work import Work, WorkGroup

log = logging.getLogger(__name__)


class Job:
    """One folder on its way to its budget. Call `prepare`, `start` and `finish`, in that order."""

    _checks: CheckSequence

    def __init__(self, folder: Path, resolver: Callable[[Recipe | None], ResolvedRecipe]) -> None:
        """Checks all input, and writes nothing. `resolver` is given the recipe that the folder has recorded, if any."""
        self.folder = folder.absolute()
        self._earlier = earlier = find_earlier_run(folder)
        self._manifest = earlier.manifest if earlier else None
        self.resolved = resolver(earlier.recipe if earlier else None)
        self.recipe = self.resolved.recipe
        self.header = self.resolved.header
        if earlier:
            require_same_identity(self.resolved, earlier, folder)
        if earlier and earlier.header:
            # The recorded hash stays. With more recipe keys, the very same dataset would get another.
            self.header = replace(self.header, identity=earlier.header.identity)
        self._scanner = ShardScanner(self.folder, self.header, self._manifest)
        self._checked = {name: set(ids) for name, ids in self.resolved.checked.items()}
        self.work_done: list[Progress] = []  # There is an entry for each time that workers have made a source.
        self.is_closed = False
        self._resources = ExitStack()  # These are the claim on the folder, and the checks' worker.
        self._finished: StoredDataset | None = None  # This is the dataset, if the folder had all of it already.
        self._part = WHOLE
        self._devices: list[Device] = []
        self._group: WorkGroup | None = None
        self._is_collecting = False
        self._started_at = 0.0

    @classmethod
    def for_recipe(cls, recipe: Recipe, folder: Path, access: PolicyAccess, show: ShowProgress = show_nothing) -> "Job":
        """`show` gets the progress of any search for a `target_return`."""
        access = replace(access, datasets=(folder, *access.datasets))

        def resolver(recorded: Recipe | None) -> ResolvedRecipe:
            return with_targets_met(resolve(recipe, recorded, access), recorded, access, show)

        return cls(folder, resolver)

    def prepare(self, gpus: Gpus, part: Part) -> None:
        """Checks that episodes repeat and that the folder may grow, and claims it."""
        with self._closing_on_error():
            self._finished = self.already_finished()
            if self._finished:
                return
            self._part = part
            self._devices = gpus.devices(self.recipe.run.device)
            self._checks = self._resources.enter_context(closing(CheckSequence(self.resolved, self._devices[0])))
            # If each of many parts hashed every shard, they would spend their time reading. The last part does it.
            scrutiny = Scrutiny.CHECKSUMS if part == WHOLE else Scrutiny.TABLES
            self._check_before_writing(self._checks, scrutiny)
            self._resources.enter_context(claimed(self.resolved, self.folder))
            self._discard_fruitless_attempts(scrutiny)
            self._take_over_attempts()
            self._warn_of_other_versions(self._record_budget(scrutiny))
            self._is_collecting = True
            self._started_at = time.monotonic()
            self._mark_if_not_reproducible(self._checks.cause)

    def start(self, runner: Runner) -> None:
        """Has the runner make each source's missing episodes, and write them into shards.

        It returns at once, unless there are several turns of work. Then it waits for all but the last.
        """
        if self._finished:
            return
        with self._closing_on_error():
            self._scanner.scan(Scrutiny.TABLES)
            missing = self.holdings().missing_ids(self._part)
            if missing and not self._checks.have_begun:  # The dataset seemed whole, until a damaged shard was found.
                self._checks.before_collecting(self._scanner)
            if self.header.layout.pixel_paths and any(self._checks.plans[name].limits for name in missing):
                # Pictures cost far more than steps. So a first pass without them finds the episodes to keep.
                undecided = self.holdings().missing_ids(self._part, outcomes_only=True)
                self._start_turns(runner, undecided, outcomes_only=True)
                self._wait_for_workers(runner)
                self._scanner.scan(Scrutiny.TABLES)
                missing = self.holdings().missing_ids(self._part)
            self._start_turns(runner, missing)

    def _start_turns(
        self, runner: Runner, missing: dict[str, MissingIds | IdsToTry], outcomes_only: bool = False
    ) -> None:
        """Sources that cannot share an inference process take turns. On a CPU, there is just one turn."""
        sink = ShardSink(self.folder, pickle.dumps(self.header), outcomes_only)
        turns: dict[str, list[Work]] = {}
        for name, ids in missing.items():
            plan = self._checks.plans[name]
            label = f"{self.recipe.env.id} {name}" if len(self.recipe.sources) > 1 else str(self.recipe.env.id)
            if outcomes_only:
                plan, label = plan.without_pictures(), f"{label}, without pictures"
            turns.setdefault(plan.code_on_the_device, []).append(Work(plan, ids, sink, label))
        for works in turns.values():
            self._wait_for_workers(runner)
            self._group = runner.start(works, self._devices)

    @property
    def has_ended(self) -> bool:
        """Whether the workers have left it, so that `finish` need not wait for them."""
        return self._group is None or self._group.is_over

    def finish(self, runner: Runner) -> StoredDataset:
        """Waits for the workers, checks their episodes, writes the manifest, and lets go of the folder."""
        with self._closing_on_error():
            dataset = self._finished or self._finish_collecting(runner)
        self.close()
        return dataset

    def close(self) -> None:
        """Lets go of the folder. A job that is cut short first writes its episodes into the manifest."""
        self.is_closed = True
        with self._resources:
            if self._is_collecting:
                self._is_collecting = False
                with suppress(RollpackError):  # The first failure is the one to report.
                    self.update_manifest()

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self.has_ended:  # Otherwise LocalJobs closes it, once the workers have saved their episodes.
                self.close()
            raise

    def _wait_for_workers(self, runner: Runner) -> None:
        group = self._group
        if group is None:
            return
        runner.wait(until=lambda: group.is_over)
        self._group = None
        if isinstance(group.failure, CollectionError):
            advice = "Finished episodes are kept, and the same command goes on from them."
            raise CollectionError(f"{group.failure}. {advice}")
        if group.failure:
            raise group.failure
        self.work_done += [work.progress for work in group.works]

    def _finish_collecting(self, runner: Runner) -> StoredDataset:
        self._wait_for_workers(runner)
        is_whole = self._part == WHOLE
        self._scanner.scan(Scrutiny.TABLES)
        if not is_whole and self.holdings().all_parts_have_ended(self._part.of):
            # Under a budget of steps, or with `keep`, the parts stop at different ids, so the last one fills the gaps.
            self._scanner.check_checksums()
            self.update_manifest()
            self._part = WHOLE
            self.start(runner)
            self._wait_for_workers(runner)
        # If the check is interrupted, the manifest still says "unfinished", so the next run makes up for it.
        self._is_collecting = False
        self._check_new_episodes()
        dataset = self.update_manifest()
        if self._part == WHOLE and not dataset.complete:
            self.holdings().require_attempts_to_suffice(dataset, self.folder)
        if is_whole and not dataset.complete:
            raise CollectionError(f"Shards in {self.folder} were lost or damaged during the run. Run it again.")
        return dataset

    def prepare_for_nodes(self) -> StoredDataset:
        """Refuses a folder that cannot grow before any job is queued. The nodes make their own checks too."""
        if self._earlier and self._earlier.header:
            with closing(Gpus(most=1)) as gpus:
                device = gpus.device_standing_in_for_nodes(self.recipe.run.device)
                with closing(CheckSequence(self.resolved, device)) as checks:
                    self._check_before_writing(checks, Scrutiny.CHECKSUMS)
        with claimed(self.resolved, self.folder):
            self._discard_fruitless_attempts(Scrutiny.CHECKSUMS)
            return self._record_budget(Scrutiny.CHECKSUMS)

    def already_finished(self) -> StoredDataset | None:
        """The dataset, if it is complete, sound and of this very budget, so that nothing needs to be written."""
        manifest = self._manifest
        if manifest is None or manifest.header.budgets != self.header.budgets:
            return None
        dataset = manifest.dataset(self.folder)
        if dataset is None or not dataset.complete or not (self.folder / files.RECIPE).exists():
            return None
        if set(files.shard_names(self.folder)) != manifest.shards.keys():
            return None
        try:
            for shard in dataset.shards:
                shard.check_checksum()
        except DamagedShardError:
            return None
        return None if self._needs_mending(dataset) else dataset

    def scan(self, scrutiny: Scrutiny) -> StoredDataset:
        """What the folder's sound shards hold now. It writes nothing."""
        self._examine_shards(scrutiny)
        return self._scanner.dataset()

    def _needs_mending(self, dataset: StoredDataset) -> bool:
        """Whether its recipe.toml or its copy of the weights is not as this job would write it."""
        for parts, content in self.resolved.policy_files.items():
            path = files.inside(self.folder, *parts)
            if path.parent.is_dir() and (not path.is_file() or path.read_bytes() != content):
                return True
        try:
            return bool(recipe_differences(Recipe.recorded(dataset.provenance), recipe_file.read(self.folder)))
        except InputError:
            return True

    def _check_before_writing(self, checks: CheckSequence, scrutiny: Scrutiny) -> None:
        if self._earlier and self._earlier.header:
            self._examine_shards(scrutiny)
        manifest = self._manifest
        was_interrupted = (
            manifest is not None and not manifest.complete and manifest.header.budgets == self.header.budgets
        )
        if was_interrupted or self.holdings().missing_ids():
            checks.before_collecting(self._scanner)

    def _check_new_episodes(self) -> None:
        if self.work_done:
            self._scanner.scan(Scrutiny.TABLES)
            self._checks.after_collecting(self._scanner, time.monotonic() - self._started_at)
            self._mark_if_not_reproducible(self._checks.cause)
        self._note_as_checked(self._checks.checked)

    def _note_as_checked(self, checked: CheckedIds) -> None:
        for name, ids in checked.items():
            self._checked.setdefault(name, set()).update(ids)

    def _mark_if_not_reproducible(self, new_cause: str | None) -> None:
        """Marks the dataset if there is a cause, which may be known from the manifest alone."""
        cause = self._manifest.not_reproducible if self._manifest and self._manifest.not_reproducible else new_cause
        if cause is None or self._scanner.marked_cause():
            return
        log.warning("The dataset is marked as not reproducible. %s", cause)
        cause = without_folders(cause)
        with self._shard_without_episodes(self.header.source_names[0]) as writer:
            writer.seal_mark(cause)
        self.update_manifest()

    @contextmanager
    def _shard_without_episodes(self, source: str) -> Iterator[ShardWriter]:
        try:
            yield ShardWriter(self.folder, self.header, source, "gzip", {})
        except OSError as error:
            raise CollectionError(f"Cannot write in {self.folder}: {error.strerror}.") from error

    def _discard_fruitless_attempts(self, scrutiny: Scrutiny) -> None:
        """Starts afresh with a source whose attempts have all failed, since its environment may have been mended.

        It has no stored episode by which a check could tell. The attempts stay until every part has added some.
        """
        self._examine_shards(scrutiny)
        if sum(each.is_at_work for each in announcements_in(self.folder)) == 1:
            for source in self.holdings().fruitless_sources(self._part.of):
                for name in self._scanner.shards_with_attempts_of(source):
                    files.shard_path(self.folder, name).unlink(missing_ok=True)
        self._scanner.forget_deleted_attempts()

    def _take_over_attempts(self) -> None:
        """Writes the outcomes that a copy takes from its original, unless the folder has them."""
        if not len(self.resolved.attempts):
            return
        holdings = self.holdings()
        for position, name in enumerate(self.header.source_names):
            own = self.resolved.attempts[self.resolved.attempts["source"] == position]
            with self._shard_without_episodes(name) as writer:
                for _, *outcome in own[~np.isin(own["id"], holdings.known_ids(position))].tolist():
                    writer.add_attempt(*outcome)
                writer.seal()

    def _record_budget(self, scrutiny: Scrutiny) -> StoredDataset:
        """Writes the new budget into the manifest, and sets damaged shards aside."""
        self._examine_shards(scrutiny)
        manifest = self._manifest
        before = manifest.dataset(self.folder) if manifest and manifest.header.budgets != self.header.budgets else None
        dataset = self.update_manifest()
        if before and len(dataset.episodes) < len(before.episodes):
            unread = len(self._scanner.distinct_episodes()) - len(dataset.episodes)
            log.warning("The budget is smaller than before. %d episodes stay on disk, unread until it grows.", unread)
        return dataset

    def update_manifest(self) -> StoredDataset:
        """Writes the manifest, and again if shards appear meanwhile, so that the last job to write has seen all."""
        self._scanner.scan(Scrutiny.TABLES)
        try:
            while True:
                self._scanner.set_aside_damaged()
                # Another run on this folder may have checked some episodes too.
                latest = read_manifest(self.folder)
                self._note_as_checked(latest.checked if latest else {})
                checked = {name: sorted(ids) for name, ids in sorted(self._checked.items()) if ids}
                dataset = replace(self._scanner.dataset(), checked=checked)
                write_manifest(self.folder, dataset)
                recipe_file.follow_manifest(self.folder)
                found_more = self._scanner.scan(Scrutiny.TABLES)
                if not found_more:
                    return dataset
        except OSError as error:
            raise CollectionError(
                f"Cannot write the manifest in {self.folder}: {error.strerror}. The shards are safe; run it again."
            ) from error

    def holdings(self) -> Holdings:
        return Holdings(self._scanner, self.resolved.plans)

    def _examine_shards(self, scrutiny: Scrutiny) -> None:
        if self._earlier and self._earlier.header and has_lost_manifest_or_index(self.folder, self._manifest):
            scrutiny = Scrutiny.CONTENT
        self._scanner.scan(scrutiny)

    def _warn_of_other_versions(self, dataset: StoredDataset) -> None:
        if not dataset.versions or dataset.complete:
            return
        now: dict[str, str] = {}
        for plan in self._checks.plans.values():
            now |= plan.versions_that_matter()
        changes = versions.changes(dataset.versions, now)
        if changes:
            log.warning(
                "Since this dataset began, %s. Its digest may differ from that of an uninterrupted run.",
                "; ".join(changes),
            )
