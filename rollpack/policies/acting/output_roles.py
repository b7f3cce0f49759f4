"""Decides what each output of a network is for, from its name, its size, its place and the range of its numbers.

In these functions, `example` has the network's outputs for a single row, in order. `numbers` has a row of the outputs
that describe the action for each trial input. `operators` has the last operator of each of those outputs, or None where
that is not known.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.errors import InputError, abridged
from rollpack.policies.acting.distributions import choice_counts, parameter_count
from rollpack.policies.base import OutputKind

# Each is searched for in a lowercase name.
_VALUE = r"^vf?$|value|critic|^v_"
_LOG_PROB = r"log_?p"
_ENTROPY = r"entropy"
_PROBABILITIES = r"^(?!.*log).*(prob|softmax)"
_MEAN = r"mean|(^|_)(mu|loc)($|_)"
_DEVIATION = r"std|sigma|scale"
_VARIANCE = r"(^|_|log)var(iance)?s?$"
_ACTION = r"^(?!.*(log|prob|std)).*action"
_NAME_BY_KIND = {
    "logits": r"logit",
    "probabilities": _PROBABILITIES,
    "q_values": r"^qs?$|(^|_)q_?val",
    "actions": _ACTION,
    "unit_actions": _ACTION,
}

# This allows for a softmax in half precision.
_ROUNDING = 0.01


class ModelMismatchError(InputError):
    """A model does not fit the environment.

    The message is the cause alone. `model_outputs.explained_mismatch` puts it beside the model and the spaces.
    """


def is_bits(action_space: Space) -> bool:
    return isinstance(action_space, Spec) and action_space.kind == "MultiBinary"


def is_plain_deviation(name: str) -> bool:
    return _is(_DEVIATION, name) and not _is("log", name)


def is_critic(weights: str) -> bool:
    """Whether a last layer with weights of these names is a critic's. A whole agent may be called actor_critic."""
    return _is(r"value_net|value_head|(?<!actor_)critic[._]", weights)


def is_q_network(weights: str) -> bool:
    return _is(r"(^|[._])(q_?net(work)?|dqn)\.", weights)


def require_outputs(wanted: Sequence[str], names: Sequence[str]) -> None:
    missing = [name for name in wanted if name not in names]
    if missing:
        raise ModelMismatchError(f"output_names has {abridged(missing)}, which it does not give")


def steps_in(output: np.ndarray, kind: OutputKind | None, action_space: Space) -> int | None:
    """For how many steps an output of the example has numbers, or None if it has no axis that could count steps.

    That axis follows the batch's. It can be the last one only where an action is a single number.
    """
    row_shape = output.shape[1:] if output.shape[:1] == (1,) else output.shape
    if len(row_shape) > 1:
        return row_shape[0]
    holds_choices = kind == "actions" or (kind is None and output.dtype.kind in "iu")
    has_single_number = any(
        math.prod(spec.shape) == 1 and (spec.continuous or holds_choices) for spec in trees.leaves(action_space)
    )
    return output.size if has_single_number and output.size > 1 else None


def default_kind(example: Arrays, action_space: Space) -> OutputKind:
    candidates = _candidates(example)
    size = sum(_action_sizes(action_space))
    fitting = [name for name in candidates if example[name].size == size]
    continuous = [spec.continuous for spec in trees.leaves(action_space)]
    if not any(continuous):
        if any(example[name].dtype.kind in "biu" for name in fitting):
            return "actions"
        if any(_is(_NAME_BY_KIND["q_values"], name) for name in candidates):
            return "q_values"
        is_named_action = any(_is(_ACTION, name) for name in fitting)
        has_logits = any(example[name].size == parameter_count(action_space) for name in candidates)
        return "actions" if is_named_action and not has_logits else "logits"
    # Two outputs of the action's size are probably its means and deviations. With one number each, the second may as
    # well be a value, unless it is named otherwise.
    has_deviations = (len(fitting) > 1 and size > 1) or any(_is(_DEVIATION, name) for name in fitting)
    if all(continuous) and fitting and not has_deviations:
        return "actions"
    raise ModelMismatchError(
        f"it has no single output of the action's size, {size}. If it gives means and then the logarithms of "
        "deviations, set outputs to gaussian or squashed_gaussian. If one output is the action, name it in output_names"
    )


