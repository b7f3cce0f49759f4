"""One of EnvPool's tasks as a single Gymnasium environment, and what else is particular to EnvPool's pools.

Stored Minari exports name `EnvPoolTask` by its path.
"""

import ctypes
import functools
import sys
import warnings
from typing import Any

import gymnasium
import numpy as np

from rollpack.common import trees
from rollpack.errors import import_extra, require

_SEED_COUNT = 2**31
# These say which row of a batch belongs to which environment.
BOOKKEEPING_KEYS = ("env_id", "players")


class EnvPoolTask(gymnasium.Env[Any, Any]):
    """A pool takes its seed only when it is made. So each reset with a seed makes a new pool, of one environment."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012 - Gymnasium declares it so.

    def __init__(self, task: str, render_mode: str | None = None, frame_limit: int | None = None, **config: Any):
        """`frame_limit` may lengthen the task's own time limit. `config` has EnvPool's settings for the task."""
        self._task = task
        self._config = config | {"num_envs": 1, "num_threads": 1, "render_mode": render_mode}
        self._pool: Any = None
        spec = import_envpool().make_spec(task, **self._config)
        require_single_agent(spec)
        draws_with_mujoco = (render_mode or config.get("from_pixels")) and suite_of(task).startswith("mujoco")
        require(
            not draws_with_mujoco or _mujoco_can_draw(),
            "EnvPool's MuJoCo can draw only with EGL (Debian and Ubuntu: apt-get install libegl1), and only if you "
            "leave it to rollpack to import envpool",
        )
        # A shorter limit is the caller's to apply, as a pool hides a termination in the step that reaches its own.
        if frame_limit and frame_limit > spec.config.max_episode_steps:
            self._config["max_episode_steps"] = frame_limit
        self.observation_space = with_true_bounds(spec.gymnasium_observation_space)
        self.action_space = with_true_bounds(spec.gymnasium_action_space)
        self.render_mode = render_mode
        self.dt = getattr(spec.config, "ctrl_dt", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        require(not options, "EnvPool's tasks take no reset options")
        super().reset(seed=seed)
        if seed is not None or self._pool is None:
            self.close()
            seed = int(self.np_random.integers(_SEED_COUNT)) if seed is None else seed % _SEED_COUNT
            self._pool = import_envpool().make(self._task, "gymnasium", seed=seed, **self._config)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A pool now makes its spaces, and Gymnasium warns of their dtypes.
            observations, infos = self._pool.reset()
        return _only_row(observations), _only_info(infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = trees.map_leaves(lambda leaf: np.asarray(leaf)[None], action)
        observations, rewards, terminated, truncated, infos = self._pool.step(actions)
        return _only_row(observations), rewards.item(), terminated.item(), truncated.item(), _only_info(infos)

    def render(self) -> Any:
        return self._pool.render()[0]

    def close(self) -> None:
        self._pool = None  # A pool ends its threads and frees its model as soon as nothing refers to it.


def import_envpool() -> Any:
    _mujoco_can_draw()
    return import_extra("envpool", "envpool", "EnvPool's tasks")


@functools.cache
def _mujoco_can_draw() -> bool:
    """Readies EnvPool's MuJoCo for drawing, and says whether that has worked. A failed drawing ends the process.

    EnvPool brings a copy of libEGL, while its MuJoCo looks for the system's. Both use the system's if that comes first.
    """
    if sys.platform != "linux":
        return True
    try:
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return "envpool" not in sys.modules


def suite_of(task: str) -> str:
    """The part of EnvPool that a task is from, such as "atari" or "mujoco.playground"."""
    return str(sys.modules["envpool.registration"].registry.specs[task][0]).removeprefix("envpool.")


def is_pool(env: Any) -> bool:
    module = sys.modules.get("envpool.python.envpool")
    return module is not None and isinstance(env, module.EnvPoolMixin)


def with_another_seed(pool: Any, seed: int) -> Any:
    """A new pool that has all other settings of this one."""
    config = pool.spec.config._replace(seed=seed % (_SEED_COUNT - pool.num_envs), env_seed=[])
    other = type(pool)(type(pool.spec)(config))
    other.closed, other.viewer = False, None  # Without these, Gymnasium 0.29 cannot close it.
    return other


def require_single_agent(spec: Any) -> None:
    require(spec.config.max_num_players == 1, "The task has several players, and rollpack needs a single agent")


def with_true_bounds(space: gymnasium.Space[Any]) -> gymnasium.Space[Any]:
    """Where floats have no bounds, EnvPool gives the smallest positive one and the largest, as if none were below 0."""
    if isinstance(space, gymnasium.spaces.Dict):
        return gymnasium.spaces.Dict([(key, with_true_bounds(child)) for key, child in space.items()])
    if not isinstance(space, gymnasium.spaces.Box) or space.low.dtype.kind != "f":
        return space
    limits = np.finfo(space.low.dtype)
    low = np.where(space.low == limits.tiny, -np.inf, space.low).astype(limits.dtype)
    high = np.where(space.high == limits.max, np.inf, space.high).astype(limits.dtype)
    return gymnasium.spaces.Box(low, high, dtype=limits.dtype.type)


def _only_row(batch: Any) -> Any:
    return trees.map_leaves(lambda rows: rows[0], batch)


def _only_info(infos: dict[str, Any]) -> dict[str, Any]:
    return {key: _only_row(rows) for key, rows in infos.items() if key not in BOOKKEEPING_KEYS}
