"""Tries the values of `env.vary` before anything is written, and refuses those that could not be stored truthfully."""

import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any, NoReturn

import gymnasium
import numpy as np

from rollpack.common import global_generators
from rollpack.common.counting import evenly_spaced
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.envs.inspection import mujoco_model, random_steps
from rollpack.envs.variation import Draws, Variation
from rollpack.envs.varied_env import VariedEnv
from rollpack.errors import blaming_input, require, suggestion

_MOST_CHOICES = 32


def try_variation(make: Callable[[Draws], VariedEnv], variation: Variation, records_state: bool) -> None:
    """Begins an episode with each end of each range, and with each choice. `make` holds its draws."""
    usual = variation.draws(0)
    with global_generators.seeded(0):
        with blaming_input(f"The environment fails with {_in_words(usual)}"), closing(make(usual)) as env:
            _reset_and_step(env)
            form = _form_of(env, records_state)
        for name in variation.names_in("reset_options"):
            with closing(make(usual)) as env:
                # Most environments pass over an option that they do not know, and its draws would then mean nothing.
                require(
                    _reads_option(env, name),
                    f"env.vary.reset_options.{name} has no effect, since reset never reads that option."
                    f"{suggestion(name, _texts_in_reset(env))}",
                )
        for name, distribution in variation.distributions.items():
            if name.startswith("model."):  # A factor changes no space, and can go wrong only as an episode runs.
                continue
            for position in evenly_spaced(np.arange(len(distribution.examples)), _MOST_CHOICES):
                change = {name: distribution.examples[position]}
                with (
                    blaming_input(f"The environment fails with {_in_words(change)}"),
                    closing(make(usual | change)) as env,
                ):
                    _reset_and_step(env)
                    for part, found in _form_of(env, records_state).items():
                        require(
                            found == form[part],
                            f"env.vary.{name} changes the {part}, which all episodes of a dataset must share. Collect "
                            "a dataset for each value, as the tasks of a suite",
                        )


def _reset_and_step(env: VariedEnv) -> None:
    env.reset(seed=0)
    try:
        list(random_steps(env, 1))
    except TypeError:  # A float in the place of a whole number, say, may show only now.
        raise
    except Exception:
        pass  # The environment may forbid a random action. If not, the workers will meet this fault.


def _in_words(draws: Draws) -> str:
    return ", ".join(f"env.vary.{name} = {value!r:.80}" for name, value in draws.items())


def _form_of(env: gymnasium.Env[Any, Any], records_state: bool) -> dict[str, Any]:
    model = mujoco_model(env) if records_state else None
    return {
        "observation space": spaces.to_json(from_gymnasium(env.observation_space)),
        "action space": spaces.to_json(from_gymnasium(env.action_space)),
        "size of sim_state": model.nq + model.nv if model else None,
    }


class _Tripwire:
    """A value that fails however it is used."""

    def _fail(self, *_: Any) -> NoReturn:
        raise RuntimeError("The value was used.")

    # Python would answer these for any object. Everything else, such as arithmetic, fails by itself.
    __getattribute__ = __bool__ = __eq__ = __repr__ = _fail


def _reads_option(env: VariedEnv, name: str) -> bool:
    """Resets with a tripwire as the option's value. To read it is to fail, or to keep it for later."""
    options, tripwire = env.options or {}, _Tripwire()
    kept = weakref.ref(tripwire)
    try:
        env.reset(seed=0, options=options | {name.partition(".")[0]: tripwire})
    except Exception:
        return True
    del tripwire
    return kept() is not None


def _texts_in_reset(env: VariedEnv) -> list[str]:
    """The texts in the code of the environment's `reset`. The names of its options are likely among them."""
    code = getattr(env.unwrapped.reset, "__code__", None)
    return [constant for constant in code.co_consts if isinstance(constant, str)] if code else []
