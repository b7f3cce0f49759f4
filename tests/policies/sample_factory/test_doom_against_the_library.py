"""ViZDoom's tasks, their encoder and the bundled policy's score, against the real Sample Factory."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import DEMOS, assert_same, cli, first_episodes, resolved_for, save_experiment

import rollpack
from rollpack.envs.doom.env import DoomEnv
from rollpack.envs.doom.tasks import MULTI_AGENT_TASKS, TASKS, map_path

pytestmark = [pytest.mark.sample_factory, pytest.mark.filterwarnings("ignore:.*WARN")]


@pytest.fixture(autouse=True)
def in_a_spare_folder(tmp_path, monkeypatch):
    """The library's games leave files in the working folder, and what it registers would reach other tests."""
    from sample_factory.algo.utils.context import reset_global_context

    monkeypatch.chdir(tmp_path)
    yield
    reset_global_context()


def real_config(task, **flags):
    from sf_examples.vizdoom.train_vizdoom import parse_vizdoom_cfg

    config = parse_vizdoom_cfg([f"--env={task}"])
    vars(config).update(flags)
    return config


def real_env(config):
    from sf_examples.vizdoom.doom.doom_utils import make_doom_env

    return closing(make_doom_env(config.env, config, None))


def real_model(config):
    from gymnasium.spaces import Dict
    from sample_factory.algo.utils.context import reset_global_context
    from sample_factory.model.actor_critic import create_actor_critic
    from sf_examples.vizdoom.train_vizdoom import register_vizdoom_models

    register_vizdoom_models()
    with real_env(config) as env:
        space = env.observation_space
        model = create_actor_critic(config, space if isinstance(space, Dict) else Dict(obs=space), env.action_space)
    reset_global_context()  # Otherwise rollpack would run the model through the library.
    return model


def as_tensors(observation):
    keyed = observation if isinstance(observation, dict) else {"obs": observation}
    return {key: torch.tensor(value[None]).float() for key, value in keyed.items()}


def test_names_and_maps_are_sample_factorys():
    from sf_examples.vizdoom.doom.doom_utils import DOOM_ENVS

    assert {spec.name for spec in DOOM_ENVS if spec.num_agents == 1} == set(TASKS)
    assert {spec.name for spec in DOOM_ENVS if spec.num_agents > 1} == set(MULTI_AGENT_TASKS)
    their_maps = map_path("doom_battle").parent
    for name, task in TASKS.items():
        assert map_path(name).read_bytes() == (their_maps / task.map_file).read_bytes()


OTHER_FLAGS = [
    ("doom_basic", {"env_frameskip": 7, "res_w": 160, "res_h": 120, "pixel_format": "HWC"}),
    ("doom_battle", {"env_frameskip": 2, "res_w": 84, "res_h": 63, "wide_aspect_ratio": True}),
    # The renderer misses a column of this episode's first picture.
    ("doom_battle2", {"res_w": 256, "res_h": 144, "wide_aspect_ratio": True}),
    ("doom_duel_bots", {"num_bots": 5, "timelimit": 0.7}),
]


@pytest.mark.parametrize(("task", "flags"), [*((task, {}) for task in TASKS), *OTHER_FLAGS], ids=str)
def test_a_whole_episode_is_sample_factorys(task, flags):
    arguments = {key.replace("env_frameskip", "frame_skip"): value for key, value in flags.items()}
    arguments["channels_last"] = arguments.pop("pixel_format", None) == "HWC"
    with real_env(real_config(task, **flags)) as theirs, closing(DoomEnv(task, **arguments)) as ours:
        assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
        ours.action_space.seed(1)
        ours.reset(seed=0)  # The episode that counts is played in a used game.
        for _ in range(20):
            if ours.step(ours.action_space.sample())[2]:
                break
        assert_same(ours.reset(seed=1)[0], theirs.reset(seed=1)[0])
        has_ended = False
        while not has_ended:
            action = ours.action_space.sample()
            observation, reward, terminated, truncated, _ = ours.step(action)
            their_observation, their_reward, has_ended, *_ = theirs.step(action)
            assert reward == pytest.approx(their_reward, abs=1e-12) and (terminated or truncated) == has_ended
            if not truncated:
                assert_same(observation, their_observation)


