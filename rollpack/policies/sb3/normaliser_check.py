"""Decides whether an agent was trained under VecNormalize, and whether the statistics beside it are its own."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.errors import InputError, require
from rollpack.policies.base import ScoresToReach
from rollpack.policies.sb3.agent_zip import AgentZip
from rollpack.policies.sb3.zoo import (
    NORMALISER,
    SHARED_NORMALISER,
    WHOLE_OBSERVATION,
    Normaliser,
    Wrappers,
    normaliser_file,
)

log = logging.getLogger(__name__)

# One explanation of the last observation wins only if it is this many times closer than the other.
_CLEARLY = 3
# Earlier episodes may be from a time when the agent had much to learn.
_LATEST_EPISODES = 10


class NormaliserCheck:
    """Weighs what an agent's files say about VecNormalize, and settles which statistics to apply."""

    def __init__(self, agent: AgentZip, wrappers: Wrappers, path: Path, companions: Mapping[str, Path]) -> None:
        self.normalisers = wrappers.normalisers  # They are those to apply.
        self._agent = agent
        self._path = path
        self._file = file = normaliser_file(companions)
        self._was_normalised = _shows_normalising(agent)  # It is None where the files leave that open.
        if self._was_normalised is None or wrappers.normalised is False:
            self._was_normalised = wrappers.normalised
        if file is None:
            return
        if not self.normalisers:  # VecNormalize was there for the rewards alone.
            self._was_normalised = False
        elif NORMALISER in companions:
            if _shows_normalising(agent) is False:
                raise InputError(f"{path} was trained without VecNormalize, but has {file}. Move one.")
            self._was_normalised = True
        else:
            self._judge_unnamed(file, is_shared=SHARED_NORMALISER in companions)

    def _judge_unnamed(self, file: Path, is_shared: bool) -> None:
        """Judges a normaliser that is not named after the agent, and so may be another's."""
        if self._was_normalised is None or (self._was_normalised and is_shared):
            explains = _explains_last_observation(self._agent, self.normalisers) if self._agent.is_off_policy else None
            # An agent that was normalised cannot do without, so then the file is never just ignored.
            self._was_normalised = (explains or None) if self._was_normalised else explains
        if self._was_normalised is False:
            log.warning("%s was trained without %s, so that file is ignored.", self._path.name, file.name)
            self.normalisers = {}

    def scores_to_reach(self, vec_normalize: bool | None) -> ScoresToReach | None:
        """Refuses an agent that lacks its statistics, or gives scores if only playing can show that.

        `vec_normalize` is the recipe's key. It only settles a doubt, and so never changes an action.
        """
        own_file = self._path.with_name(f"{self._path.stem}_{NORMALISER}")
        if self.normalisers:
            require(vec_normalize is not False, f"vec_normalize is false, but there is {self._file}. Remove either")
            advice = (
                f"If {self._file} has the statistics of {self._path.name}, set vec_normalize = true. If not, move that "
                f"file away, and save any that the agent has as {own_file.name}."
            )
        else:
            is_needed = self._was_normalised if vec_normalize is None else vec_normalize
            require(
                not is_needed,
                f"{self._path} was trained under VecNormalize, but there is no {NORMALISER} for it. Put that file "
                f"beside it as {own_file.name}. If only rewards were normalised, set vec_normalize = false",
            )
            advice = (
                f"If {self._path.name} was trained under VecNormalize, put its {NORMALISER} beside it as "
                f"{own_file.name}. If not, set vec_normalize = false."
            )
        if vec_normalize is not None or self._was_normalised is not None:
            return None
        episodes = self._agent.latest_episodes[-_LATEST_EPISODES:]
        if episodes:
            return ScoresToReach([each.score for each in episodes], max(each.length for each in episodes), advice)
        if self._agent.finished_episodes:
            raise InputError(f"The files of {self._path} do not show how its observations were scaled. {advice}")
        return None


def _shows_normalising(agent: AgentZip) -> bool | None:
    """Whether the zip shows that the agent's observations were normalised. It is None if the zip does not tell.

    An on-policy agent keeps a raw observation only under VecNormalize. An off-policy agent always keeps one.
    """
    if not agent.is_off_policy:
        if agent.last_raw_observation is None:
            return None if agent.last_observation is None else False
        # VecNormalize gives floats, unless it is there for the rewards alone.
        seen = [_part(agent.last_observation, key) for key in agent.observation_boxes]
        return any(array is None or array.dtype.kind == "f" for array in seen)
    findings = [_is_normalised(agent, key) for key in agent.observation_boxes]
    if any(findings):
        return True
    return None if None in findings else False


def _is_normalised(agent: AgentZip, key: str | None) -> bool | None:
    """Whether one array of an off-policy agent's last observation was normalised, or None if it does not tell."""
    seen, raw = (_part(value, key) for value in (agent.last_observation, agent.last_raw_observation))
    if seen is None or raw is None or seen.shape != raw.shape:
        return None
    if seen.dtype != raw.dtype:
        return True
    # VecNormalize gives floats. Since version 2 at the latest, they are float32.
    if seen.dtype.kind != "f" or (seen.dtype != np.float32 and not agent.is_of_version_1):
        return False
    box = agent.observation_boxes[key]
    leaves_the_space = seen.shape[1:] == box.shape and box.in_bounds(raw) and not box.in_bounds(seen)
    return True if leaves_the_space else None


def _explains_last_observation(agent: AgentZip, normalisers: dict[str | None, Normaliser]) -> bool | None:
    """Whether these statistics made what an off-policy agent saw last. It is None if the zip does not tell.

    The zip also has a raw observation. Under VecNormalize, the one is the other normalised. Without it, they are one
    step apart, and so usually close.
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
