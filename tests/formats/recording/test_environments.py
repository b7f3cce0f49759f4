"""What a recording stores of each kind of Gymnasium environment."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import assert_same
from recorded_envs import IS_GYMNASIUM_0, Diarist, assert_as_in_diaries, diarists, play
from toy_envs import Nested
from wayward_envs import Doubled, Restarting, Ticker

import rollpack
from rollpack.common import trees
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.errors import CollectionError, InputError

MODES = ["SameStep", *(pytest.param(mode, marks=pytest.mark.current) for mode in ("NextStep", "Disabled"))]
FrameStack = wrappers.FrameStack if IS_GYMNASIUM_0 else wrappers.FrameStackObservation


def vector(kind, makers, mode, **options):
    return kind(makers, **options) if IS_GYMNASIUM_0 else kind(makers, autoreset_mode=mode, **options)


def closed(env, folder):
    env.close()
    assert not verify(folder).problems
    return rollpack.load(folder)


def assert_carts_move_by_their_velocity(data):
    for episode in data:
        position, velocity = episode.observations[:, 0], episode.observations[:, 1]
        np.testing.assert_allclose(np.diff(position), 0.02 * velocity[:-1], atol=1e-6)


class Screen(Ticker):
    """Observes a picture whose brightness is one more than its number of steps."""

    def __init__(self, length=20, reuses=False):
        super().__init__(length=length)
        self.observation_space, self.reuses = spaces.Box(0, 255, (32, 32), np.uint8), reuses
        self.picture = np.zeros((32, 32), np.uint8)

    def observe(self):
        self.picture[:] = self.steps + 1
        return self.picture if self.reuses else self.picture.copy()


gymnasium.register("RecordedScreen-v0", Screen, disable_env_checker=True)


def test_a_single_environment_with_resets_in_mid_episode(tmp_path):
    bare = Diarist()
    env = rollpack.record(bare, tmp_path)
    for steps in (4, 0, 17, 8):
        play(env, steps)
    data = closed(env, tmp_path)
    assert_as_in_diaries(data, [bare.diary])
    assert data.run_steps.tolist() == np.cumsum(data.lengths).tolist() and data.total_steps == 29
    assert [each.seed for each in data[:3]] == [0, None, 0]
    assert data.complete and data.recipe is None


def test_everything_passes_through_unchanged(tmp_path):
    plain, recorded = gymnasium.make("CartPole-v1"), rollpack.record(gymnasium.make("CartPole-v1"), tmp_path)
    assert recorded.spec == plain.spec and recorded.observation_space == plain.observation_space
    np.testing.assert_equal(recorded.reset(seed=3, options={"low": -0.01}), plain.reset(seed=3, options={"low": -0.01}))
    np.testing.assert_equal(recorded.step(1), plain.step(1))
    recorded.close()
    bare = Diarist()
    env = rollpack.record(bare, tmp_path / "other")
    assert env.reset()[0] is bare.observation and env.step(np.zeros(2, np.float32))[4] is bare.info
    env.close()


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_environment(tmp_path, kind, mode):
    # A worker's environment that reuses its observation has overwritten the final one before anyone can see it.
    reuses = kind is SyncVectorEnv or mode != "SameStep"
    env = rollpack.record(vector(kind, diarists(3, reuses=reuses), mode, copy=False), tmp_path)
    env.reset(seed=0)
    for step in range(30):
        if kind is AsyncVectorEnv and step % 2:
            env.step_async(env.action_space.sample())
            _, _, terminated, truncated, _ = env.step_wait()
        else:
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if step == 13:
            env.reset()
        elif step == 20 and not IS_GYMNASIUM_0:
            env.reset(options={"reset_mask": np.array([False, True, False]) | terminated | truncated})
        elif mode == "Disabled" and any(terminated | truncated):
            env.reset(options={"reset_mask": terminated | truncated})
    diaries = env.get_attr("diary")
    data = closed(env, tmp_path)
    assert_as_in_diaries(data, diaries)
    assert (np.diff(data.run_steps) >= 0).all() and data.run_steps[-1] == data.total_steps
    assert (data.total_steps == 90) == (mode != "NextStep")


@pytest.mark.current
def test_a_vector_environment_that_ignores_the_mask_and_lists_its_infos(tmp_path):
    env = rollpack.record(wrappers.vector.DictInfoToList(gymnasium.make_vec("CartPole-v1", 2)), tmp_path)
    env.reset(seed=0)
    for step in range(40):
        env.step(np.ones(2, int))
        if step == 3:
            env.reset(options={"reset_mask": np.array([True, False])})
    data = closed(env, tmp_path)
    assert data.lengths[:2].tolist() == [4, 4] and len(data) > 6
    assert_carts_move_by_their_velocity(data)
    assert data.make_env().spec.id == "CartPole-v1"


@pytest.mark.parametrize("maker", ["make_vec", "EnvPool"])
def test_vector_environments_of_other_makers(tmp_path, maker):
    if maker == "EnvPool":
        import envpool

        bare = envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1)
        bare.close = lambda: None  # Its own fails under Gymnasium 0.29.
    else:
        bare = gymnasium.make_vec("CartPole-v1", 2, "sync")
    env = rollpack.record(bare, tmp_path)
    env.reset()
    for _ in range(40):
        env.step(np.ones(2, int))
    data = closed(env, tmp_path)
    assert len(data) > 6
    assert_carts_move_by_their_velocity(data)


@pytest.mark.current
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_vector_environment_of_ale(tmp_path, mode):
    from ale_py import AtariVectorEnv

    env = AtariVectorEnv("pong", 2, num_threads=1, autoreset_mode=mode, max_num_frames_per_episode=200, noop_max=0)
    env = rollpack.record(env, tmp_path)
    env.reset(seed=0)
    for _ in range(110):
        env.step(np.zeros(2, np.int64))
    assert not hasattr(env, "send")
    data = closed(env, tmp_path)
    assert len(data) == 6 and len(set(data.lengths[:4])) == 1
    for episode in data:
        assert_same(episode.observations[1:, :-1], episode.observations[:-1, 1:])


def test_nested_spaces_with_images(tmp_path):
    env = rollpack.record(Nested(), tmp_path)
    env.action_space.seed(0)
    observations, actions = [copy.deepcopy(env.reset(seed=3)[0])], []
    for _ in range(5):
        actions.append(env.action_space.sample())
        observations.append(copy.deepcopy(env.step(copy.deepcopy(actions[-1]))[0]))
    [episode] = closed(env, tmp_path)
    for stored, given in ((episode.observations, observations), (episode.actions, actions)):
        for keys, rows in trees.leaves_by_keys(stored).items():
            np.testing.assert_array_equal(rows, [trees.value_at(each, keys) for each in given])


def test_dict_and_text_observations_of_a_vector_environment(tmp_path):
    class Talkative(gymnasium.ObservationWrapper):
        observation_space = spaces.Dict(state=Diarist.observation_space, words=spaces.Text(9, charset="step 012345"))

        def observation(self, observation):
            return {"state": observation, "words": f"step {observation[2]:.0f}"}

    env = rollpack.record(vector(SyncVectorEnv, [lambda: Talkative(Diarist())] * 2, "SameStep"), tmp_path)
    env.reset()
    for _ in range(2):
        env.step(env.action_space.sample())
    observations = closed(env, tmp_path)[0].observations
    assert observations["words"].tolist() == ["step 0", "step 1", "step 2"]
    assert observations["state"][:, 2].tolist() == [0, 1, 2]


@pytest.mark.parametrize("padding", ["reset", pytest.param("zero", marks=pytest.mark.current)])
def test_stacked_frames_are_stored_once(tmp_path, padding):
    def make():
        options = {} if IS_GYMNASIUM_0 else {"padding_type": padding}
        return FrameStack(gymnasium.make("RecordedScreen-v0"), 3, **options)

    plain = make()
    expected = np.array([plain.reset()[0], *(plain.step(0)[0] for _ in range(20))])
    env = rollpack.record(vector(SyncVectorEnv, [make] * 2, "SameStep"), tmp_path)
    env.reset()
    for _ in range(40):
        env.step(np.zeros(2, int))
    data = closed(env, tmp_path)
    assert open_dataset(tmp_path).layout.columns["observations"].shape == (32, 32) and len(data) == 4
    for episode in data:
        assert_same(episode.observations, expected)


def test_stacks_that_a_wrapper_has_changed_are_stored_whole(tmp_path):
    class Reversed(gymnasium.ObservationWrapper):
        def observation(self, observation):
            return np.array(observation)[::-1]

    env = play(rollpack.record(Reversed(FrameStack(gymnasium.make("RecordedScreen-v0"), 3)), tmp_path), 4)
    assert closed(env, tmp_path)[0].observations[-1, :, 0, 0].tolist() == [5, 4, 3]


def test_stacks_that_do_not_overlap_are_refused(tmp_path):
    env = rollpack.record(FrameStack(gymnasium.make("RecordedScreen-v0", reuses=True), 3), tmp_path)
    with pytest.raises(CollectionError, match="a stack of frames does not follow from the one before"):
        play(env, 4).close()


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_an_environment_that_resets_itself_within_a_step(tmp_path, key):
    env = rollpack.record(Restarting(key), tmp_path)
    env.reset()
    for _ in range(7):
        env.step(0)
    observations = [each.observations.ravel().tolist() for each in closed(env, tmp_path)]
    assert observations == [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1]]


def test_gymnasiums_wrapper_that_resets(tmp_path):
    bare = Diarist()
    env = rollpack.record((wrappers.AutoResetWrapper if IS_GYMNASIUM_0 else wrappers.Autoreset)(bare), tmp_path)
    env.reset()
    for _ in range(20):
        env.step(env.action_space.sample())
    assert_as_in_diaries(closed(env, tmp_path), [bare.diary])


def test_a_final_observation_that_a_wrapper_has_missed_is_refused(tmp_path):
    env = rollpack.record(Doubled(Restarting()), tmp_path)
    with pytest.raises(InputError, match="Doubled changes observations, but not the final ones"):
        play(env, 3)
    assert closed(env, tmp_path)[0].observations.ravel().tolist() == [0, 2, 4]


def test_a_vector_environment_that_hides_its_final_observations_is_refused(tmp_path):
    class Secretive(SyncVectorEnv):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    env = rollpack.record(vector(Secretive, [Ticker], "SameStep"), tmp_path)
    with pytest.raises(InputError, match="does not give the final observation"):
        play(env, 3)
    assert closed(env, tmp_path)[0].observations.ravel().tolist() == [0, 1, 2]


def test_a_step_needs_a_reset_before_it_and_an_open_recording(tmp_path):
    env = rollpack.record(Ticker(length=1), tmp_path)
    with pytest.raises(InputError, match="begins with a reset"):
        env.step(0)
    env.reset()
    env.step(0)
    with pytest.raises(InputError, match="The episode has ended, so call reset"):
        env.step(0)
    assert closed(env, tmp_path).lengths.tolist() == [1]
    env.close()
    with pytest.raises(InputError, match="is closed"):
        env.reset()


def test_no_step_is_stored_across_one_that_was_interrupted(tmp_path, caplog):
    class Interrupted(Ticker):
        def step(self, action):
            result = super().step(action)
            if action == 1:
                raise KeyboardInterrupt
            return result

    env = rollpack.record(Interrupted(length=5), tmp_path)
    env.reset()
    env.step(0)
    with pytest.raises(KeyboardInterrupt):
        env.step(1)
    while not env.step(0)[2]:
        pass
    env.reset()
    env.step(0)
    data = closed(env, tmp_path)
    assert [each.observations.ravel().tolist() for each in data] == [[0, 1], [0, 1]]
    assert "was interrupted" in caplog.text


@pytest.mark.parametrize(
    ("action", "change", "message"),
    [
        (2, {}, "2 lies outside that"),
        (0.5, {}, r"actions, whose space is Discrete\(2\): 0.5 does not fit"),
        (None, {}, "None is not made of numbers"),
        (0, {0: np.zeros(2)}, r"observations, whose space is float64\[1\]: it has the shape \[2\]"),
        (0, {1: float("nan")}, "rewards that are NaN or infinite"),
    ],
)
def test_a_value_that_cannot_be_stored_is_refused_and_the_steps_before_are_kept(tmp_path, action, change, message):
    bare = Ticker(length=9)
    env = play(rollpack.record(bare, tmp_path), 2)
    bare.step = lambda action: [change.get(at, value) for at, value in enumerate(Ticker.step(bare, action))]
    with pytest.raises(InputError, match=message):
        env.step(action)
    assert closed(env, tmp_path).lengths.tolist() == [2]


def test_values_take_the_form_of_their_spaces(tmp_path):
    env = rollpack.record(gymnasium.make("Pendulum-v1"), tmp_path)
    env.reset()
    env.step([0.1])
    env.step(np.array([5.0]))
    assert_same(closed(env, tmp_path)[0].actions, np.array([[0.1], [5]], np.float32))


@pytest.mark.parametrize("kind", [None, SyncVectorEnv, AsyncVectorEnv])
def test_make_env_gives_the_environment_with_its_arguments_and_wrappers(tmp_path, kind):
    def make():
        return wrappers.RecordEpisodeStatistics(FrameStack(gymnasium.make("Pendulum-v1", g=3, max_episode_steps=4), 2))

    env = rollpack.record(vector(kind, [make], "SameStep") if kind else make(), tmp_path)
    data = closed(play(env, 4), tmp_path)
    again = data.make_env()
    results = [again.reset(seed=0), *(again.step(action) for action in data[0].actions)]
    assert_same(np.array([result[0] for result in results]), data[0].observations)
    assert results[-1][3]


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_make_env_refuses_an_environment_that_it_cannot_make_as_it_was(tmp_path, kind):
    def make():
        return wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: 0.0)

    data = closed(play(rollpack.record(kind([make]), tmp_path), 2), tmp_path)
    assert "Pendulum-v1" in repr(data) and "which had TransformReward" in (tmp_path / "README.md").read_text()
    with pytest.raises(InputError, match="which had TransformReward"):
        data.make_env()


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [(lambda env: env.unwrapped, "no time limit"), (lambda env: wrappers.TimeLimit(env, 500), "a TimeLimit around")],
)
def test_make_env_never_gives_another_time_limit(tmp_path, change, obstacle):
    data = closed(play(rollpack.record(change(gymnasium.make("Pendulum-v1")), tmp_path), 2), tmp_path)
    with pytest.raises(InputError, match=obstacle):
        data.make_env()


@pytest.mark.current
def test_make_env_gives_a_wrapper_its_shape_as_a_tuple(tmp_path):
    env = rollpack.record(wrappers.ReshapeObservation(gymnasium.make("Pendulum-v1"), (3, 1)), tmp_path)
    assert closed(play(env, 2), tmp_path).make_env().observation_space.shape == (3, 1)


def test_what_cannot_be_recorded_is_refused_before_anything_is_written(tmp_path):
    record = functools.partial(rollpack.record, output=tmp_path / "data")
    graphs = Ticker()
    graphs.observation_space = spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(InputError, match="record takes a Gymnasium Env"):
        record("CartPole-v1")
    with pytest.raises(InputError, match="cannot be stored in columns"):
        record(graphs)
    with pytest.raises(InputError, match="compression takes gzip or zstd"):
        record(Ticker(), compression="lz4")
    assert not list(tmp_path.iterdir())