def assert_logits_match(folder, config, model, **settings):
    """Plays with rollpack, and gives its actions to the library's own environment and model."""
    from sample_factory.model.model_utils import get_rnn_size

    errors = []
    for episode in first_episodes(resolved_for(folder, record__distribution=True, **settings), 2, lanes=2):
        columns, state = episode.arrays, torch.zeros(1, get_rnn_size(config))
        parts = [columns[path] for path in sorted(columns) if path.startswith("actions")]
        with real_env(config) as env, torch.no_grad():
            observation, _ = env.reset(seed=episode.seed)
            for logits, *action in zip(columns["infos/distribution"], *parts, strict=True):
                real = model.eval()(model.normalize_obs(as_tensors(observation)), state)
                state = real["new_rnn_states"]
                errors.append(abs(logits - real["action_logits"][0].numpy()).max())
                observation, *_ = env.step(action if len(action) > 1 else action[0])
        assert columns["infos/distribution"].std(axis=0).max() > 1e-3, "the outputs should depend on the input"
    print(f"Largest error: {max(errors):.1e}")
    assert max(errors) <= 1e-5


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("doom_battle", {}),
        ("doom_duel_bots", {"actor_critic_share_weights": False, "rnn_type": "lstm", "num_bots": 2, "res_w": 96}),
        ("doom_deadly_corridor", {"encoder_conv_architecture": "resnet_impala", "env_frameskip": 2}),
    ],
    ids=str,
)
def test_the_encoder_gives_sample_factorys_logits(tmp_path, task, flags):
    config = real_config(task, rnn_size=32, encoder_conv_mlp_layers=[48], **flags)
    torch.manual_seed(0)
    model = real_model(config)
    with real_env(config) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        seen = [as_tensors(env.step(env.action_space.sample())[0]) for _ in range(15)]
    model.normalize_obs({key: torch.cat([each[key] for each in seen]) for key in seen[0]})  # It trains the statistics.
    folder = save_experiment(tmp_path / "run", vars(config), model.state_dict())
    assert_logits_match(folder, config, model, env__max_episode_steps=40)


def test_the_bundled_policy_gives_sample_factorys_logits():
    config = real_config("doom_basic", **json.loads((DEMOS / "doom/config.json").read_text()))
    model = real_model(config)
    model.load_state_dict(torch.load(next(DEMOS.glob("doom/*/*.pth")))["model"])
    assert_logits_match("demo:doom", config, model, epsilon=0.5)


def test_the_bundled_policy_gets_the_score_of_sample_factorys_evaluation(tmp_path, monkeypatch):
    from sample_factory.enjoy import enjoy
    from sf_examples.vizdoom.doom.doom_gym import VizdoomEnv
    from sf_examples.vizdoom.train_vizdoom import parse_vizdoom_cfg, register_vizdoom_components

    episodes = first_episodes(resolved_for("demo:doom", deterministic=True), 10, lanes=1)
    returns = [episode.arrays["rewards"].sum() for episode in episodes]
    seeds, reset = iter([*(episode.seed for episode in episodes), 0]), VizdoomEnv.reset

    def reset_to_our_next_seed(env, **_):
        """The library's evaluation has no seeds of its own, and only a new game of its takes one."""
        env.close()
        env.initialized, env._num_episodes = False, 0
        return reset(env, seed=next(seeds))

    monkeypatch.setattr(VizdoomEnv, "reset", reset_to_our_next_seed)
    shutil.copytree(DEMOS / "doom", tmp_path / "doom")
    register_vizdoom_components()
    flags = "--env=doom_basic --experiment=doom --no_render --eval_deterministic=True --eval_env_frameskip=4"
    config = parse_vizdoom_cfg([*flags.split(), f"--train_dir={tmp_path}", "--max_num_episodes=10"], evaluation=True)
    assert enjoy(config)[1] == pytest.approx(np.mean(returns), abs=1e-6)
    assert np.mean(returns) > 0.7 and np.std(returns) > 0.01


REGISTERING_MODULE = """
from sf_examples.vizdoom.train_vizdoom import register_vizdoom_components
register_vizdoom_components()
"""


def test_a_module_that_registers_the_tasks_still_runs_them_through_the_library(tmp_path):
    from sf_examples.vizdoom.train_vizdoom import register_vizdoom_envs

    (tmp_path / "register.py").write_text(REGISTERING_MODULE)
    cli("collect", "demo:doom", "--import", "register.py", "-o", "theirs", "--episodes", 1)
    theirs = rollpack.load("theirs")
    ours = rollpack.collect("demo:doom", "ours", episodes=1)
    assert "sample_factory_config" in theirs.recipe["env"] and "sample_factory_config" not in ours.recipe["env"]
    for episode, expected in zip(ours, theirs, strict=True):
        assert_same((episode.observations, episode.rewards), (expected.observations, expected.rewards))

    register_vizdoom_envs()
    with closing(ours.make_env()) as env:
        assert isinstance(env.unwrapped, DoomEnv)


def test_a_map_of_sample_factorys_is_found_without_importing_it():
    script = (
        "import sys; from rollpack.envs.doom.env import DoomEnv; DoomEnv('doom_battle').reset(); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "vizdoom" in imported and not {"sf_examples", "sample_factory", "torch"} & set(imported)
