"""Decides whether the statistics that lie beside an agent are those that it was trained with."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.errors import InputError
from rollpack.policies.sb3.agent_zip import AgentZip
from rollpack.policies.sb3.zoo import NORMALISER, UNNAMED_NORMALISER, WHOLE_OBSERVATION, Normaliser, Wrappers

log = logging.getLogger(__name__)

# One explanation of the last observation wins only if it is this many times closer than the other.
_CLEARLY = 3


def own_normalisers(
    agent: AgentZip, wrappers: Wrappers, path: Path, companions: Mapping[str, Path]
) -> dict[str | None, Normaliser]:
    unnamed = companions.get(UNNAMED_NORMALISER)
    if agent.used_vec_normalize and NORMALISER not in companions and unnamed is None:
        log.warning("%s was trained under VecNormalize, but there is no %s beside it.", path, NORMALISER)
    if not wrappers.normalisers:
        return {}
    if unnamed is None:
        if agent.used_vec_normalize is False:
            raise InputError(f"{path} was trained without VecNormalize, but has {companions[NORMALISER]}. Move one.")
        return wrappers.normalisers

    used_one = wrappers.normalised if agent.used_vec_normalize is None else agent.used_vec_normalize
    if used_one is None:
        used_one = _explains_last_observation(agent, wrappers.normalisers)
    if used_one is False:
        log.warning("%s was trained without %s, so that file is ignored.", path.name, unnamed.name)
        return {}
    if used_one is None:
        log.warning("%s is taken to be the normaliser of %s, which the zip does not confirm.", unnamed.name, path.name)
    return wrappers.normalisers


def _explains_last_observation(agent: AgentZip, normalisers: dict[str | None, Normaliser]) -> bool | None:
    """An off-policy agent's zip has what it saw last, and a raw observation. It is None if those do not tell.

    Under VecNormalize, the one is the other normalised. Without it, they are one step apart, and so usually close.
    """
    errors_with, errors_without = [], []
    for key, (mean, deviation, clip) in normalisers.items():
        seen, raw = (_part(value, key) for value in (agent.last_observation, agent.last_raw_observation))
        if seen is None or raw is None or seen.shape != raw.shape:
            return None
        if raw.shape[1:] != mean.shape:
            return None if raw[0].size % mean.size == 0 else False  # Frames may have been stacked.
        errors_with.append(np.abs(((raw - mean) / deviation).clip(-clip, clip) - seen).mean())
        errors_without.append(np.abs(raw - seen).mean())
    if sum(errors_with) * _CLEARLY < sum(errors_without):
        return True
    return False if sum(errors_without) * _CLEARLY < sum(errors_with) else None


def _part(observation: Any, key: str | None) -> np.ndarray | None:
    if isinstance(observation, dict):
        return observation.get(key)
    return observation if key is WHOLE_OBSERVATION else None
