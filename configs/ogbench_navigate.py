"""The task and the policy of OGBench's `navigate` datasets: a point that goes from one random goal to the next."""

import gymnasium
import numpy as np


class RandomGoals(gymnasium.Wrapper):
    """Starts in any free cell, and draws a new goal at each arrival. No goal lies in a straight corridor."""

    def __init__(self, env):
        super().__init__(env)
        walls = env.unwrapped.maze_map
        self.free_cells = [(row, column) for row, column in np.argwhere(walls == 0).tolist()]
        self.goal_cells = [cell for cell in self.free_cells if not is_straight_corridor(walls, *cell)]
        self.rng = np.random.default_rng()
        # The maze would draw from np.random, which the seed of a reset does not reach.
        env.unwrapped.add_noise = self.near

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        task = {"init_ij": self.one_of(self.free_cells), "goal_ij": self.one_of(self.goal_cells)}
        observation, info = self.env.reset(seed=seed, options={"task_info": task} | (options or {}))
        # The maze reports these only after a step, and OGBench's files have them for the first observation too.
        data = self.unwrapped.data
        return observation, info | {"qpos": data.qpos.copy(), "qvel": data.qvel.copy()}

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info["success"]:
            maze = self.unwrapped
            maze.set_goal(goal_xy=self.near(maze.ij_to_xy(self.one_of(self.goal_cells))))
        return observation, reward, terminated, truncated, info

    def one_of(self, cells):
        return cells[self.rng.integers(len(cells))]

    def near(self, centre):
        """A point up to 1 from a cell's centre along each axis, as OGBench places its starts and goals."""
        return centre + self.rng.uniform(-1, 1, 2)


def is_straight_corridor(walls, row, column):
    around = [walls[row - 1, column], walls[row + 1, column], walls[row, column - 1], walls[row, column + 1]]
    return around in ([1, 1, 0, 0], [0, 0, 1, 1])


class Oracle:
    """Heads for the centre of the next cell on a shortest path to the goal. The recipe adds the noise."""

    def begin_episode(self, env):
        return env.unwrapped

    def __call__(self, position, maze, rng):
        subgoal, _ = maze.get_oracle_subgoal(position, maze.cur_goal_xy)
        offset = subgoal - position
        distance = np.linalg.norm(offset)
        # The last value is the action's log-probability, since the choice is certain.
        return offset / distance if distance else offset, maze, 0.0


def make_oracle(observation_space, action_space):
    return Oracle()
