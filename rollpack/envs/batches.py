"""Gives one form to the vector environments of Gymnasium, EnvPool and Stable-Baselines3, and tries them out."""

import hashlib
import secrets
import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollpack.common import global_generators, trees
from rollpack.envs import envpool_task
from rollpack.envs.factories import FunctionFactory
from rollpack.envs.true_endings import FINAL_INFO_KEY, FINAL_OBSERVATION_KEYS
from rollpack.errors import LaneError, require

_TRIAL_SEEDS = (1, 2, 3)
_TRIAL_STEPS = 50
_STEPS_OF_A_WHOLE_EPISODE = 1000
_DISTURBED_STEPS = (1, 4)
# With this many, even an environment with few possible starts is unlikely to give the same ones by chance.
_NEW_OBJECTS = 12
_FINAL_OBSERVATION_IS_LOST = (
    "the vector environment resets itself as an episode ends, so the final observation is lost. Give it as "
    'info["final_obs"], or reset in the next step'
)


class BatchStep(NamedTuple):
    """One step of all environments of a batch."""

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: dict[int, Any]  # These stand for the rows of `observations` that show a new episode already.
    infos: Any  # `Batch.info_of` takes these apart.


def is_vector_env(env: Any) -> bool:
    return isinstance(env, gymnasium.vector.VectorEnv) or is_sb3_vec_env(env)


def is_sb3_vec_env(env: Any) -> bool:
    module = sys.modules.get("stable_baselines3.common.vec_env")  # Whoever has a VecEnv has imported this.
    return module is not None and isinstance(env, module.VecEnv)


def new_batch(factory: FunctionFactory, seed: int | None, **kwargs: Any) -> "Batch":
    """Makes the vector environment with this seed wherever one can be given, or else with a new random one."""
    seed = random_seed() if seed is None else seed
    with global_generators.seeded(seed):
        return batch_of(factory.with_seed(seed)(**kwargs), seed)


def random_seed() -> int:
    return secrets.randbits(30)  # A vector environment adds each row's number, and the sum must fit in 31 bits.


def batch_of(env: Any, seed: int) -> "Batch":
    """`seed` replaces that of a pool of EnvPool's, which would ignore any later one."""
    if is_sb3_vec_env(env):
        return _VecEnvBatch(env, env.observation_space, env.action_space)
    *wrappers, bare = vector_layers_of(env)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A pool warns of its own bounds when its spaces are first read.
        spaces = env.single_observation_space, env.single_action_space
    if envpool_task.is_pool(bare):
        require(not bare.is_async, "The pool must step all of its environments together. Leave out batch_size")
        spaces = tuple(map(envpool_task.with_true_bounds, spaces))  # type: ignore[assignment]
        envpool_task.require_single_agent(bare.spec)
        if wrappers:
            wrappers[-1].env = envpool_task.with_another_seed(bare, seed)
        else:
            env = envpool_task.with_another_seed(bare, seed)
    return Batch(env, *spaces)


def vector_layers_of(env: Any) -> list[Any]:
    """The wrappers from the outermost inwards, and then the bare vector environment."""
    inner = vars(env).get("env") or vars(env).get("venv")
    return [env, *vector_layers_of(inner)] if is_vector_env(inner) else [env]


