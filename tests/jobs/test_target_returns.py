import pytest
from helpers import LAB, ROOT, cli, collect_darts, info

import rollpack
from rollpack.jobs import target_returns


def found(data, key="noise"):
    return data.recipe["sources"]["default"][key]


@pytest.fixture(scope="module")
def medium(tmp_path_factory):
    return collect_darts(tmp_path_factory.mktemp("medium"), "aiming", episodes=300, workers=2, target_return=3.5)


def test_the_noise_that_is_found_gives_the_return(medium, tmp_path):
    assert medium.returns.mean() == pytest.approx(3.5, rel=0.1)
    assert collect_darts(tmp_path, "aiming", episodes=300, noise=found(medium)).digest == medium.digest
    card = (medium.path / "README.md").read_text()
    assert f"found noise {found(medium)}" in card and "stopping training early" in card


@pytest.mark.slow
def test_the_search_depends_on_neither_workers_nor_seed(medium, tmp_path):
    assert found(collect_darts(tmp_path, "aiming", target_return=3.5, seed=1, run__lanes=3)) == found(medium)


@pytest.mark.slow
def test_a_value_that_was_found_serves_only_its_own_settings(medium, tmp_path, monkeypatch):
    monkeypatch.setattr(target_returns, "_search", lambda *_: 0.125)
    assert collect_darts(medium.path, "aiming", episodes=300, target_return=3.5).digest == medium.digest
    recipe = medium.path / "recipe.toml"
    assert rollpack.collect(recipe, tmp_path / "a", episodes=2, workers=1).digest == medium[:2].digest
    for change in ({"target_return": 4}, {"env.kwargs.wind": 0.1}, {"noise": 0.3}):
        with pytest.raises(rollpack.InputError, match="not found for this target_return and these settings"):
            rollpack.collect(recipe, tmp_path / "b", settings=change)
    anew = {"target_return": 4, "noise": 0}
    assert found(rollpack.collect(recipe, tmp_path / "b", episodes=1, workers=1, settings=anew)) == 0.125
    with pytest.raises(rollpack.InputError, match=r"target_return \(3.5 there, 4.0 here"):
        collect_darts(medium.path, "aiming", target_return=4)


def test_a_job_that_has_stored_nothing_does_not_search_again(tmp_path, monkeypatch):
    monkeypatch.setattr(target_returns, "_search", lambda *_: 0.125)
    with pytest.raises(rollpack.CollectionError, match="run out of attempts"):
        collect_darts(tmp_path, "aiming", target_return=3.5, keep__min_return=100, max_attempts=2)
    monkeypatch.setattr(target_returns, "_search", lambda *_: 0.25)
    assert found(collect_darts(tmp_path, "aiming", target_return=3.5)) == 0.125


@pytest.mark.parametrize("target", [7, -1])
def test_a_target_out_of_reach_is_refused_with_the_range(tmp_path, target):
    with pytest.raises(rollpack.InputError, match=r"goes from 5\.\d+ without noise to 0\.\d+ with noise 4"):
        collect_darts(tmp_path / "data", "aiming", target_return=target)
    assert not (tmp_path / "data").exists()


@pytest.mark.slow
def test_discrete_actions_get_an_epsilon(tmp_path):
    from lab_envs import rightwards

    options = {"env": "Walk-v0", "imports": LAB, "episodes": 300, "workers": 1}
    data = rollpack.collect(rightwards, tmp_path, settings={"target_return": 22}, **options)
    # Without random actions it scores 55, and with them alone 0.
    assert found(data, "epsilon") == pytest.approx(0.6, abs=0.03) and data.returns.mean() == pytest.approx(22, rel=0.1)


@pytest.mark.slow
def test_the_ladder_from_one_checkpoint(tmp_path):
    recipe = ROOT / "configs" / "hopper-noise-ladder.toml"
    cli("collect", recipe, "-o", tmp_path, "--tasks", "medium", "--episodes", 300)
    assert info(tmp_path / "medium")["return_mean"] == pytest.approx(900, rel=0.1)
    assert "D4RL made its medium level by stopping training early" in (tmp_path / "medium" / "README.md").read_text()
