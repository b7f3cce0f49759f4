"""The runner, with listed ids and a sink of the test's own."""

import os

import pytest
from helpers import TOYS, resolved_for

from rollpack.collectors.seeds import Seeds
from rollpack.errors import CollectionError
from rollpack.run.ids import ListedIds
from rollpack.run.runner import Runner
from rollpack.run.sinks import Sink


class Digests(Sink):
    def take(self, episode):
        return episode.id, episode.digest


class Environments(Sink):
    """Says which simulator, of which process, has made each episode."""

    simulators = 0

    def watch(self, simulator):
        self.simulators += 1
        return simulator

    def take(self, episode):
        return os.getpid(), self.simulators


def counter(**kwargs):
    return resolved_for("random", env__id="Counter-v0", imports=[TOYS], env__kwargs=kwargs).plans["default"]


@pytest.fixture(scope="module")
def runner():
    with Runner(workers=1) as runner:
        yield runner


def test_listed_ids_are_made_in_their_order_and_as_often_as_they_are_listed(runner):
    plan, ids = counter(), [7, 0, 7, 3]
    digests = {episode.id: episode.digest for episode in plan.make_here([0, 3, 7])}
    assert runner.run(plan, ListedIds(ids, lanes=1), Digests()) == [(number, digests[number]) for number in ids]
    assert runner.run(plan, ListedIds([]), Digests()) == []


def test_a_list_that_is_out_of_time_still_gives_two_episodes(runner):
    made = runner.run(counter(), ListedIds([5, 4, 3, 2], lanes=1, seconds=0), Digests())
    assert [number for number, _ in made] == [5, 4]


@pytest.mark.parametrize(("afresh", "simulators"), [(False, 1), (True, 20)])
def test_afresh_uses_no_lane_of_a_simulator_twice(runner, afresh, simulators):
    plan = resolved_for("random", env__id="CartPole-v1", env__reuse=True, run__lanes=3).plans["default"]
    made = runner.run(plan, ListedIds(range(60), afresh=afresh), Environments())
    assert len(made) == 60 and len(set(made)) == simulators


def test_a_failure_names_its_episode_and_leaves_the_runner_usable(runner):
    plan = counter(fault="raise", bad_seed=Seeds(0, "default").start_of(2).env_seed)
    with pytest.raises(CollectionError, match="Counter-v0, episode 2, step 0: RuntimeError: the gearbox broke"):
        runner.run(plan, ListedIds(range(4)), Digests())
    assert len(runner.run(plan, ListedIds([0, 1]), Digests())) == 2


def test_the_episodes_of_a_worker_that_dies_are_made_once_by_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = counter(fault="crash", bad_seed=Seeds(0, "default").start_of(5).env_seed, once=str(tmp_path / "struck"))
    with Runner(workers=2) as runner:
        made = runner.run(plan, ListedIds(range(12), lanes=2), Digests())
    assert (tmp_path / "struck").exists() and sorted(number for number, _ in made) == list(range(12))
