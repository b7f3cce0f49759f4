import shutil

import numpy as np
import pytest
from helpers import (
    DARTS,
    DEMOS,
    assert_same,
    cli,
    collect_darts,
    first_episodes,
    replayed,
    resolved_for,
    untrained_experiment,
)

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.recipes.request import read_request
from rollpack.replay.verifying import compare_with_replay

EARLY = "checkpoint_000001020_208896.pth"
DARTS_KEYS = {"env__id": "Darts-v0", "imports": [DARTS]}


def columns_of(policy, count=4, lanes=3, **keys):
    return [episode.arrays for episode in first_episodes(resolved_for(policy, **keys), count, lanes)]


def test_the_student_acts_as_it_does_alone_and_the_teacher_as_it_would():
    keys = {"checkpoint": EARLY, "epsilon": 0.1, "env__max_episode_steps": 40, "record__values": True}
    taught = columns_of("demo:hopper", teacher="demo:hopper", **keys)
    expert = resolved_for("demo:hopper", deterministic=True).plans["default"]
    actor = expert.actor(expert.simulator(1), 1)
    for ours, alone in zip(taught, columns_of("demo:hopper", **keys), strict=True):
        assert_same({path: ours[path] for path in alone}, alone)
        actor.begin(0, 0, 0)
        advice = [actor.act(np.array([0]), {"observations": row[None]})["actions"][0] for row in ours["observations"]]
        assert_same(ours["infos/teacher_actions"], np.array(advice[:-1]))
        assert not ours["infos/teacher_acted"].any()


def test_a_teacher_has_its_own_memory_and_cannot_disturb_the_student():
    for episode in columns_of(f"py:{DARTS}:aiming", teacher=f"py:{DARTS}:remembering", **DARTS_KEYS):
        targets = episode["observations"][:-1, :1]
        assert_same(episode["actions"], targets)
        assert_same(episode["infos/teacher_actions"], np.concatenate([targets[:1], targets[:-1]]))


def test_a_recurrent_teacher_labels_what_it_would_have_done(tmp_path):
    teacher = str(untrained_experiment(tmp_path, "Pendulum-v1", use_rnn=True, rnn_size=8, rnn_type="gru"))
    keys = {"env__max_episode_steps": 12}
    driven = columns_of("random", teacher=teacher, teacher_share=1, **keys)
    for ours, alone in zip(driven, columns_of(teacher, deterministic=True, **keys), strict=True):
        assert_same({path: ours[path] for path in alone}, alone)
        assert_same(ours["infos/teacher_actions"], alone["actions"])


def test_the_teacher_takes_its_share_of_the_steps():
    teacher = {"policy": f"py:{DARTS}:aiming", "kwargs": {"offset": 0.8}}
    episodes = columns_of("random", 200, teacher=teacher, teacher_share=0.3, **DARTS_KEYS)
    steps = {path: np.concatenate([episode[path] for episode in episodes]) for path in episodes[0]}
    acted, labels = steps["infos/teacher_acted"], steps["infos/teacher_actions"]
    assert acted.mean() == pytest.approx(0.3, abs=0.04) and np.isnan(steps["log_probs"]).all()
    assert ((steps["actions"] == labels)[:, 0] == acted).all()
    assert labels.max() == 1 < steps["infos/raw_actions"][acted].max()


def test_a_teacher_may_sample_with_random_numbers_of_its_own():
    [episode] = columns_of("demo:hopper", 1, teacher={"policy": "demo:hopper", "deterministic": False})
    assert 0 < np.abs(episode["actions"] - episode["infos/teacher_actions"]).mean() < 1


def test_a_teacher_presses_fire_after_a_lost_life():
    [episode] = columns_of("random", 1, env__id="atari_breakout", teacher="random")
    forced = episode["infos/forced"]
    assert forced.any() and (episode["infos/teacher_actions"][forced] == 1).all()


