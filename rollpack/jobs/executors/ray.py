"""Runs each part of a dataset as a Ray task. One that loses its node goes on from the shards, on another."""

import logging
import signal
from pathlib import Path
from typing import Any

from rollpack.errors import InputError, Stopped, import_extra, one_line
from rollpack.jobs.executors.cluster import NodeWork, run_on_node
from rollpack.recipes.schema import Recipe

log = logging.getLogger(__name__)


def _ray() -> Any:
    return import_extra("ray", "ray", "--executor ray")


def check(recipe: Recipe, folder: Path) -> None:
    if recipe.run.device == "cuda" and not recipe.ray.gpus:
        raise InputError("run.device is cuda, but the tasks ask for no GPU. Set ray.gpus, or use --device cpu.")
    ray, settings = _ray(), recipe.ray
    if not ray.is_initialized():
        try:
            ray.init(settings.address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(
                f"There is no Ray cluster at {settings.address} ({one_line(error):.120}). Start one with `ray start "
                "--head`, or set ray.address."
            ) from error
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(node.get("CPU", 0) >= settings.cpus and node.get("GPU", 0) >= settings.gpus for node in nodes):
        log.warning(
            "No node has %s CPUs and %s GPUs. The tasks will wait for one that has.", settings.cpus, settings.gpus
        )


def submit(recipe: Recipe, work: list[NodeWork]) -> "RayTasks":
    settings = recipe.ray
    task = _ray().remote(num_cpus=settings.cpus, num_gpus=settings.gpus, max_retries=settings.retries)(run_part)
    return RayTasks([task.remote(part) for part in work])


def run_part(work: NodeWork) -> None:
    try:
        run_on_node(work)
    except Stopped as stop:
        # Ray would take this exception for a cancellation, and never retry. So its own handler gets the signal too.
        signal.raise_signal(stop.signal_number)
        raise


class RayTasks:
    """Follows the tasks of one dataset until they end."""

    wants_waiting = True  # Ray cancels the tasks of a process that has ended.

    def __init__(self, references: list[Any]) -> None:
        self._references = references

    def done(self) -> bool:
        _, unfinished = _ray().wait(self._references, num_returns=len(self._references), timeout=0)
        return not unfinished

    def failures(self) -> list[str]:
        ray = _ray()
        found = []
        for number, reference in enumerate(self._references):
            try:
                ray.get(reference)
            except ray.exceptions.RayError as error:
                found.append(f"part {number}: {one_line(getattr(error, 'cause', error))}")
        return found
