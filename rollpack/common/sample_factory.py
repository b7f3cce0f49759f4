"""Talks to the real Sample Factory library, which only custom environments and custom models need."""

import inspect
import logging
import sys
from typing import Any

from rollpack.errors import import_extra

# Sample Factory's example modules register nothing when imported. Most of them do it in a function of this name.
REGISTERING_FUNCTION = "register_custom_components"

_STOCK_ENVIRONMENT_MODULES = ("sf_examples.atari.", "sf_examples.mujoco.", "sf_examples.envpool.")


def full_config(saved: dict[str, Any]) -> Any:
    """An experiment's config as the library wants it, with defaults for keys that are newer than the experiment."""
    arguments = import_extra("sample_factory.cfg.arguments", "sample-factory", "A custom model or environment")
    from sample_factory.utils.attr_dict import AttrDict

    quieten()
    return AttrDict({**vars(arguments.default_cfg()), **saved})


def has_custom_environment(name: str) -> bool:
    """Whether a module has registered this name, and not as one of the library's stock Atari or MuJoCo tasks."""
    context = _context()
    factory = context.global_env_registry().get(name) if context else None
    return factory is not None and not getattr(factory, "__module__", "").startswith(_STOCK_ENVIRONMENT_MODULES)


def has_custom_model() -> bool:
    """Whether a module has replaced any part of the library's default model."""
    context = _context()
    if context is None:
        return False
    factory = context.global_model_factory()
    default_factory = type(factory)()
    return vars(factory) != vars(default_factory)


def masks_actions() -> bool:
    """Whether the installed library applies an observation's `action_mask` to the logits."""
    models = import_extra("sample_factory.model.actor_critic", "sample-factory", "A custom model")
    return "action_mask" in inspect.signature(models.ActorCritic.forward).parameters


def quieten() -> None:
    if "sample_factory" in sys.modules:
        logging.getLogger("rl").setLevel(logging.ERROR)


def _context() -> Any:
    """The module that holds what users register. Nothing can be registered while it has not been imported."""
    return sys.modules.get("sample_factory.algo.utils.context")
