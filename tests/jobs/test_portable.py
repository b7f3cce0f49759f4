"""`portable` as a key of a recipe. tests/pinned/test_portable.py has its digests."""

import json
import os
import re

import numpy as np
import pytest
import torch
from helpers import cli, needs_x86_with_fma, resolved_for

import rollpack
from rollpack.common import versions
from rollpack.recipes.schema import Recipe

SHORT = {"portable": True, "env.max_episode_steps": 10, "run.workers": 1}
ELSEWHERE = {"cpu": "Z80", "device": "Voodoo 2", "libm": "z80 00000000"}


@pytest.mark.parametrize(
    ("policy", "keys", "named"),
    [
        ("demo:pong", {}, []),
        ("demo:pong", {"portable": False}, ["cpu", "device", "libm"]),
        ("demo:hopper", {}, ["libm"]),
        ("demo:hopper", {"env.fast_path": False}, ["cpu", "device", "libm"]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_resuming_elsewhere_warns_only_of_what_can_matter(tmp_path, monkeypatch, caplog, policy, keys, named):
    rollpack.collect(policy, tmp_path, episodes=1, settings=SHORT | keys)
    real = versions.current
    monkeypatch.setattr(versions, "current", lambda *arguments: real(*arguments) | ELSEWHERE)
    assert len(rollpack.collect(policy, tmp_path, episodes=2, settings=SHORT | keys)) == 2
    assert re.findall(r"(\w+) was .*? and is now", caplog.text) == named
    assert named or not caplog.text


@pytest.mark.slow
def test_another_variant_of_the_c_librarys_maths_is_named(tmp_path):
    needs_x86_with_fma()
    rollpack.collect("demo:hopper", tmp_path, episodes=1, settings=SHORT)
    without_fma = os.environ | {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2,-FMA4"}
    done = cli("collect", tmp_path / "recipe.toml", "-o", tmp_path, "--episodes", 2, env=without_fma)
    first, second = (each["libm"] for each in json.loads((tmp_path / "manifest.json").read_text())["versions"])
    assert first != second and f"libm was {first} and is now {second}." in done.stderr
    assert "yes, with portable arithmetic" in done.stdout
    assert (tmp_path / "README.md").read_text().count("Its policies use portable arithmetic") == 1


def test_it_is_part_of_the_identity_and_off_unless_asked(tmp_path):
    data = rollpack.collect("random", tmp_path, env="atari_pong", episodes=1, settings=SHORT | {"portable": False})
    assert "portable" not in (data.path / "recipe.toml").read_text()
    with pytest.raises(rollpack.InputError, match=r"sources.default.portable \(False there, True here\)"):
        rollpack.collect("random", tmp_path, env="atari_pong", episodes=1, settings=SHORT)


def test_at_the_top_of_a_mixture_it_covers_the_random_source_too(tmp_path):
    (tmp_path / "mix.toml").write_text('portable = true\n[sources]\na.policy = "demo:hopper"\nb.policy = "random"')
    assert [source.portable for source in resolved_for(tmp_path / "mix.toml").recipe.sources.values()] == [True, True]


@pytest.mark.slow
def test_a_portable_atari_dataset_replays_thins_and_joins_an_ordinary_one(tmp_path):
    portable, ordinary = (
        rollpack.collect("demo:pong", tmp_path / str(flag), episodes=1, settings=SHORT | {"portable": flag})
        for flag in (True, False)
    )
    assert portable.recipe["env"] == ordinary.recipe["env"]
    rollpack.export(portable, tmp_path / "pong.thin", to="thin")
    assert rollpack.import_dataset(tmp_path / "pong.thin", tmp_path / "again").digest == portable.digest
    cli("select", portable.path, ordinary.path, "-o", tmp_path / "both")
    env = rollpack.load(tmp_path / "both").make_env()
    np.testing.assert_array_equal(env.reset(seed=portable[0].seed)[0], portable[0].observations[0])


@pytest.mark.slow
def test_a_stored_recipe_with_portable_resize_still_expands_and_grows(tmp_path, monkeypatch):
    def collect(folder, episodes):
        return rollpack.collect("random", tmp_path / folder, env="atari_pong", episodes=episodes, settings=SHORT)

    def with_the_key(recipe):
        written = document(recipe)
        return written | {"env": written["env"] | {"portable_resize": True}}

    document = Recipe.document
    with monkeypatch.context() as patch:
        patch.setattr(Recipe, "document", with_the_key)
        stored = collect("stored", 1)
        rollpack.export(stored, tmp_path / "pong.thin", to="thin")
    assert stored.recipe["env"]["portable_resize"]
    assert rollpack.import_dataset(tmp_path / "pong.thin", tmp_path / "again").digest == stored.digest
    grown = rollpack.collect(stored.path / "recipe.toml", stored.path, episodes=2)
    assert grown.digest == collect("new", 2).digest


@pytest.mark.parametrize(
    ("policy", "keys", "message"),
    [
        ("expert", {}, "expert, which is a scripted expert"),
        ("py:json:loads", {}, "which is a policy written in Python"),
        (rollpack.Network(torch.nn.Linear(4, 2)), {}, "which is a policy written in Python"),
        ("demo:hopper", {"tf32": True}, "tf32 has no effect on portable arithmetic"),
    ],
)
def test_what_it_does_not_cover_is_refused(policy, keys, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for(policy, env__id="CartPole-v1", portable=True, **keys)


@pytest.mark.current
def test_another_format_is_refused_by_name(tmp_path):
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "CartPole-v1")
    with pytest.raises(rollpack.InputError, match="which is a Stable-Baselines3 agent"):
        resolved_for(tmp_path, portable=True)
