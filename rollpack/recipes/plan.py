"""A plan says how to make any episode of one source: it puts a simulator, an actor and a recorder together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollpack.collectors.base import Collector
from rollpack.collectors.infos import InfoRules
from rollpack.collectors.recorder import Recorder
from rollpack.collectors.rollout import Rollout
from rollpack.collectors.seeds import EpisodeStart, Seeds
from rollpack.collectors.settings import RecordSettings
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
from rollpack.recipes.schema import Recipe, Source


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

    @property
    def is_known_to_repeat(self) -> bool:
        """Whether its episodes run only code that rollpack vouches for."""
        return self.collector.known_to_repeat and not self.recipe.imports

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
        return self.collector.indifferent_to if self.source.portable else frozenset()

    def versions_that_matter(self) -> dict[str, str]:
        return {key: value for key, value in self.versions().items() if key not in self.indifferent_to}

    @property
    def lanes(self) -> int:
        return self.recipe.run.lanes or self.collector.lanes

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
        return Rollout(simulator, actor, recorder, self.recipe.env.max_episode_steps, trace)

    def make_here(self, episode_ids: Sequence[int]) -> Iterator[EncodedEpisode]:
        """Makes episodes in this process, and yields them as they finish.

        No lane runs a second episode, so each starts from a new environment even where workers would reuse one.
        """
        for first in range(0, len(episode_ids), self.lanes):
            ids = episode_ids[first : first + self.lanes]
            with closing(self.rollout(Trace.for_lanes(len(ids)))) as rollout:
                for finished in rollout.play(map(self.start_of, ids)):
                    yield from finished


@dataclass(frozen=True)
class PolicyPlan(Plan):
    """Makes new episodes, with a policy."""

    policy: Policy
    uses_the_device: bool = False  # The policy is a network that a GPU can run.

    @property
    def is_known_to_repeat(self) -> bool:
        return super().is_known_to_repeat and not references.is_code(str(self.source.policy))

    @property
    def code_on_the_device(self) -> str:
        return policy_code(self.source) if isinstance(self.policy, ServedPolicy) else ""

    def on(self, device: Device) -> "PolicyPlan":
        if device == CPU or not self.uses_the_device or isinstance(self.policy, ServedPolicy):
            return replace(self, device=device)
        return replace(self, device=device, policy=served(self.policy, self.recipe, self.source))

    def actor(self, simulator: Simulator, lanes: int) -> Actor:
        request = replace(
            actor_request(self.source, self.recipe.record, self.collector, self.device),
            lanes=lanes,
            copy_for_each_episode=self.copy_policy,
            environment=simulator.environment,
        )
        return self.collector.actor(self.policy.actor(request), simulator)

    def _uncut_start_of(self, episode_id: int) -> EpisodeStart:
        return Seeds(self.recipe.seed, self.source_name).start_of(episode_id)

    def versions(self) -> dict[str, str]:
        libraries = [] if self.source.portable else self.policy.libraries(self.device.name)
        return super().versions() | versions.current(libraries, self.device)


def policy_code(source: Source) -> str:
    """Names a policy that is written in Python, with all that it is made from. It is empty for any other."""
    return repr((source.policy, source.kwargs, source.files)) if references.is_code(str(source.policy)) else ""


def served(policy: Policy, recipe: Recipe, source: Source) -> ServedPolicy:
    return ServedPolicy(policy, ServingTerms(recipe.imports, policy_code(source), recipe.run.timeout_seconds))


def actor_request(source: Source, record: RecordSettings, collector: Collector, device: Device = CPU) -> ActorRequest:
    """What a source asks of its policy, for one lane."""
    return ActorRequest(
        collector.layout.observation_space,
        collector.layout.action_space,
        exploration=source.exploration,
        extras=record.policy_extras,
        tile=source.tile,
        device=device.name,
        server_address=device.server_address,
        tf32=source.tf32,
        portable=bool(source.portable),
        outputs=source.outputs,
        output_names=tuple(source.output_names or ()),
        chunk=source.chunk,
        frame_stack=collector.env.frame_stack or 0,
        has_action_masks=collector.has_action_masks,
    )
