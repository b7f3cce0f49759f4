"""Builds an agent's network, behind the wrappers that it was trained with. Their memory is part of its state."""

import math
from typing import TYPE_CHECKING, Any, cast

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from rollpack.dataset import spaces
from rollpack.dataset.gym_spaces import to_gymnasium
from rollpack.dataset.spaces import Spec
from rollpack.errors import InputError, one_line, require
from rollpack.policies.base import ActorRequest
from rollpack.policies.sb3.zoo import Wrappers
from rollpack.policies.torch_network import Tensors, TorchNetwork, make_reproducible

if TYPE_CHECKING:
    from rollpack.policies.sb3.policy import Sb3Policy

_DEFAULT_HORIZON = 1000  # TimeFeatureWrapper's


class _Input:
    """One array of the observation: time feature, normaliser, frame stack, then channels first."""

    def __init__(self, key: str | None, spec: Spec, wrappers: Wrappers, horizon: int, stack: int, device: str) -> None:
        self.space = cast(Any, to_gymnasium(spec))
        self._horizon = horizon if wrappers.time_feature and key in (None, "observation") else 0
        self._statistics, self._stack, self._channels_last = None, stack, False
        self.state_size = 0
        if spec.kind != "Box":
            return
        shape = [*spec.shape[:-1], spec.shape[-1] + bool(self._horizon)]
        if statistics := wrappers.statistics.get(key):
            fits = list(statistics.mean.shape) == shape
            require(
                fits,
                f"The normaliser is for observations of shape {list(statistics.mean.shape)}, not {shape}. Check --env",
            )
            self._statistics = [torch.tensor(each, dtype=torch.float64, device=device) for each in statistics]
        image = is_image_space(self.space)
        self._channels_last = image and not is_image_space_channels_first(self.space)
        self._axis = 1 if image and not self._channels_last else len(shape)
        self._history_shape = list(shape)
        self._history_shape[self._axis - 1] *= stack - 1
        self.state_size = bool(self._horizon) + math.prod(self._history_shape)
        shape[self._axis - 1] *= stack
        shape = [shape[-1], *shape[:-1]] if self._channels_last else shape
        if image and not statistics:
            self.space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        else:
            self.space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float32)

    def __call__(self, value: torch.Tensor, state: torch.Tensor, kept: list[torch.Tensor]) -> torch.Tensor:
        if self._horizon:
            steps, state = state[:, :1], state[:, 1:]
            value = torch.cat([value.double(), 1 - steps.double() / self._horizon], dim=1)
            kept.append(steps + 1)
        if self._statistics:
            mean, deviation, clip = self._statistics
            value = ((value - mean) / deviation).clamp(-clip, clip)
        if self._stack > 1 and self.state_size:
            width = value.shape[self._axis]
            value = torch.cat([state.reshape(-1, *self._history_shape), value.float()], dim=self._axis)
            kept.append(value.narrow(self._axis, width, value.shape[self._axis] - width).flatten(1))
        return value.permute(0, 3, 1, 2) if self._channels_last else value


