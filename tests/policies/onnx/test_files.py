"""The files of an ONNX model: where they may come from, what they may read, and the copy that a dataset keeps."""

import os
import shutil
import tracemalloc

import gymnasium
import lab_envs  # noqa: F401 - registers them
import numpy as np
import onnx
import pytest
from helpers import cli, first_columns, info, public_policy, resolved_for
from hub_server import files_of
from onnx import TensorProto, helper, numpy_helper

import rollpack
from rollpack.policies.runtime.on_onnxruntime import open_session

WEIGHTS = np.array([[0, 0], [0, 0], [-1, 1], [-1, 1]], np.float32)


def linear_model(nodes=None):
    graph = helper.make_graph(
        nodes or [helper.make_node("MatMul", ["obs", "weights"], ["logits"])],
        "linear",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, 4])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 2])],
        [numpy_helper.from_array(WEIGHTS, "weights")],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def point_elsewhere(tensor, location):
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))


def save(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "agent.onnx").write_bytes(model.SerializeToString())
    return folder / "agent.onnx"


def with_weights_beside(folder, location="agent.onnx.data"):
    model = linear_model()
    point_elsewhere(model.graph.initializer[0], location)
    (folder / location).parent.mkdir(parents=True)
    (folder / location).write_bytes(WEIGHTS.tobytes())
    return save(model, folder)


@pytest.mark.slow
def test_it_is_pinned_and_kept_with_its_weights(tmp_path):
    path = with_weights_beside(tmp_path / "model", "weights/all.bin")
    data = rollpack.collect(path, tmp_path / "data", env="CartPole-v1", episodes=2, deterministic=True, workers=1)
    for episode in data:
        assert episode.actions.tolist() == (episode.observations[:-1] @ WEIGHTS).argmax(1).tolist()
    pinned = data.recipe["sources"]["default"]
    assert (pinned["outputs"], pinned["tile"]) == ("logits", 128)

    (tmp_path / "model/weights/all.bin").write_bytes((-WEIGHTS).tobytes())
    assert resolved_for(path, env__id="CartPole-v1").recipe.sources["default"].config_sha256 != pinned["config_sha256"]
    shutil.rmtree(tmp_path / "model")
    assert first_columns(data.path / "recipe.toml")["actions"].tolist() == data[0].actions.tolist()
    assert "sound" in cli("verify", data.path).stdout


@pytest.mark.slow
@pytest.mark.current
def test_from_the_hub(tmp_path, hub):
    with_weights_beside(tmp_path / "repository/onnx")
    hub.add("lab/agent", files_of(tmp_path / "repository") | {"config.json": b"{}", "video.mp4": b""})
    cli("collect", "hf:lab/agent", "--env", "CartPole-v1", "-o", tmp_path / "data", env=hub.environment)
    assert hub.downloads == ["onnx/agent.onnx", "onnx/agent.onnx.data"] and info(tmp_path / "data")["complete"]


def test_it_can_be_chosen_beside_other_files(tmp_path):
    save(linear_model(), tmp_path)
    (tmp_path / "agent.pt").touch()
    assert resolved_for(tmp_path, env__id="CartPole-v1").recipe.sources["default"].checkpoint_file == "agent.onnx"


@pytest.mark.parametrize("place", ["initializer", "branch"])
@pytest.mark.parametrize("location", ["../secret", "{folder}/secret", "a/../../secret", "link"])
def test_it_reads_nothing_outside_its_folder(tmp_path, place, location):
    (tmp_path / "secret").write_bytes(WEIGHTS.tobytes())
    model = linear_model()
    tensor = model.graph.initializer[0]
    if place == "branch":
        constant = helper.make_node("Constant", [], ["inner"], value=tensor)
        branch = helper.make_graph([constant], "branch", [], [helper.make_empty_tensor_value_info("inner")])
        model.graph.node.append(helper.make_node("If", ["flag"], ["chosen"], then_branch=branch, else_branch=branch))
        tensor = model.graph.node[1].attribute[0].g.node[0].attribute[0].t
    point_elsewhere(tensor, location.format(folder=tmp_path))
    path = save(model, tmp_path / "model")
    (tmp_path / "model/link").symlink_to(tmp_path / "secret")
    with pytest.raises(rollpack.InputError, match=r"outside its folder|leads out of the model's folder"):
        resolved_for(path, env__id="CartPole-v1")