def action_outputs(example: Arrays, kind: OutputKind, action_space: Space, in_order: bool) -> list[str]:
    """The outputs whose numbers, one after the other, describe the action.

    With `in_order`, the user has put the outputs in order, so the first that fit are the right ones.
    """
    _require_kind_fits(kind, action_space)
    candidates = _candidates(example)
    layouts = _layouts(kind, action_space)
    if kind.endswith("gaussian"):
        means, deviations = ([name for name in candidates if _is(word, name)] for word in (_MEAN, _DEVIATION))
        # Whatever order they come in, the deviations go last.
        named = [*(means or [name for name in candidates if name not in deviations][:1]), *deviations]
    else:
        named = [name for name in candidates if _is(_NAME_BY_KIND[kind], name)]
    whole_numbers = [name for name in candidates if kind == "actions" and example[name].dtype.kind in "biu"]
    is_discrete = not any(spec.continuous for spec in trees.leaves(action_space))
    for group in (named, whole_numbers if is_discrete else [], candidates):
        names = _first_run(example, group, layouts)
        if names:
            break
    else:
        hint = ". If it gives the action itself, set outputs to actions" if kind == "logits" else ""
        raise ModelMismatchError(f"as {kind}, it must give {layouts[0][0]} numbers for each step{hint}")
    rivals = [name for name in group if name not in names and example[name].shape == example[names[0]].shape]
    if rivals and not in_order:
        raise ModelMismatchError(
            f"{names[0]} or {rivals[0]} could hold its {kind}. Name the outputs to use in output_names"
        )
    return names


def require_named_as(kind: OutputKind, names: list[str]) -> None:
    for name in names:
        if _is(_VARIANCE, name):
            raise ModelMismatchError(f"{name} seems to hold variances. Give the logarithms of deviations")
        if _is(_PROBABILITIES, name) and kind != "probabilities":
            raise ModelMismatchError(f"{name} seems to hold probabilities. If so, set outputs to probabilities")


def value_output(example: Arrays, action_names: list[str]) -> str | None:
    single = [name for name, array in example.items() if array.size == 1 and name not in action_names]
    unnamed = [name for name in single if not _is(f"{_LOG_PROB}|{_ENTROPY}", name)]
    # A critic's last layer gives a column, while a log-probability or an entropy is a sum, without that axis.
    columns = [name for name in unnamed if example[name].ndim > 1]
    likeliest = [name for name in single if _is(_VALUE, name)] or columns or unnamed
    if len(likeliest) > 1:
        raise ModelMismatchError(
            f"{likeliest[0]} or {likeliest[1]} could be the value. Name the outputs to use in output_names"
        )
    return likeliest[0] if likeliest else None


def _is(pattern: str, name: str) -> bool:
    return re.search(pattern, name.lower()) is not None


def _candidates(example: Arrays) -> list[str]:
    """The outputs that may describe the action."""
    other_scalars = f"{_VALUE}|{_LOG_PROB}|{_ENTROPY}"
    return [name for name, array in example.items() if array.size > 1 or not _is(other_scalars, name)]


def _action_sizes(action_space: Space) -> list[int]:
    return [math.prod(spec.shape) for spec in trees.leaves(action_space)]


def _layouts(kind: OutputKind, action_space: Space) -> list[list[int]]:
    """The sizes of outputs that can hold the numbers. They may be in one output, or in one for each part."""
    specs = trees.leaves(action_space)
    if kind.endswith("actions") or (kind in ("logits", "probabilities") and is_bits(action_space)):
        return [[sum(_action_sizes(action_space))], _action_sizes(action_space)]
    finest = [
        size for spec in specs for size in ([math.prod(spec.shape)] * 2 if spec.continuous else choice_counts(spec))
    ]
    return [[parameter_count(action_space)], [parameter_count(spec) for spec in specs], finest]