class Agent:
    def __init__(self, saved: "Sb3Policy", request: ActorRequest) -> None:
        self._request, space = request, request.observation_space
        specs: dict[Any, Any] = dict(space) if isinstance(space, dict) else {None: space}
        flat = all(isinstance(each, Spec) for each in (*specs.values(), request.action_space))
        require(flat, "Stable-Baselines3 takes neither Tuple spaces nor nested Dicts. Check --env")
        registered = gymnasium.registry.get(saved.env_id or "")
        horizon = (registered and registered.max_episode_steps) or _DEFAULT_HORIZON
        # rollpack's Atari environment stacks frames itself.
        stack = (
            1
            if getattr(space, "shape", None) == saved.observation_shape and None in specs
            else saved.wrappers.frame_stack
        )
        self._inputs = {
            key: _Input(key, spec, saved.wrappers, horizon, stack, request.device) for key, spec in specs.items()
        }
        seen = {key: each.space for key, each in self._inputs.items()}
        seen_space = seen[None] if None in seen else gymnasium.spaces.Dict(list(seen.items()))
        require(
            seen_space.shape == saved.observation_shape,
            f"The agent takes observations of shape {saved.observation_shape}, and this environment gives "
            f"{seen_space.shape}. Check --env, and that the Zoo's config.yml is in place",
        )
        if request.device != "cpu":
            make_reproducible(request.tf32)
        try:
            self._policy: Any = _build(saved, seen_space, to_gymnasium(request.action_space)).to(request.device)
        except Exception as error:
            raise InputError(
                f"The weights do not fit the agent's settings and the environment: {one_line(error)}"
            ) from error

        policy = self._policy
        self._lstm = getattr(policy, "lstm_actor", None)
        if isinstance(policy, ActorCriticPolicy):
            self.family = "actor-critic"
        elif hasattr(policy, "actor"):
            self.family = "soft" if hasattr(policy.actor, "get_action_dist_params") else "deterministic"
        else:
            self.family = "q"
        self.squashed = self.family != "deterministic" and policy.squash_output
        has_values = self.family == "q" or (self.family == "actor-critic" and self._lstm is None)
        require(has_values or "values" not in request.extras, "record.values is not available for this kind of agent")

    def network(self) -> TorchNetwork:
        return TorchNetwork(self._forward, sum(self._state_sizes()), self._request.device)

    def _state_sizes(self) -> list[int]:
        recurrent = 2 * self._lstm.num_layers * self._lstm.hidden_size if self._lstm else 0
        return [*(each.state_size for each in self._inputs.values()), recurrent]

    def _forward(self, inputs: Tensors) -> Tensors:
        raw = spaces.nest(self._request.observation_space, "observations", inputs)
        first = next(iter(inputs.values()))
        *histories, memory = inputs.get("state", first.new_zeros(len(first), 0)).split(self._state_sizes(), dim=1)
        kept: list[torch.Tensor] = []
        seen = {
            key: prepare(raw if key is None else raw[key], history, kept)
            for (key, prepare), history in zip(self._inputs.items(), histories, strict=True)
        }
        observations, policy = seen.get(None, seen), self._policy
        if self.family == "actor-critic":
            outputs = self._actor_critic(observations, memory, kept)
        elif self.family == "soft":
            means, log_deviations, extra = policy.actor.get_action_dist_params(observations)
            if extra:
                log_deviations = _sde_log_deviations(policy.actor, extra["latent_sde"])
            outputs = {"parameters": torch.cat([means, log_deviations], dim=1)}
        elif self.family == "deterministic":
            low, high = (
                first.new_tensor(each.ravel(), dtype=torch.float32)
                for each in (policy.action_space.low, policy.action_space.high)
            )
            actions = low + 0.5 * (policy.actor(observations) + 1) * (high - low)
            outputs = {"parameters": torch.cat([actions, torch.zeros_like(actions)], dim=1)}
        else:
            q = (
                policy.q_net(observations)
                if hasattr(policy, "q_net")
                else policy.quantile_net(observations).mean(dim=1)
            )
            outputs = {"parameters": q} | ({"values": q.amax(dim=1)} if "values" in self._request.extras else {})
        return outputs | ({"state": torch.cat(kept, dim=1)} if kept else {})

    def _actor_critic(self, observations: Any, memory: torch.Tensor, kept: list[torch.Tensor]) -> Tensors:
        policy = self._policy
        features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
        if self._lstm:
            hidden, cell = memory.reshape(len(memory), 2, self._lstm.num_layers, -1).permute(1, 2, 0, 3).contiguous()
            sequence, state = self._lstm(features[None], (hidden, cell))
            features = sequence[0]
            kept.append(torch.stack(state).permute(2, 0, 1, 3).flatten(1))
        latent = policy.mlp_extractor.forward_actor(features)
        parameters = policy.action_net(latent)
        if isinstance(policy.action_space, gymnasium.spaces.Box):
            log_deviations = _sde_log_deviations(policy, latent) if policy.use_sde else policy.log_std
            parameters = torch.cat([parameters, log_deviations.expand_as(parameters)], dim=1)
        elif isinstance(policy.action_space, gymnasium.spaces.MultiBinary):
            parameters = torch.stack([torch.zeros_like(parameters), parameters], dim=2).flatten(1)
        values = {"values": policy.predict_values(observations)[:, 0]} if "values" in self._request.extras else {}
        return {"parameters": parameters, **values}


def _sde_log_deviations(actor: Any, latent: torch.Tensor) -> torch.Tensor:
    """Of state-dependent exploration, were its noise drawn anew at every step."""
    distribution = actor.action_dist
    return 0.5 * torch.log(latent**2 @ distribution.get_std(actor.log_std) ** 2 + distribution.epsilon)


def _build(saved: "Sb3Policy", observation_space: Any, action_space: Any) -> Any:
    options, weights = dict(saved.options), {key: torch.tensor(array) for key, array in saved.weights.items()}
    actor_critic = issubclass(saved.policy_class, ActorCriticPolicy)
    if actor_critic:
        options |= {"use_sde": saved.use_sde, "ortho_init": False}
        weights = _upgraded(options, weights)
    # An optimiser is of no use here, and making a real one imports half of torch.
    with torch.random.fork_rng(devices=[]):
        policy = saved.policy_class(
            observation_space, action_space, lambda _: 0.0, optimizer_class=lambda *_, **__: None, **options
        )
    # Critics and target networks have changed between versions of the library, and play no part in acting.
    prefix = "" if actor_critic else next(name for name in ("actor", "q_net", "quantile_net") if hasattr(policy, name))
    own = {
        key.removeprefix(f"{prefix}."): each
        for key, each in weights.items()
        if not prefix or key.startswith(f"{prefix}.")
    }
    policy.get_submodule(prefix).load_state_dict(own)
    policy.set_training_mode(False)
    return policy


def _upgraded(options: dict[str, Any], weights: Tensors) -> Tensors:
    """Version 1 had one features extractor, and could share layers between actor and critic."""
    shared = [key for key in weights if key.startswith("mlp_extractor.shared_net.")]
    layers = options.get("net_arch")
    if isinstance(layers, list) and (shared or any(isinstance(each, dict) for each in layers)):
        common, apart = (
            [each for each in layers if isinstance(each, int)],
            layers[-1] if isinstance(layers[-1], dict) else {},
        )
        options["net_arch"] = {side: common + apart.get(side, []) for side in ("pi", "vf")}
    upgraded: Tensors = {}
    for key, tensor in weights.items():
        parts = key.split(".")
        if key in shared:
            upgraded |= {key.replace("shared_net", side): tensor for side in ("policy_net", "value_net")}
        elif parts[0] == "mlp_extractor" and shared:  # each shared layer had two entries, and takes two places
            upgraded[".".join([*parts[:2], str(int(parts[2]) + len(shared)), *parts[3:]])] = tensor
        else:
            upgraded[key] = tensor
        if parts[0] == "features_extractor":
            upgraded |= {side + key: weights.get(side + key, tensor) for side in ("pi_", "vf_")}
    return upgraded
