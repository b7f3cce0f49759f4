"""Sets the draws of `env.vary` in any Gymnasium environment."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from rollpack.common.global_generators import derived_seed
from rollpack.envs import true_endings
from rollpack.envs.inspection import mujoco_model
from rollpack.envs.variation import Draws, Variation, table_of
from rollpack.errors import require

_SEED_COUNT = 2**31


def with_drawn(fixed: Mapping[str, Any], drawn: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a table with the drawn values in it. A name with dots leads into the tables within."""
    result = copy.deepcopy(dict(fixed))
    for name, value in drawn.items():
        *parents, last = name.split(".")
        table = result
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = copy.deepcopy(value)
    return result


class VariedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sets the draws of each reset's seed. Where the arguments change, it makes the environment within anew."""

    def __init__(
        self,
        make: Callable[[dict[str, Any]], gymnasium.Env[Any, Any]],
        variation: Variation,
        fixed_options: dict[str, Any],
        draws: Draws,
        held: bool,
    ) -> None:
        """`make` takes the drawn arguments. `draws` are those to begin with. If `held`, no reset changes them."""
        super().__init__(make(table_of(draws, "kwargs")))
        self._make = make
        self._variation = variation
        self._fixed_options = fixed_options
        self._draws = draws
        self._is_held = held
        self._later_seeds = np.random.default_rng()
        self._model: Any = None
        self._set(draws)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Sets the factors again in a copy, since a copy of one of Gymnasium's tasks loads its model afresh."""
        vars(self).update(state)
        if self._model:
            self._model.move_to(mujoco_model(self.env))
            self._set(self._draws)

    def hold_draws_of(self, seed: int) -> None:
        """Sets this seed's draws now, and keeps them whatever the seeds of later resets are."""
        self._set(self._variation.draws(seed))
        self._is_held = True

    @property
    def options(self) -> dict[str, Any] | None:
        """What a reset gets that is given no options, or None if none of them is drawn."""
        drawn = table_of(self._draws, "reset_options")
        return with_drawn(self._fixed_options, drawn) if drawn else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if not self._is_held:
            if seed is None:  # A new environment has no generator to go on with, so every reset needs a seed.
                seed = int(self._later_seeds.integers(_SEED_COUNT))
            self._later_seeds = np.random.default_rng(derived_seed(seed, "later resets"))
        self._set(self._draws if seed is None or self._is_held else self._variation.draws(seed))
        result = self.env.reset(seed=seed, options=self.options if options is None else options)
        if self._model:
            self._model.require_kept(mujoco_model(self.env))
        return result

    def _set(self, draws: Draws) -> None:
        arguments = table_of(draws, "kwargs")
        # As text, 1 differs from 1.0 and from true.
        if repr(arguments) != repr(table_of(self._draws, "kwargs")):
            self.env.close()
            true_endings.release(self.env)
            self.env, self._model = self._make(arguments), None
        self._draws = draws
        factors = table_of(draws, "model")
        if not factors:
            return
        if self._model is None:
            model = mujoco_model(self.env)
            require(model is not None, "env.vary.model is for environments that run on MuJoCo")
            from rollpack.envs.mujoco.model_factors import EnvironmentModel

            self._model = EnvironmentModel(model, list(factors))
        self._model.scale(factors.values())