@pytest.mark.parametrize("domain", ["com.microsoft", "ai.onnx.contrib"])
@pytest.mark.parametrize("in_function", [False, True])
def test_it_runs_no_custom_operator(tmp_path, domain, in_function):
    node = helper.make_node("FusedMatMul", ["obs", "weights"], ["logits"], domain=domain)
    model = linear_model([helper.make_node("Own", node.input, node.output, domain="own") if in_function else node])
    model.opset_import.extend([helper.make_opsetid(domain, 1), helper.make_opsetid("own", 1)])
    if in_function:
        model.functions.append(helper.make_function("own", "Own", node.input, node.output, [node], model.opset_import))
    with pytest.raises(rollpack.InputError, match=f"custom operators .{domain}.FusedMatMul"):
        resolved_for(save(model, tmp_path), env__id="CartPole-v1")


@pytest.mark.parametrize(
    ("overrides", "cause", "spaces"),
    [
        ({"env__id": "Pendulum-v1"}, "none of its inputs", r"float32\[3\], and takes float32\[1\]"),
        ({"env__id": "InvertedPendulum-v4"}, "set outputs", r"float32\[4\], and takes float32\[1\]"),
        ({"env__id": "CartPole-v1", "outputs": "gaussian"}, "for continuous actions", r"Discrete\(2\)"),
        ({"env__id": "CartPole-v1", "record__values": True}, "record.values needs", r"Discrete\(2\)"),
    ],
)
def test_a_misfit_shows_the_model_beside_the_spaces(tmp_path, overrides, cause, spaces):
    model = r"takes obs float32\[1, 4\], and gives logits float32\[1, 2\]"
    with pytest.raises(rollpack.InputError, match=f"{cause}.*{model}.*{spaces}"):
        resolved_for(save(linear_model(), tmp_path), **overrides)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("agent.onnx", b"", "not a whole ONNX model"),
        ("agent.onnx", linear_model().SerializeToString()[:60], "not a whole ONNX model"),
        ("agent.onnx", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("agent.onnx.data", None, "agent.onnx.data, which is missing"),
        ("agent.onnx.data", b"short", "cannot load the model|too short"),
    ],
    ids=["empty", "cut", "pointer", "no weights", "short weights"],
)
def test_damaged_files(tmp_path, file, content, message):
    path = with_weights_beside(tmp_path / "model")
    (path.parent / file).unlink()
    if content is not None:
        (path.parent / file).write_bytes(content)
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for(path, env__id="CartPole-v1")


class Quadruped(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (48,))
    action_space = gymnasium.spaces.Box(-1, 1, (12,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


gymnasium.register("Quadruped-v0", Quadruped, max_episode_steps=10)


@pytest.mark.parametrize("portable", [False, True])
def test_a_public_model_with_a_fixed_batch_runs_in_tiles(portable):
    path = public_policy("mujoco_playground/go1_policy.onnx")
    assert resolved_for(path, env__id="Quadruped-v0").recipe.sources["default"].tile == 128
    columns = first_columns(path, env__id="Quadruped-v0", portable=portable)
    as_exported = open_session(onnx.load(path).SerializeToString())
    expected = [as_exported.run(None, {"obs": row[None]})[0][0] for row in columns["observations"][:-1]]
    np.testing.assert_allclose(columns["actions"], expected, atol=1e-4)


def with_inputs(inputs, outputs):
    """Each output is a copy of an input. Both go by name, with a size for each input."""
    graph = helper.make_graph(
        [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()],
        "copies",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size]) for name, size in inputs.items()],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, inputs[source]])
            for name, source in outputs.items()
        ],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize(("name", "size"), [("masks", 1), ("extra", 1), ("prev_action", 2)])
def test_an_input_that_is_no_state_is_not_fed_from_an_output(tmp_path, name, size):
    model = with_inputs({"obs": 4, name: size}, {"features": "obs", "action": name})
    with pytest.raises(rollpack.InputError, match=f"its input {name} .* is neither in the observation nor a state"):
        resolved_for(save(model, tmp_path), env__id="CartPole-v1")


def test_a_state_is_not_taken_for_the_key_that_its_name_ends_in(tmp_path):
    inputs = {"hidden_obs": 3, "x_obs": 3, "action_mask": 5}
    model = with_inputs(inputs, {"logits": "action_mask", "hidden_obs_out": "x_obs"})
    path = save(model, tmp_path)
    columns = first_columns(path, env__id="Masked-v0", deterministic=True, record__rnn_state=True)
    assert columns["infos/rnn_state"][1:].tolist() == columns["observations/obs"][:-2].tolist()


@pytest.mark.parametrize("name", ["agent.onnx", "agent.onnx.data"])
def test_a_file_too_large_to_be_a_model_is_refused_unread(tmp_path, name):
    path = with_weights_beside(tmp_path / "model")
    os.truncate(path.with_name(name), 3 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(rollpack.InputError, match=rf"{name} has 3\.0 GB"):
            resolved_for(path, env__id="CartPole-v1")
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
