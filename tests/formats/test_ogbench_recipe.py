"""The recipe for pointmaze-medium-navigate and its export, against OGBench itself and against a plain loop."""

import importlib.util

import gymnasium
import numpy as np
import pytest
from helpers import ROOT, assert_same, cli, is_reproducible, needs

import rollpack
from rollpack.recipes.request import read_request

pytestmark = pytest.mark.peers

RECIPE = ROOT / "configs/ogbench-pointmaze.toml"
IMPORTS = ["ogbench", str(ROOT / "configs/ogbench_navigate.py")]
TRAIN = "pointmaze-medium-navigate-v0"
VALIDATION = f"{TRAIN}-val"
EPISODES, ROWS = 60, 1001
# These are read off the maze's map, as (row, column).
CORRIDORS = {(3, 3), (4, 5), (5, 1), (5, 6), (6, 2)}
FREE_CELLS = 26


@pytest.fixture(scope="module")
def ogbench():
    needs(importlib.util.find_spec("ogbench"), "ogbench")
    import ogbench

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ogbench.utils, "download_datasets", lambda *_: pytest.fail("OGBench began a download"))
        yield ogbench


@pytest.fixture(scope="module")
def suite(ogbench, tmp_path_factory):
    budgets = {f"tasks.{TRAIN}.sources.train.episodes": EPISODES, f"tasks.{VALIDATION}.sources.validation.episodes": 3}
    return rollpack.collect(RECIPE, tmp_path_factory.mktemp("suite"), workers=2, settings=budgets)


@pytest.fixture(scope="module")
def export(suite, tmp_path_factory):
    """The training file, which has the validation file beside it."""
    folder = tmp_path_factory.mktemp("export")
    cli("export", suite[TRAIN].path.parent, "--to", "ogbench", "-o", folder)
    return str(folder / f"{TRAIN}.npz")


def plain_loop(episodes):
    """The positions and the arrivals of episodes that follow OGBench's description, with nothing of rollpack's."""
    np.random.seed(0)
    env = gymnasium.make("pointmaze-medium-v0", terminate_at_goal=False, max_episode_steps=ROWS)
    maze = env.unwrapped
    free = [tuple(cell) for cell in np.argwhere(maze.maze_map == 0).tolist()]
    goals = [cell for cell in free if cell not in CORRIDORS]
    positions, arrivals = np.zeros((episodes, ROWS, 2)), np.zeros(episodes)
    for episode in range(episodes):
        task = {"init_ij": free[np.random.choice(len(free))], "goal_ij": goals[np.random.choice(len(goals))]}
        positions[episode, 0], _ = env.reset(seed=episode, options={"task_info": task})
        for row in range(1, ROWS):
            offset = maze.get_oracle_subgoal(maze.get_xy(), maze.cur_goal_xy)[0] - maze.get_xy()
            action = np.clip(offset / np.linalg.norm(offset) + 0.5 * np.random.randn(2), -1, 1)
            positions[episode, row], _, _, _, info = env.step(action)
            if info["success"]:
                arrivals[episode] += 1
                maze.set_goal(goals[np.random.choice(len(goals))])
    return positions, arrivals


