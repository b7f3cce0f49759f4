"""Has the library build an agent's policy, and runs that from observations to the parameters of a distribution."""

import math
import re
from typing import Any

import gymnasium
import torch
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel

from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.errors import InputError, blaming_input, require
from rollpack.policies.base import ActorRequest
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.on_torch import Tensors, TorchNetwork, make_reproducible
from rollpack.policies.sb3.acting import AgentKind, WayOfActing
from rollpack.policies.sb3.agent_zip import AgentZip
from rollpack.policies.sb3.training_view import preprocessors_for, require_spaces_of_training
from rollpack.policies.sb3.translation import graph_of
from rollpack.policies.sb3.zoo import WHOLE_OBSERVATION, Wrappers

_GOAL_KEYS = ("observation", "desired_goal")

_SHARED_LAYERS = "mlp_extractor.shared_net."


class AgentNetwork:
    """An agent's forward pass, from the environment's observations to the parameters of a distribution.

    Its state is that of each preprocessor in turn, and then the LSTM's if there is one.
    """

    def __init__(self, agent: AgentZip, wrappers: Wrappers, env_id: str | None, request: ActorRequest) -> None:
        self._request = request
        self._preprocessors = preprocessors_for(agent, wrappers, env_id, request)
        self._joins_goal = agent.joins_goal and set(_GOAL_KEYS) <= self._preprocessors.keys()
        seen_space = self._seen_space()
        _require_same_shape(agent.observation_shape, seen_space.shape)
        for key, shape in agent.shapes_by_key.items():
            if key in self._preprocessors:
                _require_same_shape(shape, self._preprocessors[key].space.shape)
        require_spaces_of_training(agent, wrappers, request)
        if request.device != "cpu":
            make_reproducible(request.tf32)
        with blaming_input("The weights do not fit the agent's settings and the environment"):
            self._policy: Any = _build_policy(agent, seen_space, to_gymnasium(request.action_space)).to(request.device)

        self._lstm = getattr(self._policy, "lstm_actor", None)
        lstm_state_size = 2 * self._lstm.num_layers * self._lstm.hidden_size if self._lstm else 0
        self._state_sizes = [
            *(preprocessor.state_size for preprocessor in self._preprocessors.values()),
            lstm_state_size,
        ]
        self._kind = kind = _kind_of(self._policy)
        squashed = kind is not AgentKind.DETERMINISTIC_ACTOR and self._policy.squash_output
        self.way_of_acting = WayOfActing(kind, _is_maskable(agent.policy_class), squashed, agent.final_exploration_rate)
        require(
            request.has_action_masks or not (self.way_of_acting.is_maskable and agent.training_steps),
            "This agent was trained by MaskablePPO, and the environment has no method action_masks. Put the wrapper "
            "that gave it one in env.wrappers, such as sb3_contrib.common.wrappers:ActionMasker",
        )
        has_values = kind is AgentKind.Q_NETWORK or (kind is AgentKind.ACTOR_CRITIC and self._lstm is None)
        require(has_values or "values" not in request.extras, "record.values is not available for this kind of agent")

    def on_device(self) -> TorchNetwork:
        return TorchNetwork(self._forward, sum(self._state_sizes), self._request.device)

    def as_graph(self) -> Graph | None:
        """The network as a graph, or None if it cannot be translated. It must be on the CPU."""
        space, preprocessor = self._request.observation_space, self._preprocessors.get(WHOLE_OBSERVATION)
        if self._lstm or not isinstance(space, spaces.Spec) or not (preprocessor and preprocessor.changes_nothing):
            return None
        return graph_of(self._policy, space, "values" in self._request.extras)

    def _seen_space(self) -> Any:
        if WHOLE_OBSERVATION in self._preprocessors:
            return self._preprocessors[WHOLE_OBSERVATION].space
        if self._joins_goal:
            size = sum(self._preprocessors[key].space.shape[0] for key in _GOAL_KEYS)
            return gymnasium.spaces.Box(-math.inf, math.inf, (size,))
        return gymnasium.spaces.Dict(
            [(str(key), preprocessor.space) for key, preprocessor in self._preprocessors.items()]
        )

    def _forward(self, inputs: Tensors) -> Tensors:
        any_input = next(iter(inputs.values()))
        state = inputs.get("state", any_input.new_zeros(len(any_input), 0))
        *preprocessor_states, lstm_state = state.split(self._state_sizes, dim=1)
        raw = spaces.nest(self._request.observation_space, "observations", inputs)
        seen = {}
        next_state: list[torch.Tensor] = []
        for (key, preprocess), own_state in zip(self._preprocessors.items(), preprocessor_states, strict=True):
            seen[key], pieces = preprocess(raw if key is WHOLE_OBSERVATION else raw[key], own_state)
            next_state += pieces
        observations = seen.get(WHOLE_OBSERVATION, seen)
        if self._joins_goal:
            observations = torch.cat([seen[key].float() for key in _GOAL_KEYS], dim=1)

        if self._kind is AgentKind.ACTOR_CRITIC:
            outputs, pieces = self._actor_critic(observations, lstm_state)
            next_state += pieces
        elif self._kind is AgentKind.SQUASHED_ACTOR:
            outputs = self._squashed_actor(observations)
        elif self._kind is AgentKind.DETERMINISTIC_ACTOR:
            outputs = self._deterministic_actor(observations)
        else:
            outputs = self._q_network(observations)
        if next_state:
            outputs["state"] = torch.cat(next_state, dim=1)
        return outputs

    def _actor_critic(self, observations: Any, lstm_state: torch.Tensor) -> tuple[Tensors, list[torch.Tensor]]:
        policy = self._policy
        features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
        next_state = []
        if self._lstm:
            # The state is kept as (row, hidden or cell, layer, unit), and torch wants the row after the layer.
            by_row = lstm_state.reshape(len(lstm_state), 2, self._lstm.num_layers, -1)
            hidden, cell = by_row.permute(1, 2, 0, 3).contiguous()
            sequence, hidden_and_cell = self._lstm(features[None], (hidden, cell))
            features = sequence[0]
            next_state.append(torch.stack(hidden_and_cell).permute(2, 0, 1, 3).flatten(1))
        latent = policy.mlp_extractor.forward_actor(features)
        parameters = policy.action_net(latent)
        if isinstance(policy.action_space, gymnasium.spaces.Box):
            log_deviations = _sde_log_deviations(policy, latent) if policy.use_sde else policy.log_std
            parameters = torch.cat([parameters, log_deviations.expand_as(parameters)], dim=1)
        elif isinstance(policy.action_space, gymnasium.spaces.MultiBinary) and not self.way_of_acting.is_maskable:
            # The library has one logit for each bit. As a choice between 0 and 1, that is the logits 0 and it.
            parameters = torch.stack([torch.zeros_like(parameters), parameters], dim=2).flatten(1)
        outputs = {"parameters": parameters}
        if "values" in self._request.extras:
            outputs["values"] = policy.predict_values(observations)[:, 0]
        return outputs, next_state

    def _squashed_actor(self, observations: Any) -> Tensors:
        means, log_deviations, sde_inputs = self._policy.actor.get_action_dist_params(observations)
        if sde_inputs:
            log_deviations = _sde_log_deviations(self._policy.actor, sde_inputs["latent_sde"])
        return {"parameters": torch.cat([means, log_deviations], dim=1)}

    def _deterministic_actor(self, observations: Any) -> Tensors:
        """Gives actions as means, with output from -1 to 1 stretched over the space. The deviations are never used."""
        policy = self._policy
        if not _is_ars(type(policy)):
            actions = policy.actor(observations)
        else:
            actions = policy.action_net(policy.extract_features(observations, policy.features_extractor))
        if isinstance(policy.action_space, gymnasium.spaces.Discrete):
            return {"parameters": actions}  # They are scores, of which the best is taken.
        if policy.squash_output:
            low = actions.new_tensor(policy.action_space.low.ravel(), dtype=torch.float32)
            high = actions.new_tensor(policy.action_space.high.ravel(), dtype=torch.float32)
            actions = low + 0.5 * (actions + 1) * (high - low)
        return {"parameters": torch.cat([actions, torch.zeros_like(actions)], dim=1)}

    def _q_network(self, observations: Any) -> Tensors:
        if hasattr(self._policy, "q_net"):
            q_values = self._policy.q_net(observations)
        else:
            q_values = self._policy.quantile_net(observations).mean(dim=1)
        outputs = {"parameters": q_values}
        if "values" in self._request.extras:
            outputs["values"] = q_values.amax(dim=1)
        return outputs


