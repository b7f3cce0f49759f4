"""Custom models, run through the real Sample Factory."""

import warnings
from typing import Any

import torch

from rollpack.common import sample_factory
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.spaces import Arrays, Space
from rollpack.errors import blaming_input
from rollpack.policies.base import ActorRequest
from rollpack.policies.runtime.on_torch import Tensors, TorchNetwork, make_reproducible


def custom_network(
    saved_config: dict[str, Any], weights: Arrays, request: ActorRequest, seen_space: Space
) -> TorchNetwork:
    """Has the library build a custom model, and loads the weights.

    `seen_space` is the part of the observation that the model is given.
    """
    if request.device != "cpu":
        make_reproducible(request.tf32)
    config = sample_factory.full_config(saved_config)
    from sample_factory.algo.utils.rl_utils import prepare_and_normalize_obs
    from sample_factory.model.actor_critic import create_actor_critic
    from sample_factory.model.model_utils import get_rnn_size

    # A library that applies masks takes that key out of the space by itself.
    space = request.observation_space if sample_factory.masks_actions() else seen_space
    is_dict = isinstance(space, dict)
    with blaming_input("The weights do not fit the imported model and the environment"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The library uses torch.jit, which warns that it is deprecated.
            model = create_actor_critic(
                config, to_gymnasium(space if is_dict else {"obs": space}), to_gymnasium(request.action_space)
            )
        model.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    model.eval()
    model.model_to_device(torch.device(request.device))

    # The library's own `forward` also samples actions, and on NaN that raises without saying in which row. So unless
    # the model has replaced it, its three stages are called directly.
    stock_forward = type(model).forward.__module__.startswith("sample_factory.")

    def forward(inputs: Tensors) -> Tensors:
        observations = spaces.nest(seen_space, "observations", inputs)
        prepared = prepare_and_normalize_obs(model, observations if is_dict else {"obs": observations})
        if stock_forward:
            features, state = model.forward_core(model.forward_head(prepared), inputs["state"])
            result = model.forward_tail(features, values_only=False, sample_actions=False)
        else:
            result = model(prepared, inputs["state"])
            state = result["new_rnn_states"]
        outputs = {"parameters": result["action_logits"], "state": state}
        if "values" in request.extras:
            outputs["values"] = result["values"].reshape(-1)
        return outputs

    # A custom core may keep a state whatever use_rnn says, so one is always carried.
    return TorchNetwork(forward, get_rnn_size(config), request.device)
