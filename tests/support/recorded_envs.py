"""Environments that keep a log of their own, to compare a recording with."""

import gymnasium
import numpy as np
from gymnasium import spaces

IS_GYMNASIUM_0 = gymnasium.__version__.startswith("0.")


class Diarist(gymnasium.Env):
    """Observes its lane, its episode and its step. It reuses its observation and its info, and spoils each action."""

    observation_space = spaces.Box(0, np.inf, (3,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, lane=0, reuses=True):
        self.lane, self.reuses = lane, reuses
        self.observation, self.info, self.diary = np.zeros(3), {}, []

    def observe(self):
        self.observation[:] = self.lane, len(self.diary), len(self.diary[-1]["actions"])
        self.diary[-1]["observations"].append(self.observation.tolist())
        return self.observation if self.reuses else self.observation.copy()

    def reset(self, *, seed=None, options=None):
        self.diary.append({"observations": [], "actions": [], "rewards": [], "ending": [False, True]})
        return self.observe(), {}

    def step(self, action):
        episode, number = self.diary[-1], len(self.diary) + self.lane
        episode["actions"].append(action.tolist())
        episode["rewards"].append(float(action[0] > 0) + len(episode["actions"]))
        action[:] = 9
        if len(episode["actions"]) <= number % 5:
            return self.observe(), episode["rewards"][-1], False, False, self.info
        episode["ending"] = [number % 2 == 0, number % 2 == 1]
        return self.observe(), episode["rewards"][-1], *episode["ending"], self.info


def diarists(count, **kwargs):
    return [lambda lane=lane: Diarist(lane, **kwargs) for lane in range(count)]


def assert_as_in_diaries(data, diaries):
    def as_logged(episode):
        columns = {name: getattr(episode, name).tolist() for name in ("observations", "actions", "rewards")}
        return columns | {"ending": [episode.terminations[-1], episode.truncations[-1]]}

    expected = [episode for diary in diaries for episode in diary if episode["actions"]]
    assert expected
    assert sorted(map(as_logged, data), key=lambda episode: episode["observations"][0]) == expected


def play(env, steps):
    """Takes random steps in a single environment, from a reset on."""
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return env
