"""Resolves a recipe into everything that a worker needs. Bad input is found here, before anything is written."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.collectors import collector_for
from rollpack.collectors.base import Collector, RecordSettings
from rollpack.collectors.infos import InfoRules
from rollpack.collectors.recorder import Recorder
from rollpack.collectors.rollout import Rollout
from rollpack.collectors.seeds import Seeds, Ticket
from rollpack.dataset.header import Header
from rollpack.dataset.table import Budget
from rollpack.dataset.writer import Recording
from rollpack.envs import names
from rollpack.envs.base import Simulator
from rollpack.envs.probes import Probed
from rollpack.errors import InputError
from rollpack.jobs import machine
from rollpack.jobs.deadline import START_UP_SECONDS, deadline
from rollpack.jobs.recipe import Recipe, Source
from rollpack.jobs.sources import Access, LoadedSource, expand_milestones, load_source
from rollpack.plugins import import_modules
from rollpack.policies.base import Actor, ActorRequest, Policy

log = logging.getLogger(__name__)

DEFAULT_EPISODES = 10


@dataclass(frozen=True)
class Assignment(ABC):
    """One source of a job: what is sent to a worker."""

    recipe: Recipe
    header: Header
    collector: Collector
    name: str

    @property
    def budget(self) -> Budget:
        return self.recipe.sources[self.name].budget

    def lanes(self, device: str) -> int:
        # A GPU is better off with whole tiles; a CPU with simulators that stay in its cache.
        tile = self.recipe.sources[self.name].tile or 1
        return self.recipe.run.lanes or (self.collector.lanes if device == "cpu" else max(self.collector.lanes, tile))

    def rollout(self, trace: np.ndarray, device: str) -> Rollout:
        recipe, layout, lanes = self.recipe, self.header.layout, len(trace) - 1
        simulator: Any = self.collector.simulator(lanes)
        actor = self.actor(simulator, lanes, device)
        simulator = Probed(simulator, self.collector.probes) if self.collector.probes else simulator
        info_rules = InfoRules.of(recipe.record.infos, layout, recipe.record.float_dtype)
        recorder = Recorder(layout, lanes, recipe.run.compression, info_rules)
        return Rollout(simulator, actor, recorder, recipe.env.max_episode_steps, trace)

    def versions(self, device: str) -> dict[str, str]:
        return machine.versions(self.collector.libraries, device) | self.collector.assets

    @abstractmethod
    def actor(self, simulator: Simulator, lanes: int, device: str) -> Actor: ...

    @abstractmethod
    def ticket(self, episode_id: int) -> Ticket: ...

    def objection(self, episode: Recording) -> str | None:
        """Why a finished episode must not be stored, if there is a reason."""
        return None


@dataclass(frozen=True)
class PolicyAssignment(Assignment):
    policy: Policy

    def versions(self, device: str) -> dict[str, str]:
        return super().versions(device) | machine.versions(self.policy.libraries(device), device)

    def actor(self, simulator: Simulator, lanes: int, device: str) -> Actor:
        request = _request(self.recipe.sources[self.name], self.recipe.record, self.collector)
        return self.collector.actor(self.policy.actor(replace(request, lanes=lanes, device=device)), simulator)

    def ticket(self, episode_id: int) -> Ticket:
        return Seeds(self.recipe.seed, self.name).ticket(episode_id)


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with every default filled in and every checkpoint pinned
    header: Header
    collector: Collector
    sources: dict[str, LoadedSource]

    def assignment(self, name: str) -> Assignment:
        return PolicyAssignment(self.recipe, self.header, self.collector, name, self.sources[name].policy)

    def keep_policies(self, folder: Path) -> None:
        for source in self.sources.values():
            source.keep_in(folder)


def resolve(recipe: Recipe, recorded: Recipe | None = None, access: Access | None = None) -> Job:
    """`recorded` is the recipe of the dataset being resumed."""
    recipe = _with_module_in_imports(recipe)
    import_modules(recipe.imports)
    earlier = recorded.sources if recorded else {}
    loaded: dict[str, LoadedSource] = {}
    for name, source in recipe.sources.items():
        for member, wanted in expand_milestones(name, source, earlier).items():
            if member in loaded:
                raise InputError(f"Two sources are called {member}. Rename one.")
            before = earlier.get(member)
            loaded[member] = load_source(_with_budget(wanted, before), before, access or Access())
    with deadline(max(recipe.run.timeout_seconds, START_UP_SECONDS)):
        collector = collector_for(recipe.env, recipe.record, _training_defaults(recipe, loaded))

    layouts = []
    for name, each in loaded.items():
        same_weights = name in earlier and earlier[name].checkpoint_sha256 == each.source.checkpoint_sha256
        tile = each.source.tile or (earlier[name].tile if same_weights else None)
        actor = each.policy.actor(replace(_request(each.source, recipe.record, collector), tile=tile))
        each.source = each.source.model_copy(update={"tile": actor.tile})
        layouts.append(replace(collector.layout, columns=collector.layout.columns | actor.columns))
    if any(layout != layouts[0] for layout in layouts):
        raise InputError("The sources' recurrent states differ in size, so record.rnn_state must be off.")

    if not recorded and not all(source.episodes or source.steps for source in recipe.sources.values()):
        log.warning("Neither --episodes nor --steps was given, so %d episodes are collected.", DEFAULT_EPISODES)

    sources = {name: loaded[name].source for name in sorted(loaded)}
    resolved = recipe.model_copy(update={"env": collector.env, "sources": sources})
    return Job(resolved, Header(resolved.identity_hash(), resolved.document(), layouts[0]), collector, loaded)


def _with_module_in_imports(recipe: Recipe) -> Recipe:
    """Gymnasium's MODULE:ID, spelt so that the recorded recipe still names the module."""
    module, _, name = (recipe.env.id or "").rpartition(":")
    if not module:
        return recipe
    imports = list(dict.fromkeys([*recipe.imports, module]))
    return recipe.model_copy(update={"imports": imports, "env": recipe.env.model_copy(update={"id": name})})


