"""How an agent acts on its network's outputs. Workers import this module, so it must not import torch."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from rollpack.policies.acting.network_actor import NetworkActor, mask_from_the_environment
from rollpack.policies.base import ActorRequest, BatchFunction, TrainingEnv
from rollpack.policies.runtime import engines
from rollpack.policies.runtime.graph import Graph


class AgentKind(Enum):
    """What an agent's network gives, which depends on its algorithm."""

    ACTOR_CRITIC = auto()  # PPO, A2C, TRPO, RecurrentPPO and MaskablePPO are of this kind.
    SQUASHED_ACTOR = auto()  # SAC, TQC and CrossQ are of this kind.
    DETERMINISTIC_ACTOR = auto()  # TD3, DDPG and ARS are of this kind.
    Q_NETWORK = auto()  # DQN and QR-DQN are of this kind.


class WayOfActing(NamedTuple):
    """How an agent turns its network's outputs into actions, as the library's `predict` does."""

    kind: AgentKind
    is_maskable: bool
    squashed: bool
    final_exploration_rate: float

    def actor(self, network: BatchFunction, request: ActorRequest) -> NetworkActor:
        exploration = request.exploration
        if self.kind is AgentKind.DETERMINISTIC_ACTOR:
            exploration = replace(exploration, deterministic=True)
        elif self.kind is AgentKind.Q_NETWORK and not exploration.deterministic and exploration.temperature == 1:
            # The library's `predict` takes the best action, or a random one at the rate that training ended with.
            epsilon = exploration.epsilon or self.final_exploration_rate
            exploration = replace(exploration, deterministic=True, epsilon=epsilon)
        masks = mask_from_the_environment if self.is_maskable and request.has_action_masks else None
        return NetworkActor(network, replace(request, exploration=exploration), self.squashed, masks=masks)


@dataclass(frozen=True)
class AgentAsGraph:
    """An agent whose network has been translated for one environment and one choice of columns."""

    graph: Graph
    way_of_acting: WayOfActing
    training_env: TrainingEnv | None = None
    training_return = None

    def actor(self, request: ActorRequest) -> NetworkActor:
        return self.way_of_acting.actor(engines.network_for(self.graph, request), request)

    def libraries(self, device: str) -> list[str]:
        return ["stable-baselines3", engines.library_for(device)]
