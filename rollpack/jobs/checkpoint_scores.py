"""`rollpack list EXPERIMENT`: plays a few episodes with each checkpoint, and stores nothing."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.common.settings import changed
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.errors import InputError, UnknownEnvironmentError, require
from rollpack.policies import references
from rollpack.policies.formats import format_of_folder
from rollpack.recipes.request import ONLY_TASK, read_request
from rollpack.recipes.resolve import resolve
from rollpack.run.ids import ListedIds
from rollpack.run.runner import Runner
from rollpack.run.sinks import ReturnSink

log = logging.getLogger(__name__)


class CheckpointScore(NamedTuple):
    """How well one checkpoint has played."""

    name: str
    training_steps: int | None
    returns: np.ndarray  # It is empty where the checkpoint could not be run.


def score_checkpoints(experiment: str, episodes: int, overrides: dict[str, Any]) -> list[CheckpointScore]:
    """The scores, in order of policy and then of training steps. A checkpoint that cannot be run gets a warning."""
    reference = references.normalise(experiment, Path.cwd())
    require(references.has_files(reference), f"{reference} has no checkpoints")
    location = references.open_location(reference)
    files = location.files()
    policy_format = format_of_folder(files, location.name)
    names = policy_format.checkpoints(files)
    require(names, f"{location.name} has no checkpoints yet")
    scores = []
    with Runner() as runner:
        for name in names:
            steps = None
            returns: list[float] = []
            try:
                steps = policy_format.training_steps(name, location.fetch)
                if episodes:
                    returns = _returns(runner, location.name, name, episodes, overrides)
            except (InputError, FileNotFoundError) as error:
                if isinstance(error, UnknownEnvironmentError) and "env.id" in overrides:
                    raise  # The fault is in the flag, and not in the checkpoint.
                log.warning("%s", error)
            scores.append(CheckpointScore(name, steps, np.array(returns)))
    return sorted(scores, key=lambda score: (score.name.partition("/")[0], score.training_steps or 0))


def _returns(runner: Runner, policy: str, checkpoint: str, episodes: int, overrides: dict[str, Any]) -> list[float]:
    """The returns of the first episodes, exactly as `collect` would make them."""
    recipe = read_request(policy, overrides).recipes[ONLY_TASK]
    # The checkpoint is not passed as a flag, where a file of the same name in the working folder would take its place.
    source = changed(recipe.sources[DEFAULT_SOURCE], checkpoint=checkpoint, episodes=episodes)
    plan = resolve(changed(recipe, sources={DEFAULT_SOURCE: source})).plans[DEFAULT_SOURCE]
    return [score for _, score, _ in sorted(runner.run(plan, ListedIds(range(episodes)), ReturnSink()))]