class Batch:
    """A Gymnasium vector environment in any autoreset mode. The spaces are those of one of its environments.

    What an environment does after its episode has ended means nothing here, until the caller resets it.
    """

    def __init__(self, env: Any, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self.env = env
        self.size = int(env.num_envs)
        self.observation_space = observation_space
        self.action_space = action_space
        # Gymnasium writes the mode into metadata that all environments of one class share, so the attribute goes first.
        bare = vector_layers_of(env)[-1]
        mode = getattr(bare, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = getattr(mode, "value", mode)
        self._awaits_reset = np.zeros(self.size, bool)
        bookkeeping = envpool_task.BOOKKEEPING_KEYS if envpool_task.is_pool(bare) else ()
        self._hidden_keys = {*FINAL_OBSERVATION_KEYS, FINAL_INFO_KEY, "TimeLimit.truncated", *bookkeeping}

    def reset_all(self, seed: int | list[int] | None) -> tuple[Any, Any]:
        """Gives the observations and the infos."""
        self._awaits_reset[:] = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # EnvPool warns that it ignores the seed.
            return self.env.reset(seed=seed)

    def reset_one(self, row: int, seed: int) -> tuple[Any, Any]:
        """The same for one row, where `seeds_each_episode`. The other rows of the result mean nothing."""
        if self.size == 1:
            return self.reset_all(seed)
        self._awaits_reset[row] = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mask = np.arange(self.size) == row
            return self.env.reset(seed=[seed] * self.size, options={"reset_mask": mask})

    def step(self, actions: Any) -> BatchStep:
        if self._mode == "Disabled" and self._awaits_reset.any():
            self.env.reset(options={"reset_mask": self._awaits_reset.copy()})
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        rewards = np.array(rewards, np.float64).reshape(self.size)
        terminated, truncated = (np.array(flags, bool).reshape(self.size) for flags in (terminated, truncated))
        # A step that only resets has no reward. So a reward shows that a mode which is not stated is the same step's.
        if self._mode is None and rewards[self._awaits_reset].any():
            raise ValueError(_FINAL_OBSERVATION_IS_LOST)
        self._awaits_reset = terminated | truncated
        finals = {}
        is_batched = isinstance(infos, dict)  # A wrapper may have made a list of them.
        for row in self._awaits_reset.nonzero()[0].tolist():
            info = infos if is_batched else infos[row]
            if key := next((key for key in FINAL_OBSERVATION_KEYS if key in info), None):
                finals[row], self._awaits_reset[row] = row_of(info[key], row) if is_batched else info[key], False
            elif self._mode == "SameStep":
                raise LaneError(row, _FINAL_OBSERVATION_IS_LOST)
        return BatchStep(observations, rewards, terminated, truncated, finals, infos)

    def info_of(self, infos: Any, row: int, has_ended: bool = False) -> dict[str, Any]:
        """One environment's info. The final one is meant where it has been reset in the same step."""
        info = self._own_part(infos, row) if isinstance(infos, dict) else infos[row]
        if has_ended and isinstance(info.get(FINAL_INFO_KEY), dict):
            info = info[FINAL_INFO_KEY]
        return {key: value for key, value in info.items() if key not in self._hidden_keys}

    def _own_part(self, infos: dict[str, Any], row: int) -> dict[str, Any]:
        """Gymnasium gives each key an array, and beside it a mask of the rows that have the key."""
        info = {}
        for key, values in infos.items():
            is_mask = key.startswith("_") and key[1:] in infos
            if is_mask or (f"_{key}" in infos and not infos[f"_{key}"][row]):
                continue
            if isinstance(values, dict):
                info[key] = self._own_part(values, row)
            elif isinstance(values, list | np.ndarray) and np.shape(values)[:1] == (self.size,):
                info[key] = values[row]
        return info

    def for_all(self, action: Any) -> Any:
        """A batch of actions that are all this one."""
        return trees.map_leaves(lambda leaf: np.stack([leaf] * self.size), action)

    def close(self) -> None:
        self.env.close()


class _VecEnvBatch(Batch):
    """A VecEnv of Stable-Baselines3. It can only be seeded and reset as a whole."""

    def reset_all(self, seed: int | list[int] | None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset(), vector_layers_of(self.env)[-1].reset_infos

    def reset_one(self, row: int, seed: int) -> tuple[Any, Any]:
        require(self.size == 1, "A VecEnv cannot reset one of its environments")
        return self.reset_all(seed)

    def step(self, actions: Any) -> BatchStep:
        observations, rewards, ended, infos = self.env.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        finals = {row: infos[row].get("terminal_observation") for row in ended.nonzero()[0].tolist()}
        if any(final is None for final in finals.values()):
            raise ValueError(_FINAL_OBSERVATION_IS_LOST)
        return BatchStep(observations, np.array(rewards, np.float64), ended & ~truncated, truncated, finals, infos)


def row_of(batch: Any, row: int) -> Any:
    return trees.map_leaves(lambda rows: rows[row], batch)


class FirstOfBatch(gymnasium.Env[Any, Any]):
    """The first environment of a batch, as a single one. The others take the same actions, unseen."""

    def __init__(self, make: Callable[..., Batch], seeds_each_episode: bool, **kwargs: Any) -> None:
        self.batch = make(0 if seeds_each_episode else None, **kwargs)
        self._seeds_each_episode = seeds_each_episode
        self.observation_space, self.action_space = self.batch.observation_space, self.batch.action_space
        self.metadata = {"render_fps": self.batch.env.metadata.get("render_fps")}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        require(not options, "A vector environment takes no reset options here")
        observations, infos = self.batch.reset_all(seed)
        if seed is not None and self._seeds_each_episode:
            observations, infos = self.batch.reset_one(0, seed)
        return row_of(observations, 0), self.batch.info_of(infos, 0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.batch.step(self.batch.for_all(action))
        terminated, truncated = step.terminated.item(0), step.truncated.item(0)
        observation = step.final_observations.get(0, row_of(step.observations, 0))
        info = self.batch.info_of(step.infos, 0, terminated or truncated)
        return observation, step.rewards.item(0), terminated, truncated, info

    def close(self) -> None:
        self.batch.close()


def seeds_each_episode(batch: Batch) -> bool:
    """Whether a seed gives the same episode in every row, even while other rows are being reset."""

    def play(row: int, seed: int, other_row: int) -> bytes:
        digest = hashlib.sha256(bytes_of(row_of(batch.reset_one(row, seed)[0], row)))
        for number, actions in enumerate(_trial_actions(batch)):
            if other_row != row and number in _DISTURBED_STEPS:
                batch.reset_one(other_row, seed + number)
            step = batch.step(actions)
            observation = step.final_observations.get(row, row_of(step.observations, row))
            digest.update(bytes_of((observation, step.rewards[row])))
            if step.terminated[row] or step.truncated[row]:
                break
        return digest.digest()

    try:
        with global_generators.seeded(0):
            batch.reset_all(0)
            is_undisturbed = all(play(0, seed, 0) == play(batch.size - 1, seed, 0) for seed in _TRIAL_SEEDS)
            return is_undisturbed and (batch.size == 1 or _has_like_rows(batch))
    except Exception:  # It takes no list of seeds, or no mask. Any other fault will show in the workers.
        return False


def _has_like_rows(batch: Batch) -> bool:
    """If rows differ, then the one with the shortest episodes would be free most often, and make the most."""
    batch.reset_all([0] * batch.size)
    for _ in range(_STEPS_OF_A_WHOLE_EPISODE):
        step = batch.step(batch.for_all(batch.action_space.sample()))
        if len({bytes_of(row_of(step[:4], row)) for row in range(batch.size)}) > 1:
            return False
        if step.terminated[0] or step.truncated[0]:
            break
    return True


def seeds_itself(make: Callable[[int], Batch]) -> bool:
    """Whether each new object plays the same episodes whatever its seed, although one object's episodes differ."""

    def play(batch: Batch, seed: int | None) -> bytes:
        digest = hashlib.sha256(bytes_of(batch.reset_all(seed)[0]))
        for actions in _trial_actions(batch):
            digest.update(bytes_of(batch.step(actions)[:2]))
        return digest.digest()

    with global_generators.seeded(0), closing(make(0)) as batch:
        first = play(batch, 0)
        if all(play(batch, None) == first for _ in _TRIAL_SEEDS):
            return False
    for number in range(1, _NEW_OBJECTS):
        seed = number * batch.size
        with global_generators.seeded(seed), closing(make(seed)) as other:
            if play(other, seed) != first:
                return False
    return True


def _trial_actions(batch: Batch) -> list[Any]:
    batch.action_space.seed(0)
    return [batch.for_all(batch.action_space.sample()) for _ in range(_TRIAL_STEPS)]


def bytes_of(nested: Any) -> bytes:
    return b"".join(np.asarray(leaf).tobytes() for leaf in trees.leaves(nested))
