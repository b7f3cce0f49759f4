"""An example of a family of tasks: Gymnasium's pendulum, under the gravity of other worlds."""

import gymnasium
from pydantic import Field

from rollpack.collectors.base import ReferenceScores, TaskFamily, TaskList, registered_spec
from rollpack.collectors.gymnasium import GymnasiumCollector
from rollpack.collectors.settings import EnvKeys
from rollpack.common.settings import changed
from rollpack.envs.factories import GymnasiumFactory

GRAVITY = {"pendulum_moon": 1.6, "pendulum_earth": 9.8}
GYMNASIUM_ID = "Pendulum-v1"


class PendulumKeys(EnvKeys):
    gravity: float | None = Field(None, gt=0, description="Pendulum: the acceleration of gravity.")


class PendulumFamily(TaskFamily[PendulumKeys]):
    keys = PendulumKeys

    def claims(self, env):
        return env.id in GRAVITY

    def collector(self, env, record, training):
        # Defaults are filled in, so that the dataset records them.
        env = changed(env, gravity=env.gravity or GRAVITY[env.id], max_episode_steps=env.max_episode_steps or 200)
        factory = GymnasiumFactory(gymnasium.spec(GYMNASIUM_ID), env.max_episode_steps, {"g": env.gravity})
        return GymnasiumCollector(factory, env, record)

    def task_list(self):
        return TaskList("Pendulums", dict.fromkeys(GRAVITY, GYMNASIUM_ID))

    def reference_scores(self, env_id):
        if env_id not in GRAVITY:
            return None
        return ReferenceScores(-1974.0, 0.0, "Upright-normalised", "0 hangs straight down, and 100 stands upright.")

    def gymnasium_spec(self, env):
        return registered_spec(GYMNASIUM_ID, {"g": env.gravity})
