"""Functions that make a task in which any step across a reset shows, singly and as vectors of every kind."""

import gymnasium
import numpy as np

SHORT, LONG = 2, 40
REWARD = 1.0


class Countdown(gymnasium.Env):
    """Its observation is the steps that are left, a mark that is drawn for the episode, and the last action."""

    observation_space = gymnasium.spaces.Box(0, 100, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, reward=1.0, source="own"):
        self._reward, self._source = reward, source

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        generator = np.random if self._source == "global" else self.np_random
        self._left, self._mark = generator.choice([SHORT, LONG]), generator.random()
        self._succeeds = self._left == SHORT
        return np.array([self._left, self._mark, 0]), {}

    def step(self, action):
        self._left -= 1
        info = {"left": self._left, "is_success": bool(self._succeeds and not self._left)}
        return np.array([self._left, self._mark, action]), self._reward, self._left == 0, False, info


class CountdownsInArrays(gymnasium.vector.VectorEnv):
    """The same task in NumPy, with one generator for all rows, as batched simulators have. It reuses its buffer."""

    def __init__(self, num_envs, same_step=None, fixed_seed=None):
        self.num_envs, self._same_step, self._fixed_seed = num_envs, same_step, fixed_seed
        self.single_observation_space, self.single_action_space = Countdown.observation_space, Countdown.action_space
        self.metadata, self.closed, self.viewer = {}, False, None  # Gymnasium 0.29 looks at these as it closes.
        self._generator = np.random.default_rng(fixed_seed)
        self._state, self._ended = np.zeros((num_envs, 3)), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        if seed is not None and self._fixed_seed is None:
            self._generator = np.random.default_rng(seed)
        self._ended[:] = False
        self._begin(~self._ended)
        return self._state, {}

    def step(self, actions):
        self._state[:, 0] -= 1
        self._state[:, 2] = actions
        rewards, infos = np.where(self._ended, 0.0, 1.0), {}
        self._begin(self._ended)
        self._ended = ended = self._state[:, 0] == 0
        if self._same_step:
            infos = {"final_obs": self._state.copy()} if self._same_step == "with final" else {}
            self._begin(ended)
            self._ended = np.zeros_like(ended)
        return self._state, rewards, ended, np.zeros_like(ended), infos

    def _begin(self, rows):
        self._state[rows] = 0
        self._state[rows, 0] = self._generator.choice([SHORT, LONG], rows.sum())
        self._state[rows, 1] = self._generator.random(rows.sum())


def single(reward=1.0):
    return Countdown(reward)


def with_shared_reward():
    return Countdown(REWARD)


def listing_infos(mode):
    return gymnasium.wrappers.vector.DictInfoToList(vector(mode=mode))


def with_limits(limits):
    makers = [lambda limit=limit: gymnasium.make("Pendulum-v1", max_episode_steps=limit) for limit in limits]
    return gymnasium.vector.SyncVectorEnv(makers)


def vector(size=4, mode=None, source="own", asynchronous=False):
    kind = gymnasium.vector.AsyncVectorEnv if asynchronous else gymnasium.vector.SyncVectorEnv
    return kind([lambda: Countdown(source=source)] * size, **({"autoreset_mode": mode} if mode else {}))


def arrays(size=16, same_step=None, fixed_seed=None):
    return CountdownsInArrays(size, same_step, fixed_seed)


def arrays_seeded_when_made(seed):
    return CountdownsInArrays(16, fixed_seed=seed)


def vec_env(normalised=False):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = DummyVecEnv([Countdown] * 16)
    return VecNormalize(env) if normalised else env


def hoppers():
    return gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("Hopper-v4")] * 3)
