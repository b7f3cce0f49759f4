"""Parquet files that the `datasets` library has written, with the features of JAT's scripts."""

import numpy as np
import pytest
from helpers import assert_same
from PIL import Image

import rollpack

pytestmark = pytest.mark.peers


def write_config(folder, split, rows):
    import datasets
    from datasets import Sequence, Value

    vectors = Sequence(Sequence(Value("float32")))
    features = {
        "continuous_observations": vectors,
        "continuous_actions": vectors,
        "image_observations": Sequence(datasets.Image()),
        "discrete_actions": Sequence(Value("int64")),
        "rewards": Sequence(Value("float32")),
    }
    table = datasets.Dataset.from_list(rows, datasets.Features({name: features[name] for name in rows[0]}))
    table.to_parquet(folder / f"{split}-00000-of-00001.parquet")
    return folder


def vector_row(length, observations=11, actions=3):
    random = np.random.default_rng(length)
    shapes = {
        "continuous_observations": (length, observations),
        "continuous_actions": (length, actions),
        "rewards": length,
    }
    return {name: random.uniform(-1, 1, shape).astype("f4") for name, shape in shapes.items()}


def test_a_repository_of_several_configs(tmp_path, breakout):
    repository = tmp_path / "jat-dataset"
    fell, lasted = vector_row(30), vector_row(1000)
    write_config(repository / "mujoco-hopper", "train", [fell, lasted])
    write_config(repository / "mujoco-hopper", "test", [fell])
    write_config(repository / "metaworld-reach", "train", [vector_row(100, 39, 4)])
    game = breakout[0]
    pictures = [Image.fromarray(stack.transpose(1, 2, 0)) for stack in game.observations[:-1]]
    row = {"image_observations": pictures, "discrete_actions": game.actions, "rewards": game.rewards}
    write_config(repository / "atari-breakout", "train", [row])
    (repository / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    suite = rollpack.import_dataset(repository, tmp_path / "suite")

    hopper = suite["mujoco-hopper"]
    assert [(each.source, len(each), each.terminations[-1]) for each in hopper] == [
        ("train", 30, True),
        ("train", 1000, False),
        ("test", 30, True),
    ]
    assert_same((hopper[0].rewards, hopper[1].rewards), (fell["rewards"], lasted["rewards"]))
    assert_same(hopper[1].observations[:-1], lasted["continuous_observations"])
    assert hopper.make_env().spec.id == "Hopper-v4" and "license: apache-2.0" in (hopper.path / "README.md").read_text()
    assert suite["metaworld-reach"][0].truncations[-1]

    found = suite["atari-breakout"]
    assert_same((found[0].observations[:-1], found[0].rewards), (game.observations[:-1], game.rewards))
    assert found.specs["actions"] == breakout.specs["actions"] and found[0].seed is None
    assert len(found.join(breakout)) == 4


def test_babyai_comes_back_as_its_environment_gives_it(tmp_path):
    data = rollpack.collect("expert", tmp_path / "data", env="babyai_pickup_loc", episodes=2, workers=1)
    rollpack.export(data, tmp_path / "jat", "jat")
    again = rollpack.import_dataset(tmp_path / "jat", tmp_path / "again")
    assert again.specs["observations"] == data.specs["observations"]
    for found, expected in zip(again, data, strict=True):
        assert_same(
            {key: rows[:-1] for key, rows in found.observations.items()},
            {key: rows[:-1] for key, rows in expected.observations.items()},
        )
        assert found.score == expected.score > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(4, "f4")}, "has 5 rows of actions, where its 4 rewards"),
        ({"continuous_actions": [[0.0] * 3] * 4 + [[0.0]]}, "has continuous_actions whose shape changes"),
        ({"rewards": [0.0, None, 0.0, 0.0, 0.0]}, "has rewards with missing values"),
    ],
)
def test_a_malformed_row(tmp_path, change, message):
    folder = write_config(tmp_path / "config", "train", [vector_row(3), vector_row(5) | change])
    with pytest.raises(rollpack.InputError, match=f"episode 1 of train-00000-of-00001.parquet {message}"):
        rollpack.import_dataset(folder, tmp_path / "data", max_episode_steps=9)


def test_how_episodes_end_is_never_guessed_and_a_file_does_not_name_its_folder(tmp_path):
    [file] = write_config(tmp_path / "alice", "train", [vector_row(3), vector_row(5)]).iterdir()
    with pytest.raises(rollpack.InputError, match=r"which of its episodes terminated.*--max-episode-steps"):
        rollpack.import_dataset(file, tmp_path / "data")
    data = rollpack.import_dataset(file, tmp_path / "data", max_episode_steps=5)
    assert [each.terminations[-1] for each in data] == [True, False]
    assert "alice" not in (data.path / "manifest.json").read_text()


def test_an_episode_of_babyai_without_a_reward_ran_out_of_time(tmp_path):
    rows = [vector_row(2) | {"rewards": [0, reward]} for reward in (0.5, 0)]
    data = rollpack.import_dataset(write_config(tmp_path / "babyai-pickup-loc", "train", rows), tmp_path / "data")
    assert [each.terminations[-1] for each in data] == [True, False]
