"""A plan says how to make any episode of one source: it puts a simulator, an actor and a recorder together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rollpack.collectors.base import Collector, goes_in_rounds
from rollpack.collectors.infos import InfoRules
from rollpack.collectors.recorder import Recorder
from rollpack.collectors.rollout import Rollout
from rollpack.collectors.rounds import RolloutInRounds
from rollpack.collectors.seeds import EpisodeStart, Seeds
from rollpack.collectors.settings import RecordSettings
from rollpack.collectors.teaching import TaughtActor
from rollpack.collectors.trace import Trace
from rollpack.common import versions
from rollpack.common.device import CPU, Device
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.envs.base import Simulator
from rollpack.envs.probes import ProbedSimulator
from rollpack.policies import references
from rollpack.policies.base import Actor, ActorRequest, Policy
from rollpack.policies.served.client import ServedPolicy
from rollpack.policies.served.messages import ServingTerms
from rollpack.recipes.schema import Recipe
from rollpack.recipes.source_keys import Limits, PolicyKeys, Source

# Where lanes are served one by one, more of them would gain little, and would keep more episodes unsaved.
_MOST_LANES_IN_TURNS = 32


@dataclass(frozen=True)
class Plan(ABC):
    """Can make any episode of one source, given its id. It is pickled and sent to each worker."""

    recipe: Recipe
    source_name: str
    layout: Layout
    collector: Collector
    copy_policy: bool = field(default=False, kw_only=True)  # Each episode gets a copy of a policy written in Python.
    device: Device = field(default=CPU, kw_only=True)
    cut_after: Mapping[int, int] = field(default_factory=dict, kw_only=True)  # A check cuts these ids at these steps.

    @abstractmethod
    def actor(self, simulator: Simulator, lanes: int) -> Actor: ...

    @abstractmethod
    def _uncut_start_of(self, episode_id: int) -> EpisodeStart: ...

    def start_of(self, episode_id: int) -> EpisodeStart:
        start, cut = self._uncut_start_of(episode_id), self.cut_after.get(episode_id)
        return start._replace(max_steps=min(start.max_steps or cut, cut)) if cut else start

    @property
    def source(self) -> Source:
        return self.recipe.sources[self.source_name]

    @property
    def budget(self) -> Budget:
        return self.source.budget

    @cached_property
    def limits(self) -> Limits | None:
        """What a finished episode must be like to be kept, or None if every one is."""
        return None

    def keeps(self, episode: EncodedEpisode) -> bool:
        return self.limits is None or self.limits.are_met_by(episode)

    def without_pictures(self) -> "Plan":
        """A plan of the same episodes that draws nothing, for where only their outcomes matter."""
        return replace(self, layout=self.layout.without(self.layout.pixel_paths))

    @property
    def is_known_to_repeat(self) -> bool:
        """Whether its episodes run only code that rollpack vouches for."""
        return self.collector.known_to_repeat and not self.recipe.imports

    @property
    def is_served(self) -> bool:
        """Whether its steps wait for an inference process."""
        return False

    @property
    def code_on_the_device(self) -> str:
        """Names its code that a GPU runs. Sources can share an inference process only if this is the same."""
        return ""

    def on(self, device: Device) -> "Plan":
        return replace(self, device=device)

    def name_of(self, episode_id: int) -> str:
        """What messages call an episode."""
        return f"episode {episode_id}"

    def restore(self, episode: EncodedEpisode) -> None:
        """Gives a finished episode whatever it has that the rollout cannot know."""
        return None

    def fault_of(self, episode: EncodedEpisode) -> str | None:
        """Why a finished episode must not be stored, if there is a reason."""
        return None

    def versions(self) -> dict[str, str]:
        return versions.current(self.collector.libraries, self.device) | self.collector.assets

    @property
    def indifferent_to(self) -> frozenset[str]:
        """The entries of `versions` that cannot change its episodes."""
        return self.collector.indifferent_to if self.source.is_portable else frozenset()

    def versions_that_matter(self) -> dict[str, str]:
        return {key: value for key, value in self.versions().items() if key not in self.indifferent_to}

    @property
    def lanes(self) -> int:
        if self.collector.vector:
            return self.collector.vector.size
        usual = self.collector.lanes
        return self.recipe.run.lanes or (min(usual, _MOST_LANES_IN_TURNS) if self._serves_lanes_in_turns else usual)

    @property
    def _serves_lanes_in_turns(self) -> bool:
        """Pictures are drawn for one lane at a time."""
        return bool(self.layout.pixel_paths)

    def simulator(self, lanes: int) -> Simulator:
        return self.collector.simulator(lanes)

    def rollout(
        self,
        trace: Trace,
        spool_folder: Path | None = None,
        wrap: Callable[[Simulator], Simulator] | None = None,
    ) -> Rollout:
        """The loop that makes its episodes, with as many lanes as the trace has.

        Large episodes wait in `spool_folder`, or else in the temporary folder. `wrap` is applied to the simulator.
        """
        lanes = len(trace.episode_ids)
        simulator = self.simulator(lanes)
        actor = self.actor(simulator, lanes)
        probes = {path: probe for path, probe in self.collector.probes.items() if path in self.layout.columns}
        if probes:
            simulator = ProbedSimulator(simulator, probes)
        if wrap:
            simulator = wrap(simulator)
        info_rules = InfoRules.of(self.recipe.record, self.layout)
        is_replay = not isinstance(self, PolicyPlan)
        recorder = Recorder(self.layout, lanes, self.recipe.run.compression, info_rules, spool_folder, is_replay)
        chunk = 1 if is_replay else self.source.chunk or 1
        instruction = self.recipe.env.instruction or self.collector.instruction
        loop = RolloutInRounds if goes_in_rounds(self.collector) else Rollout
        return loop(simulator, actor, recorder, self.recipe.env.max_episode_steps, trace, chunk, instruction)

    def make_here(self, episode_ids: Sequence[int]) -> Iterator[EncodedEpisode]:
        """Makes episodes in this process, and yields them as they finish.

        No lane runs a second episode, so each starts from a new environment even where workers would reuse one.
        """
        for first in range(0, len(episode_ids), self.lanes):
            ids = episode_ids[first : first + self.lanes]
            with closing(self.rollout(Trace.for_lanes(len(ids)))) as rollout:
                for finished in rollout.play(map(self.start_of, ids)):
                    yield from finished


class FittedPolicy(NamedTuple):
    """A policy that has been found to fit the environment."""

    policy: Policy
    uses_the_device: bool = False  # It is a network that a GPU can run.


@dataclass(frozen=True)
class PolicyPlan(Plan):
    """Makes new episodes, with a policy."""

    policies: Sequence[FittedPolicy]  # There is one for each of `Source.policies`: its own, and then any teacher.

    @cached_property
    def limits(self) -> Limits | None:
        return self.source.limits

    @property
    def _serves_lanes_in_turns(self) -> bool:
        """A policy in Python that acts for one lane at a time may be slow, and each lane may hold a copy of it."""
        in_turns = any(keys.tile == 1 and references.is_code(str(keys.policy)) for keys in self.source.policies)
        return in_turns or super()._serves_lanes_in_turns

    @property
    def is_known_to_repeat(self) -> bool:
        return super().is_known_to_repeat and not self.source.runs_users_code

    @property
    def is_served(self) -> bool:
        return any(isinstance(policy, ServedPolicy) for policy, _ in self.policies)

    @property
    def code_on_the_device(self) -> str:
        return policy_code(self.source.policies) if self.is_served else ""

    def on(self, device: Device) -> "PolicyPlan":
        def placed(fitted: FittedPolicy) -> FittedPolicy:
            if device == CPU or not fitted.uses_the_device or isinstance(fitted.policy, ServedPolicy):
                return fitted
            return fitted._replace(policy=served(fitted.policy, self.recipe, self.source.policies))

        return replace(self, device=device, policies=list(map(placed, self.policies)))

    def actor(self, simulator: Simulator, lanes: int) -> Actor:
        actors = []
        for keys, (policy, _) in zip(self.source.policies, self.policies, strict=True):
            request = replace(
                actor_request(keys, self.recipe.record, self.collector, self.device),
                lanes=lanes,
                copy_for_each_episode=self.copy_policy,
                environment=simulator.environment,
            )
            actors.append(self.collector.actor(policy.actor(request), simulator))
        if self.source.teacher is None:
            return actors[0]
        return TaughtActor(actors[0], actors[1], self.source.teacher_share or 0, self.layout, lanes)

    def _uncut_start_of(self, episode_id: int) -> EpisodeStart:
        return self._seeds.start_of(episode_id)

    @cached_property
    def _seeds(self) -> Seeds:
        return Seeds(self.recipe.seed, self.source_name)

    def versions(self) -> dict[str, str]:
        libraries = []
        for keys, (policy, _) in zip(self.source.policies, self.policies, strict=True):
            libraries += [] if keys.portable else policy.libraries(self.device.name)
        return super().versions() | versions.current(libraries, self.device)


def policy_code(policies: Sequence[PolicyKeys]) -> str:
    """Names those of the policies that are written in Python, with all that they are made from. It may be empty."""
    in_python = [keys for keys in policies if references.is_code(str(keys.policy))]
    return "".join(repr((keys.policy, keys.kwargs, keys.files)) for keys in in_python)


def served(policy: Policy, recipe: Recipe, together: Sequence[PolicyKeys]) -> ServedPolicy:
    """A policy as an inference process runs it. `together` has the keys of all that take turns there, step by step."""
    return ServedPolicy(policy, ServingTerms(recipe.imports, policy_code(together), recipe.run.timeout_seconds))


def actor_request(keys: PolicyKeys, record: RecordSettings, collector: Collector, device: Device = CPU) -> ActorRequest:
    """What a recipe asks of one policy, for one lane. Of a teacher, only the actions are recorded."""
    return ActorRequest(
        collector.layout.observation_space,
        collector.layout.action_space,
        exploration=keys.exploration,
        extras=record.policy_extras if isinstance(keys, Source) else frozenset(),
        tile=keys.tile,
        device=device.name,
        server_address=device.server_address,
        tf32=keys.tf32,
        portable=bool(keys.portable),
        outputs=keys.outputs,
        output_names=tuple(keys.output_names or ()),
        chunk=keys.chunk,
        frame_stack=collector.env.frame_stack or 0,
        has_action_masks=collector.has_action_masks,
    )