def _require_same_shape(taken: tuple[int, ...] | None, given: tuple[int, ...] | None) -> None:
    if taken == given:
        return
    frames, remainder = divmod(math.prod(taken or ()), math.prod(given or ()))
    may_be_stacked = taken and given and frames > 1 and not remainder
    hint = f" If it was trained under VecFrameStack, set env.frame_stack={frames}." if may_be_stacked else ""
    raise InputError(
        f"The agent takes observations of shape {taken}, and this environment gives {given}. Check --env, and that "
        f"the Zoo's config.yml is in place.{hint}"
    )


def _kind_of(policy: Any) -> AgentKind:
    if _is_actor_critic(type(policy)):
        return AgentKind.ACTOR_CRITIC
    if _is_ars(type(policy)):
        return AgentKind.DETERMINISTIC_ACTOR
    if not hasattr(policy, "actor"):
        return AgentKind.Q_NETWORK
    if hasattr(policy.actor, "get_action_dist_params"):
        return AgentKind.SQUASHED_ACTOR
    return AgentKind.DETERMINISTIC_ACTOR


def _sde_log_deviations(actor: Any, latent: torch.Tensor) -> torch.Tensor:
    """The deviations of state-dependent exploration (gSDE), when its noise is drawn anew at every step."""
    distribution = actor.action_dist
    return 0.5 * torch.log(latent**2 @ distribution.get_std(actor.log_std) ** 2 + distribution.epsilon)