@pytest.mark.slow
def test_a_dataset_pins_and_keeps_its_teacher(tmp_path):
    experiment = shutil.copytree(DEMOS / "hopper", tmp_path / "teacher")
    settings = {"teacher": experiment, "teacher_share": 0.5, "env.max_episode_steps": 30, "record.infos": True}
    data = rollpack.collect("random", tmp_path / "data", episodes=3, workers=1, settings=settings)
    more = rollpack.collect("random", tmp_path / "more", episodes=5, workers=2, settings=settings)
    assert all(str(tmp_path) not in (data.path / name).read_text() for name in ("recipe.toml", "README.md"))
    with pytest.raises(rollpack.InputError, match=r"teacher\.checkpoint_sha256"):
        other = {**settings, "teacher": {"policy": "demo:hopper", "checkpoint": EARLY}}
        rollpack.collect("random", data.path, settings=other)
    shutil.rmtree(experiment)
    assert rollpack.collect(data.path / "recipe.toml", data.path, episodes=5).digest == more.digest
    assert "all match" in cli("verify", data.path, "--replay", "all").stdout
    assert replayed(data, tmp_path / "copy").digest == more.digest
    bare = replayed(data, tmp_path / "bare", "--set", "record.infos=false")
    assert_same(bare[0].infos["teacher_actions"], more[0].infos["teacher_actions"])
    cli("export", data.path, "--to", "thin", "-o", tmp_path / "data.thin")
    cli("import", tmp_path / "data.thin", "-o", tmp_path / "expanded")
    assert rollpack.load(tmp_path / "expanded").digest == more.digest


@pytest.mark.slow
def test_sources_without_a_teacher_have_no_labels(tmp_path):
    (tmp_path / "mixed.toml").write_text(
        f'imports = ["{DARTS}"]\nenv.id = "Darts-v0"\npolicy = "random"\nepisodes = 6\nteacher = "py:{DARTS}:aiming"\n'
        "sources = { default = { teacher = false }, taught = {} }"
    )
    data = rollpack.collect(tmp_path / "mixed.toml", tmp_path / "data", workers=1)
    assert data.filter(source="default").digest == collect_darts(tmp_path / "alone").digest
    batch = next(data.sampler(200, columns=["observations", "infos/teacher_actions", "source"], seed=0))
    labels, is_taught = batch["infos/teacher_actions"][:, 0], batch["source"] == 1
    assert np.isnan(labels[~is_taught]).all() and (labels == batch["observations"][:, 0])[is_taught].all()
    assert not compare_with_replay(open_dataset(data.path), None, [DARTS], workers=1).differences


def test_another_teacher_or_none_inherits_nothing(tmp_path):
    (tmp_path / "r.toml").write_text(
        'policy = "random"\nteacher = { policy = "demo:hopper", noise = 0.2 }\nteacher_share = 0.5\n[sources]\n'
        'a.teacher = "random"\nb.teacher = false\nc.teacher.checkpoint = "best"'
    )
    [recipe] = read_request(tmp_path / "r.toml", {}).recipes.values()
    a, b, c = recipe.sources.values()
    assert (a.teacher.noise, a.teacher_share, b.teacher, b.teacher_share, c.teacher.noise) == (0, 0.5, None, None, 0.2)


def test_a_teachers_fault_is_blamed_on_it():
    with pytest.raises(rollpack.CollectionError, match=r"in the table `teacher`, the policy failed.*set chunk"):
        columns_of("random", teacher=f"py:{DARTS}:planning", **DARTS_KEYS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"teacher_share": 0.5}, "teacher_share needs a `teacher`"),
        ({"teacher__noise": 0.5}, "the teacher has no `policy`"),
        ({"teacher": {"policy": "demo:hopper", "episodes": 3}}, "unknown key teacher.episodes"),
        ({"teacher": {"policy": "demo:hopper", "checkpoint": "milestones"}}, "one checkpoint"),
        ({"teacher": "demo:pong"}, "default and default's teacher were trained with different env.id"),
        ({"teacher": {"policy": "random", "deterministic": True}}, "The teacher random.*takes none of deterministic"),
        ({"teacher": f"py:{DARTS}:aiming", "portable": True}, "`portable` does not cover"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for("demo:hopper", **keys)
