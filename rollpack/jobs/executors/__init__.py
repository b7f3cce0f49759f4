"""Clusters. Each runs `run_part` once for every part, over a folder that all of its nodes share."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rollpack.jobs.planner import Part
from rollpack.jobs.progress import Progress
from rollpack.jobs.recipe import Recipe
from rollpack.jobs.run import Run
from rollpack.jobs.sources import Access
from rollpack.settings import validate


@dataclass(frozen=True)
class PartOrder:
    recipe: dict[str, Any]  # resolved, so that every node uses the weights kept in the folder
    folder: Path
    part: Part
    cores: int
    trust: bool
    module_folder: str  # where --import looked


def run_part(order: PartOrder) -> None:
    sys.path.append(order.module_folder)
    run = Run.of(validate(Recipe, order.recipe, ""), order.folder, Access(trust=order.trust))
    run.collect(Progress(), order.part, order.cores)


class Submission(Protocol):
    def done(self) -> bool: ...

    def failures(self) -> list[str]:
        """Once it is done."""


class Executor(Protocol):
    """A module of this package, named as run.executor names it."""

    def check(self, recipe: Recipe) -> None:
        """Raises InputError where the cluster cannot be used, before anything is written."""

    def submit(self, recipe: Recipe, orders: list[PartOrder]) -> Submission: ...


def executor(name: str) -> Executor:
    module: Any = importlib.import_module(f"{__name__}.{name}")
    return module


def part_orders(recipe: Recipe, folder: Path, trust: bool) -> list[PartOrder]:
    cluster = getattr(recipe, recipe.run.executor)
    parts = (Part(number, cluster.jobs) for number in range(cluster.jobs))
    return [PartOrder(recipe.document(), folder, part, cluster.cpus, trust, str(Path.cwd())) for part in parts]