def _build_policy(agent: AgentZip, observation_space: Any, action_space: Any) -> Any:
    options = dict(agent.policy_options)
    weights = {key: torch.tensor(array) for key, array in agent.weights.items()}
    if issubclass(agent.policy_class, ActorCriticPolicy):
        options["use_sde"] = agent.use_sde
    if _is_actor_critic(agent.policy_class):
        options["ortho_init"] = False
        options |= _net_arch_of_version_2(options.get("net_arch"), weights)
        weights = _weights_of_version_2(weights)
    schedule = []
    if _is_ars(agent.policy_class):
        # Its first linear policies had a bare layer where there is now a list of them.
        weights = {re.sub(r"^action_net\.(?=\D)", "action_net.0.", key): tensor for key, tensor in weights.items()}
    else:
        # All other policies learn by gradients, and must be given a learning rate and an optimiser.
        schedule.append(_no_learning_rate)
        options["optimizer_class"] = _no_optimiser
    # Building draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        policy = agent.policy_class(observation_space, action_space, *schedule, **options)
    if _is_actor_critic(agent.policy_class) or _is_ars(agent.policy_class):
        policy.load_state_dict(weights)
    else:
        # Only the part that acts is loaded. Critics and target networks have changed between versions of the library.
        part = next(name for name in ("actor", "q_net", "quantile_net") if hasattr(policy, name))
        prefix = f"{part}."
        own = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
        policy.get_submodule(part).load_state_dict(own)
    policy.set_training_mode(False)
    return policy


def _is_ars(policy_class: type) -> bool:
    return _derives_from(policy_class, "ARSPolicy")


def _is_maskable(policy_class: type) -> bool:
    return _derives_from(policy_class, "MaskableActorCriticPolicy")


def _is_actor_critic(policy_class: type) -> bool:
    return issubclass(policy_class, ActorCriticPolicy) or _is_maskable(policy_class)


def _derives_from(policy_class: type, name: str) -> bool:
    """Whether a class has a base of this name. Going by name saves importing sb3-contrib for other agents."""
    return any(base.__name__ == name for base in policy_class.__mro__)


def _no_learning_rate(_progress: float) -> float:
    return 0.0


def _no_optimiser(*_arguments: Any, **_options: Any) -> None:
    """Takes the place of an optimiser, since making a real one imports much of torch."""


def _net_arch_of_version_2(layers: Any, weights: Tensors) -> dict[str, Any]:
    """The option `net_arch` as version 2 takes it, where it needs changing.

    Version 1 wrote [64, {"pi": [32]}] for a shared layer and then separate ones. Version 2 shares none.
    """
    if not isinstance(layers, list):
        return {}
    has_shared_weights = any(key.startswith(_SHARED_LAYERS) for key in weights)
    if not has_shared_weights and not any(isinstance(layer, dict) for layer in layers):
        return {}
    shared = [layer for layer in layers if isinstance(layer, int)]
    separate = layers[-1] if isinstance(layers[-1], dict) else {}
    return {"net_arch": {side: shared + separate.get(side, []) for side in ("pi", "vf")}}


def _weights_of_version_2(weights: Tensors) -> Tensors:
    """Gives the actor and the critic each a copy of what they shared in version 1: first layers, and features."""
    # A shared layer has two weights (weight and bias) and takes two places in a Sequential (linear and activation).
    shared_places = sum(key.startswith(_SHARED_LAYERS) for key in weights)
    upgraded: Tensors = {}
    for key, tensor in weights.items():
        if key.startswith(_SHARED_LAYERS):
            upgraded[key.replace("shared_net", "policy_net")] = tensor
            upgraded[key.replace("shared_net", "value_net")] = tensor
        elif key.startswith("mlp_extractor.") and shared_places:
            extractor, side, place, *rest = key.split(".")
            upgraded[".".join([extractor, side, str(int(place) + shared_places), *rest])] = tensor
        else:
            upgraded[key] = tensor
        if key.startswith("features_extractor."):
            for side in ("pi_", "vf_"):
                upgraded[side + key] = weights.get(side + key, tensor)
    return upgraded
