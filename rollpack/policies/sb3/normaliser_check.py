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

# Statistics that were saved a little after the agent may move an observation by this many deviations.
_DRIFT = 0.5


def own_normalisers(
    agent: AgentZip, wrappers: Wrappers, path: Path, companions: Mapping[str, Path], is_final: bool
) -> dict[str | None, Normaliser]:
    """`is_final` is false for a snapshot or a best model, which may be much older than the statistics."""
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
    matches = _explains_last_observation(agent, wrappers.normalisers) if is_final else None
    if used_one is False or (used_one is None and matches is False):
        log.warning("%s was trained without %s, so that file is ignored.", path.name, unnamed.name)
        return {}
    return wrappers.normalisers


def _explains_last_observation(agent: AgentZip, normalisers: dict[str | None, Normaliser]) -> bool | None:
    """Whether they turn the zip's last raw observation into what the agent saw. It is None if the zip cannot tell."""
    for key, (mean, deviation, clip) in normalisers.items():
        seen, raw = (_part(value, key) for value in (agent.last_observation, agent.last_raw_observation))
        if seen is None or raw is None or seen.shape != raw.shape:
            return None
        if raw.shape[1:] != mean.shape or np.abs(((raw - mean) / deviation).clip(-clip, clip) - seen).max() > _DRIFT:
            return False
    return True


def _part(observation: Any, key: str | None) -> np.ndarray | None:
    if isinstance(observation, dict):
        return observation.get(key)
    return observation if key is WHOLE_OBSERVATION else None
