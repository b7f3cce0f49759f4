"""Custom models, run through the real Sample Factory."""

import warnings
from typing import Any

import torch

from rollpack.dataset import spaces
from rollpack.dataset.gym_spaces import to_gymnasium
from rollpack.dataset.spaces import Arrays
from rollpack.errors import InputError, one_line
from rollpack.plugins import sample_factory_config
from rollpack.policies.base import ActorRequest
from rollpack.policies.torch_network import Tensors, TorchNetwork


def custom_network(saved_config: dict[str, Any], weights: Arrays, request: ActorRequest) -> TorchNetwork:
    config = sample_factory_config(saved_config)
    from sample_factory.algo.utils.rl_utils import prepare_and_normalize_obs
    from sample_factory.model.actor_critic import create_actor_critic
    from sample_factory.model.model_utils import get_rnn_size

    space = request.observation_space
    keyed = isinstance(space, dict)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch.jit's deprecation
            model = create_actor_critic(
                config, to_gymnasium(space if keyed else {"obs": space}), to_gymnasium(request.action_space)
            )
        model.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    except Exception as error:
        raise InputError(f"The weights do not fit the imported model and the environment: {one_line(error)}") from error
    model.eval()
    model.model_to_device(torch.device(request.device))

    # The stock `forward` also samples, which raises on NaN without saying in which row.
    stock_forward = type(model).forward.__module__.startswith("sample_factory.")

    def forward(inputs: Tensors) -> Tensors:
        observations = spaces.nest(space, "observations", inputs)
        prepared = prepare_and_normalize_obs(model, observations if keyed else {"obs": observations})
        if stock_forward:
            features, state = model.forward_core(model.forward_head(prepared), inputs["state"])
            result = model.forward_tail(features, values_only=False, sample_actions=False)
        else:
            result = model(prepared, inputs["state"])
            state = result["new_rnn_states"]
        values = {"values": result["values"].reshape(-1)} if "values" in request.extras else {}
        return {"parameters": result["action_logits"], "state": state, **values}

    # A custom core may keep a state whatever use_rnn says, so one is always carried.
    return TorchNetwork(forward, get_rnn_size(config), request.device)
