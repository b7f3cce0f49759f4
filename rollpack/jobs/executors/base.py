"""What rollpack asks of an executor, and what an executor runs on a node."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rollpack.jobs.job import Job
from rollpack.jobs.node import run_alone
from rollpack.recipes.loaded_source import PolicyAccess
from rollpack.recipes.schema import Recipe
from rollpack.run.ids import Part
from rollpack.run.progress import ProgressDisplay


@dataclass(frozen=True)
class NodeWork:
    """It is pickled and sent to a node, which passes it to `run_on_node`."""

    recipe: Recipe  # Its checkpoints are pinned, so that every node uses the weights that are kept in the folder.
    folder: Path
    part: Part
    cores: int
    trust: bool
    module_folder: str  # `--import` looked for modules here.


def run_on_node(work: NodeWork) -> None:
    sys.path.append(work.module_folder)
    job = Job.for_recipe(work.recipe, work.folder, PolicyAccess(trust=work.trust))
    run_alone(job, ProgressDisplay(), work.part, work.cores)


class Submission(Protocol):
    """The jobs of one dataset, on their way through a cluster."""

    wants_waiting: bool  # If false, the command ends once they are submitted.

    def done(self) -> bool: ...

    def failures(self) -> list[str]:
        """A line for each job that failed. It is asked for only once they are done."""


class Executor(Protocol):
    """A module or folder of this package, with the name that `run.executor` gives it."""

    def check(self, recipe: Recipe, folder: Path) -> None:
        """Raises InputError where the cluster cannot be used. It is called before anything is written."""

    def submit(self, recipe: Recipe, work: list[NodeWork]) -> Submission:
        """Where the cluster already has jobs for this work, it may give those."""