def cell_shares(positions):
    """The share of each episode's rows that lies in each of the 64 cells, which are 4 wide."""
    column, row = np.moveaxis((positions + 6) // 4, -1, 0).astype(int)
    return np.array([np.bincount(cells, minlength=64) / ROWS for cells in 8 * row + column])


def step_lengths(positions):
    return np.linalg.norm(np.diff(positions, axis=1), axis=-1)


def assert_same_means(first, second):
    """Each has a value for each episode. Their means may differ by four standard errors."""
    error = np.sqrt(first.var(axis=0) / len(first) + second.var(axis=0) / len(second))
    assert (abs(first.mean(axis=0) - second.mean(axis=0)) <= 4 * error).all()


def test_coverage_and_step_lengths_agree_with_a_plain_loop(suite, export):
    ours = np.load(export)["observations"].reshape(EPISODES, ROWS, 2)
    theirs, arrivals = plain_loop(EPISODES)
    assert cell_shares(ours).any(axis=0).sum() == FREE_CELLS
    assert_same(cell_shares(ours).any(axis=0), cell_shares(theirs).any(axis=0))
    assert_same_means(cell_shares(ours), cell_shares(theirs))
    assert_same_means((cell_shares(ours) > 0).sum(axis=1), (cell_shares(theirs) > 0).sum(axis=1))
    assert_same_means(suite[TRAIN].returns, arrivals)
    assert_same_means(step_lengths(ours).mean(axis=1), step_lengths(theirs).mean(axis=1))
    levels = np.linspace(0.05, 0.95, 19)
    quantiles = [np.quantile(step_lengths(positions), levels) for positions in (ours, theirs)]
    np.testing.assert_allclose(*quantiles, atol=0.002)


def test_any_free_cell_is_a_start_and_any_outside_a_corridor_is_a_goal(suite):
    env = suite[TRAIN].make_env(imports=IMPORTS)
    maze = env.unwrapped
    starts, goals, later_goals = set(), set(), set()
    for seed in range(300):
        starts.add(maze.xy_to_ij(env.reset(seed=seed)[0]))
        goals.add(maze.xy_to_ij(maze.cur_goal_xy))
        maze.set_xy(maze.cur_goal_xy)
        env.step(np.zeros(2, np.float32))
        later_goals.add(maze.xy_to_ij(maze.cur_goal_xy))
    assert len(starts) == FREE_CELLS and not any(maze.maze_map[cell] for cell in starts)
    assert goals == later_goals == starts - CORRIDORS


def test_the_recipe_has_the_published_sizes():
    recipes = read_request(RECIPE, {}).recipes
    budgets = {task: [source.budget.episodes for source in each.sources.values()] for task, each in recipes.items()}
    assert budgets == {TRAIN: [1000], VALIDATION: [100]}


def test_episodes_repeat_and_replay(suite, tmp_path):
    assert all(map(is_reproducible, suite.values()))
    # One maze now serves all three episodes, where each had its own before.
    again = rollpack.collect(RECIPE, tmp_path, tasks=[TRAIN], episodes=3, workers=1, settings={"run.lanes": 1})
    assert again[TRAIN].digest == suite[TRAIN][:3].digest
    assert not {each.seed for each in suite[TRAIN]} & {each.seed for each in suite[VALIDATION]}
    imports = [word for module in IMPORTS for word in ("--import", module)]
    assert "all match" in cli("verify", suite[VALIDATION].path, "--replay", "all", *imports).stdout


def test_ogbench_loads_the_export(ogbench, suite, export):
    loaded = ogbench.load_dataset(export, add_info=True)
    episodes = list(suite[TRAIN])
    assert_same(loaded["observations"], np.concatenate([each.observations[:-1] for each in episodes]))
    assert_same(loaded["next_observations"], np.concatenate([each.observations[1:] for each in episodes]))
    assert_same(loaded["actions"], np.concatenate([each.actions for each in episodes]))
    assert_same(loaded["terminals"], np.tile(np.arange(1000) == 999, EPISODES).astype("f4"))
    # The point's position is all that it observes.
    assert_same(loaded["qpos"], loaded["observations"])
    assert_same(loaded["qvel"][1:1000], episodes[0].infos["qvel"][:-1])
    compact = ogbench.load_dataset(export, compact_dataset=True)
    assert (len(compact["observations"]), compact["valids"].sum()) == (EPISODES * ROWS, EPISODES * 1000)


def test_ogbench_finds_the_validation_file_and_labels_a_single_task(ogbench, suite, export):
    name = "pointmaze-medium-navigate-singletask-task1-v0"
    env, train, validation = ogbench.make_env_and_datasets(name, dataset_path=export)
    assert_same(validation["actions"], np.concatenate([each.actions for each in suite[VALIDATION]]))
    is_at_goal = np.linalg.norm(train["observations"] - env.unwrapped.cur_goal_xy, axis=1) <= 1
    assert is_at_goal.any()
    np.testing.assert_array_equal(train["rewards"], is_at_goal - 1)


def test_the_export_comes_back_with_its_digest(suite, export, tmp_path):
    assert rollpack.import_dataset(export, tmp_path / "again").digest == suite[TRAIN].digest


def test_an_import_has_the_transitions_that_ogbench_loads(ogbench, export, tmp_path):
    with np.load(export) as file:
        np.savez_compressed(tmp_path / "plain.npz", **{name: file[name] for name in file if "/" not in name})
    data = rollpack.import_dataset(tmp_path / "plain.npz", tmp_path / "data", env="ogbench:pointmaze-medium-v0")
    loaded = ogbench.load_dataset(tmp_path / "plain.npz")
    assert_same(loaded["next_observations"], np.concatenate([each.observations[1:] for each in data]))
    assert_same(loaded["actions"], np.concatenate([each.actions for each in data]))
    assert data.make_env(imports=["ogbench"]).reset(seed=0)[0].shape == (2,)


def test_ogbench_loads_powderworlds_images_and_discrete_actions(ogbench, tmp_path):
    env = gymnasium.make("powderworld-easy-v0")
    actions = [1, 2, 3, 0, 5, 4]
    observations = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)]
    episode = {"observations": observations, "actions": actions, "rewards": [0] * 6, "truncations": np.arange(6) == 5}
    data = rollpack.write([episode], tmp_path / "data", action_space=env.action_space)
    rollpack.export(data, tmp_path / "export.npz", "ogbench")
    loaded = ogbench.load_dataset(tmp_path / "export.npz", ob_dtype=np.uint8, action_dtype=np.int32)
    assert_same(loaded["next_observations"], np.array(observations[1:]))
    assert_same(loaded["actions"], np.int32(actions))
