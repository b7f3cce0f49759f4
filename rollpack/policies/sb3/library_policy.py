"""Has the library build an agent's policy, and loads the saved weights into it."""

import re
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from rollpack.policies.runtime.on_torch import Tensors
from rollpack.policies.sb3.agent_zip import AgentZip

_SHARED_LAYERS = "mlp_extractor.shared_net."


def build_policy(agent: AgentZip, observation_space: Any, action_space: Any) -> Any:
    options = dict(agent.policy_options)
    weights = {key: torch.tensor(array) for key, array in agent.weights.items()}
    if issubclass(agent.policy_class, ActorCriticPolicy):
        options["use_sde"] = agent.use_sde
    if is_actor_critic(agent.policy_class):
        options["ortho_init"] = False
        options |= _net_arch_of_version_2(options.get("net_arch"), weights)
        weights = _weights_of_version_2(weights)
    schedule = []
    if is_ars(agent.policy_class):
        # Its first linear policies had a bare layer where there is now a list of them.
        weights = {re.sub(r"^action_net\.(?=\D)", "action_net.0.", key): tensor for key, tensor in weights.items()}
    else:
        # All other policies learn by gradients, and must be given a learning rate and an optimiser.
        schedule.append(_no_learning_rate)
        options["optimizer_class"] = _no_optimiser
    # Building draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        policy = agent.policy_class(observation_space, action_space, *schedule, **options)
    if is_actor_critic(agent.policy_class) or is_ars(agent.policy_class):
        policy.load_state_dict(weights)
    else:
        # Only the part that acts is loaded. Critics and target networks have changed between versions of the library.
        part = next(name for name in ("actor", "q_net", "quantile_net") if hasattr(policy, name))
        prefix = f"{part}."
        own = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
        policy.get_submodule(part).load_state_dict(own)
    policy.set_training_mode(False)
    return policy


def is_ars(policy_class: type) -> bool:
    return _derives_from(policy_class, "ARSPolicy")


def is_maskable(policy_class: type) -> bool:
    return _derives_from(policy_class, "MaskableActorCriticPolicy")


def is_actor_critic(policy_class: type) -> bool:
    return issubclass(policy_class, ActorCriticPolicy) or is_maskable(policy_class)


def _derives_from(policy_class: type, name: str) -> bool:
    """It goes by name, so that sb3-contrib is imported only for its own agents."""
    return any(base.__name__ == name for base in policy_class.__mro__)


def _no_learning_rate(_progress: float) -> float:
    return 0.0


def _no_optimiser(*_arguments: Any, **_options: Any) -> None:
    """An optimiser is of no use here, and making a real one imports much of torch."""


def _net_arch_of_version_2(layers: Any, weights: Tensors) -> dict[str, Any]:
    """Version 1 wrote [64, {"pi": [32]}] for a shared layer and then separate ones. Version 2 shares none."""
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
