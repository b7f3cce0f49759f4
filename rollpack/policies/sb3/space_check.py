"""Compares the bounds that an agent was trained with to the environment's. Its weights would fit either."""

from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Spec, describe
from rollpack.errors import InputError
from rollpack.policies.base import ActorRequest
from rollpack.policies.sb3.agent_zip import AgentZip
from rollpack.policies.sb3.zoo import WHOLE_OBSERVATION, Wrappers

# Some environments give the largest float32 where they have no bound.
_NO_BOUND = 1e30
_RANGES_OF_WRAPPERS = ((-1, 1), (0, 1), (-_NO_BOUND, _NO_BOUND))


def require_spaces_of_training(agent: AgentZip, wrappers: Wrappers, request: ActorRequest) -> None:
    assert isinstance(request.action_space, Spec), "the library takes no other action space"
    _require_same_actions(agent.action_space, request.action_space)
    if agent.is_of_version_1:  # Gym gave many tasks no bounds that have them in Gymnasium.
        return
    space = request.observation_space
    given: dict[Any, Any] = space if isinstance(space, dict) else {WHOLE_OBSERVATION: space}
    for key, trained in agent.observation_boxes.items():
        # VecNormalize gives an image other bounds.
        if key in given and not (key in wrappers.normalisers and not given[key].continuous):
            _require_same_scale(trained, given[key])


def _require_same_actions(trained: Spec | None, given: Spec) -> None:
    if trained is None or _are_alike(trained, given):
        return
    remedy = "Check --env, and set env.wrappers to what it was trained with."
    if trained.continuous and given.continuous and trained.shape == given.shape:
        low, high = map(_as_text, trained.bounds())
        wrapper = f'{{ name = "RescaleAction", kwargs = {{ min_action = {low}, max_action = {high} }} }}'
        remedy = f"If it was trained under RescaleAction, set env.wrappers = [{wrapper}]. If not, check --env."
    raise InputError(
        f"The agent's actions are {_with_bounds(trained)}, and this environment takes {_with_bounds(given)}. {remedy}"
    )


def _require_same_scale(trained: Spec, given: Spec) -> None:
    """Versions of a task often differ in their bounds. But these ranges for all entries are the mark of a wrapper."""
    low, high = _bounds(trained)
    is_of_a_wrapper = any((low == lowest).all() and (high == highest).all() for lowest, highest in _RANGES_OF_WRAPPERS)
    if is_of_a_wrapper and trained.shape == given.shape and not _are_alike(trained, given):
        raise InputError(
            f"The agent's observations are {_with_bounds(trained)}, and this environment gives {_with_bounds(given)}. "
            "Set env.wrappers to what it was trained with, such as RescaleObservation. In the place of "
            "NormalizeObservation, write a wrapper that applies the statistics of training."
        )


def _are_alike(first: Spec, second: Spec) -> bool:
    if (first.kind, first.shape) != (second.kind, second.shape):
        return False
    return all(np.allclose(ours, theirs) for ours, theirs in zip(_bounds(first), _bounds(second), strict=True))


def _bounds(spec: Spec) -> list[np.ndarray]:
    return [bound.astype(np.float64).clip(-_NO_BOUND, _NO_BOUND) for bound in spec.bounds()]


def _with_bounds(spec: Spec) -> str:
    low, high = map(_as_text, spec.bounds())
    return f"{describe(spec)} from {low:.100} to {high:.100}"


def _as_text(bound: np.ndarray) -> str:
    """It is one number if all entries have the same."""
    values = [str(value) for value in bound.ravel()]
    return values[0] if len(set(values)) == 1 else f"[{', '.join(values)}]"
