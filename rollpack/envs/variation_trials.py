"""Tries the values of `env.vary` before anything is written, and refuses those that could not be stored truthfully."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from rollpack.common import global_generators
from rollpack.common.counting import evenly_spaced
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.envs.inspection import mujoco_model
from rollpack.envs.variation import Draws, Variation
from rollpack.envs.varied_env import VariedEnv
from rollpack.errors import InputError, blaming_input, require, suggestion

_MOST_CHOICES = 32


def try_variation(make: Callable[[Draws], VariedEnv], variation: Variation, records_state: bool) -> None:
    """Makes and resets an environment with each end of each range, and with each choice. `make` holds its draws."""
    usual = variation.draws(0)
    with global_generators.seeded(0):
        with blaming_input(f"The environment fails with {_in_words(usual)}"), closing(make(usual)) as env:
            env.reset(seed=0)
            form = _form_of(env, records_state)
            _refuse_unread_options(env, variation.names_in("reset_options"))
        for name, distribution in variation.distributions.items():
            if name.startswith("model."):  # A factor changes no space, and can go wrong only as an episode runs.
                continue
            for position in evenly_spaced(np.arange(len(distribution.examples)), _MOST_CHOICES):
                change = {name: distribution.examples[position]}
                with (
                    blaming_input(f"The environment fails with {_in_words(change)}"),
                    closing(make(usual | change)) as env,
                ):
                    env.reset(seed=0)
                    for part, found in _form_of(env, records_state).items():
                        require(
                            found == form[part],
                            f"env.vary.{name} changes the {part}, which all episodes of a dataset must share. Collect "
                            "a dataset for each value, as the tasks of a suite",
                        )


def _in_words(draws: Draws) -> str:
    return ", ".join(f"env.vary.{name} = {value!r:.80}" for name, value in draws.items())


def _form_of(env: gymnasium.Env[Any, Any], records_state: bool) -> dict[str, Any]:
    model = mujoco_model(env) if records_state else None
    return {
        "observation space": spaces.to_json(from_gymnasium(env.observation_space)),
        "action space": spaces.to_json(from_gymnasium(env.action_space)),
        "size of sim_state": model.nq + model.nv if model else None,
    }


def _refuse_unread_options(env: VariedEnv, names: list[str]) -> None:
    """Most environments pass over an option that they do not know, and its draws would then mean nothing."""
    if not names:
        return
    options = _WatchedOptions(env.options or {})
    asked_for, still_there = options.asked_for, weakref.ref(options)
    env.reset(seed=0, options=options)
    del options
    if still_there() is not None:  # The environment has kept them, and may read them later.
        return
    for name in names:
        option = name.partition(".")[0]
        if option not in asked_for:
            hint = suggestion(option, map(str, asked_for))
            raise InputError(f"env.vary.reset_options.{name} has no effect, since reset never reads that option.{hint}")


class _WatchedOptions(dict[str, Any]):
    """Notes the keys that are asked for. To copy it, or to go through it, counts as asking for them all."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.asked_for: set[Any] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked_for.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked_for.add(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self.asked_for.update(super().keys())
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name not in ("get", "asked_for", "__class__"):
            self.asked_for.update(super().keys())
        return super().__getattribute__(name)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked_for.add(key)
        return super().get(key, default)
