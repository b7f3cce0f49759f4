"""Compares an experiment's checkpoints."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.errors import InputError
from rollpack.jobs.compose import compose, flag_overrides
from rollpack.jobs.job import resolve
from rollpack.jobs.recipe import DEFAULT_SOURCE
from rollpack.jobs.trial import sampled_returns
from rollpack.policies import stores
from rollpack.policies.formats import format_among
from rollpack.policies.torch_file import TorchFile

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    name: str
    training_steps: int | None
    returns: np.ndarray  # empty where it could not be run


def survey_checkpoints(experiment: str, episodes: int, flags: Mapping[str, Any]) -> list[Checkpoint]:
    reference = stores.normalise(experiment, Path.cwd())
    if reference == "random" or reference.partition(":")[0] in stores.CODE_SCHEMES:
        raise InputError(f"{reference} has no checkpoints.")
    store = stores.open_store(reference)
    if not (names := format_among(store.files()).checkpoints(store.files())):
        raise InputError(f"{store.name} has no checkpoints yet.")
    found = []
    for name in names:
        returns: list[float] = []
        # The name says it, unless someone has changed that.
        steps = int(match[1]) if (match := re.search(r"(?:checkpoint|best)_\d+_(\d+)[^/]*$", name)) else None
        try:
            if steps is None and not name.endswith(".zip"):
                steps = _recorded_steps(store.fetch(name))
            if episodes:
                overrides = flag_overrides({**flags, "checkpoint": name, "episodes": episodes}, {})
                job = resolve(compose(store.name, overrides).recipes[""])
                returns = sampled_returns(job.assignment(DEFAULT_SOURCE), episodes)
        except (InputError, FileNotFoundError) as error:
            if str(error).startswith("Unknown environment") and flags.get("env"):
                raise
            log.warning("%s", error)
        found.append(Checkpoint(name, steps, np.array(returns)))
    return sorted(found, key=lambda each: (each.name.partition("/")[0], each.training_steps or 0))


def _recorded_steps(path: Path) -> int | None:
    root = TorchFile(path.read_bytes(), path).root
    return root["env_steps"] if isinstance(root, dict) and isinstance(root.get("env_steps"), int) else None