def _request(source: Source, record: RecordSettings, collector: Collector) -> ActorRequest:
    spaces = collector.layout.observation_space, collector.layout.action_space
    return ActorRequest(*spaces, source.exploration, record.policy_extras, source.tile, tf32=source.tf32)


def _with_budget(source: Source, recorded: Source | None) -> Source:
    if source.episodes or source.steps:
        return source
    if recorded:
        return source.model_copy(update=recorded.budget._asdict())
    return source.model_copy(update={"episodes": DEFAULT_EPISODES})


def _task(name: Any) -> str:
    return names.mujoco_id(str(name)) or names.atari_rom(str(name)) or str(name)


def _training_defaults(recipe: Recipe, loaded: dict[str, LoadedSource]) -> dict[str, Any]:
    """What the policies were trained with. They share one environment, so they must agree."""
    trained = {name: each.policy.trained_on for name, each in loaded.items() if each.policy.trained_on}
    first_name, first = next(iter(trained.items()), ("", {}))
    env_id = recipe.env.id or first.get("id", "")
    keys = ["id"] * (not recipe.env.id) + ["pipeline", "frame_skip", "frame_stack"] * bool(names.atari_rom(str(env_id)))
    for name, other in trained.items():
        for key in keys:
            if _task(other.get(key)) != _task(first.get(key)):
                raise InputError(
                    f"Sources {first_name} and {name} were trained with different env.{key} ({first.get(key)} and "
                    f"{other.get(key)}), so they cannot share a dataset. Collect them separately."
                )
        if "id" in other and _task(other["id"]).partition("-v")[0] != _task(env_id).partition("-v")[0]:
            log.warning("The policy was trained on %s, and will run on %s.", other["id"], env_id)
    return first