def _first_run(example: Arrays, names: list[str], layouts: list[list[int]]) -> list[str] | None:
    for start in range(len(names)):
        for sizes in layouts:
            run = names[start : start + len(sizes)]
            if [example[name].size for name in run] == sizes:
                return run
    return None


def _require_kind_fits(kind: OutputKind, action_space: Space) -> None:
    continuous = [spec for spec in trees.leaves(action_space) if spec.continuous]
    if kind in ("logits", "probabilities", "q_values") and continuous:
        raise ModelMismatchError(f"outputs = {kind} is for discrete actions")
    if (kind.endswith("gaussian") or kind == "unit_actions") and not continuous:
        raise ModelMismatchError(f"outputs = {kind} is for continuous actions")
    has_bounds = all(np.isfinite(spec.bounds()).all() for spec in continuous)
    if kind in ("squashed_gaussian", "unit_actions") and not has_bounds:
        raise ModelMismatchError(f"outputs = {kind} needs actions with bounds")


def are_probabilities(numbers: np.ndarray, operators: set[str | None], action_space: Space) -> bool:
    """Tells probabilities from logits, where the recipe does not say."""
    if is_bits(action_space):
        if operators != {"Sigmoid"} and _reaches_but_stays_within(numbers, 0, 1):
            raise ModelMismatchError(
                "its numbers stay between 0 and 1. Set outputs to probabilities, actions or logits"
            )
        return operators == {"Sigmoid"}
    counts = [count for spec in trees.leaves(action_space) for count in choice_counts(spec)]
    sums = np.add.reduceat(numbers, np.cumsum([0, *counts[:-1]]), axis=1)
    if len(numbers) and (numbers >= 0).all() and (abs(sums - 1) < _ROUNDING).all():
        return True
    if operators & {"Softmax", "Sigmoid"}:
        raise ModelMismatchError("it ends in a softmax or a sigmoid. Set outputs to probabilities, q_values or logits")
    return False


def require_no_choices(whole_numbers: np.ndarray, action_space: Space) -> None:
    """Refuses logits that could as well be the actions of several steps."""
    if isinstance(action_space, Spec) and action_space.kind == "Discrete" and action_space.in_bounds(whole_numbers):
        raise ModelMismatchError("its whole numbers look like actions. If they are logits, set outputs to logits")


def require_plain_actions(numbers: np.ndarray, operators: set[str | None], action_space: Space) -> None:
    """Refuses actions that stay in a range other than the space's.

    Actions with a range of their own may have been stretched over the action space in training, or not.
    """
    specs = trees.leaves(action_space)
    if not all(spec.continuous and np.isfinite(spec.bounds()).all() for spec in specs):
        return
    if "Sigmoid" in operators:
        lowest, if_stretched = 0, "Put RescaleAction from 0 to 1 in env.wrappers"
    elif "Tanh" in operators or _reaches_but_stays_within(numbers, -1, 1):
        lowest, if_stretched = -1, "Set outputs to unit_actions"
    else:
        return
    bounds = [spec.bounds() for spec in specs]
    lows, highs = (np.concatenate([bound.ravel() for bound in side]) for side in zip(*bounds, strict=True))
    is_narrower = numbers.shape[1:] == lows.shape and (lows >= -1).all() and (highs <= 1).all()
    if is_narrower and not operators & {"Tanh", "Sigmoid"} and ((numbers >= lows) & (numbers <= highs)).all():
        # The network has scaled its actions to the space by itself.
        return
    if not ((lows == lowest).all() and (highs == 1).all()):
        raise ModelMismatchError(
            f"its actions stay between {lowest} and 1, and the action space has other bounds. {if_stretched} if they "
            "were stretched over those in training, and otherwise set outputs to actions"
        )


def _reaches_but_stays_within(numbers: np.ndarray, low: float, high: float) -> bool:
    return bool(len(numbers)) and numbers.min() >= low and 1 - _ROUNDING < abs(numbers).max() <= high
