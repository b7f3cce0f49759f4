"""Whatever keys a recipe combines, and however its job is split or stopped, it gives one digest."""

import itertools
import os
import random
import signal

import pytest
import tomli_w
from helpers import DARTS, cli, replayed, shards, start_cli, wait_for

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify

AIMING = f"py:{DARTS}:aiming"
# Each key is left out, or takes one of these forms.
FORMS = {
    "keep": [{"keep": "success"}, {"keep": {"min_return": 2, "max_length": 8}}],
    "teacher": [{"teacher": f"py:{DARTS}:remembering"}, {"teacher": AIMING, "teacher_share": 0.3}],
    "target_return": [{"target_return": 3.5, "noise": 0}],
    "chunk": [{"policy": f"py:{DARTS}:planning", "chunk": 3}],
    "vary": [
        {"env": {"vary": {"kwargs": {"wind": {"uniform": [-0.1, 0.1]}}}}},
        {"env": {"vary": {"reset_options": {"bonus": {"choice": [0, 0.125]}}}}},
    ],
    "pixels": [{"record": {"pixels": True}}],
}
CASES = range(8)


def forms_for(case):
    """The first case has every key, and the others a seeded choice."""
    rng = random.Random(56 + case)
    return {key: rng.choice(forms) for key, forms in FORMS.items() if not case or rng.random() < 0.5}


def test_the_cases_have_every_form_and_each_key_without_each_other():
    chosen = [forms_for(case) for case in CASES]
    for first, second in itertools.permutations(FORMS, 2):
        assert any(first in forms and second not in forms for forms in chosen), (first, second)
    assert all(any(forms.get(key) == form for forms in chosen) for key in FORMS for form in FORMS[key])


def interrupt(recipe, folder, rng):
    """Stops a run as soon as it has written a shard. Its environment is slow, so it has more to do by then."""
    before = len(shards(folder))
    flags = ["--workers", rng.choice([1, 2]), "--set", f"run.lanes={rng.choice([1, 3])}", "--set", "run.shard_mb=0.001"]
    with start_cli("collect", recipe, "-o", folder, *flags, env=os.environ | {"DARTS_DELAY": "0.02"}) as process:
        wait_for(lambda: len(shards(folder)) > before or process.poll() is not None)
        process.send_signal(rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL]))
        process.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_one_digest(tmp_path, case):
    rng = random.Random(f"logistics {case}")
    document = {"imports": [DARTS], "policy": AIMING, "noise": 0.4, "seed": case, "env": {}}
    document |= rng.choice([{"episodes": 30}, {"steps": 150}])
    for form in forms_for(case).values():
        document |= form
    document["env"] = {**document["env"], "id": "Darts-v0"}
    recipe, folder = tmp_path / "recipe.toml", tmp_path / "split"
    recipe.write_text(tomli_w.dumps(document))
    plain = rollpack.collect(recipe, tmp_path / "plain", workers=1)

    rollpack.collect(recipe, folder, episodes=2, workers=2)
    interrupt(recipe, folder, rng)
    assert not open_dataset(folder).complete
    parts = rng.choice([2, 3])
    for number in rng.sample(range(parts), parts):
        logistics = {"run.lanes": rng.choice([1, 5, 32]), "run.compression": rng.choice(["gzip", "zstd"])}
        rollpack.collect(recipe, folder, part=f"{number}/{parts}", workers=rng.choice([1, 2]), settings=logistics)
    split, whole = open_dataset(folder), open_dataset(plain.path)
    assert split.complete and not split.not_reproducible and not verify(folder).problems
    assert (split.digest, split.attempts_of("default")) == (whole.digest, whole.attempts_of("default"))

    if case % 2:
        assert replayed(plain, tmp_path / "copy", "--import", DARTS).digest == plain.digest
    else:
        cli("export", folder, "--to", "thin", "-o", tmp_path / "data.thin", "--import", DARTS)
        assert (
            rollpack.import_dataset(tmp_path / "data.thin", tmp_path / "back", imports=[DARTS]).digest == plain.digest
        )


@pytest.mark.slow
def test_a_suite_and_its_exports(tmp_path):
    shared = {
        "imports": [DARTS],
        "policy": AIMING,
        "noise": 0.4,
        "episodes": 5,
        **FORMS["keep"][0],
        **FORMS["teacher"][1],
    }
    shared["env"] = {**FORMS["vary"][0]["env"], "id": "Darts-v0"}
    (tmp_path / "suite.toml").write_text(
        tomli_w.dumps(shared | {"tasks": {"a": {}, "b": {"seed": 1, "record": {"pixels": True}}}})
    )
    (tmp_path / "alone.toml").write_text(tomli_w.dumps(shared))
    suite = rollpack.collect(tmp_path / "suite.toml", tmp_path / "suite", workers=2)
    alone = rollpack.collect(tmp_path / "alone.toml", tmp_path / "alone", workers=1)
    assert suite["a"].digest == alone.digest and "attempts" in cli("info", tmp_path / "suite").stdout
    for name, path in {"minari": "darts-v0", "d4rl": "darts.hdf5", "ogbench": "darts.npz"}.items():
        cli("export", alone.path, "--to", name, "-o", tmp_path / path)
        back = rollpack.import_dataset(tmp_path / path, tmp_path / name)
        for ours, theirs in zip(alone, back, strict=True):
            assert (ours.seed, ours.variation) == (theirs.seed, theirs.variation)
            assert (ours.infos["teacher_actions"] == theirs.infos["teacher_actions"]).all()
