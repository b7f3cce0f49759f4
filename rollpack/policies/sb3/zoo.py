"""What stood between the environment and the agent in training, read without running any code."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.documents import MAX_SETTINGS_BYTES, read_text, refuse_lfs_pointer
from rollpack.errors import InputError, import_extra, one_line
from rollpack.policies.inert import as_array, read_pickle
from rollpack.policies.sb3.agent_files import ARGUMENTS, CONFIG, NORMALISER

log = logging.getLogger(__name__)

_HARMLESS_WRAPPERS = ("Monitor", "VecMonitor", "RecordEpisodeStatistics")


class Statistics(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    clip: float


@dataclass
class Wrappers:
    env_id: str | None = None
    time_feature: bool = False
    frame_stack: int = 1
    frame_skip: int | None = None
    statistics: dict[str | None, Statistics] = field(default_factory=dict)  # by key; None for a plain observation


def read_wrappers(files: Mapping[str, Path]) -> Wrappers:
    config, arguments = (_read_yaml(files[name]) if name in files else {} for name in (CONFIG, ARGUMENTS))
    wrappers = Wrappers(arguments["env"] if isinstance(arguments.get("env"), str) else None)
    for name, options in [*_listed(config.get("env_wrapper")), *_listed(config.get("vec_env_wrapper"))]:
        short = name.rpartition(".")[2]
        if short == "TimeFeatureWrapper" and not options:
            wrappers.time_feature = True
        elif short == "AtariWrapper" and options.keys() <= {"frame_skip", "terminal_on_life_loss", "clip_reward"}:
            wrappers.frame_skip = options.get("frame_skip")
        elif short not in _HARMLESS_WRAPPERS:
            raise InputError(
                f"{files[CONFIG]} names the wrapper {name!s:.100}, which rollpack cannot reproduce. Register the "
                "wrapped environment under an id of its own, and take the wrapper out of a copy of that file."
            )
    if isinstance(config.get("frame_stack"), int):
        wrappers.frame_stack = config["frame_stack"]
    if env_kwargs := arguments.get("env_kwargs") or config.get("env_kwargs"):
        log.warning("The agent was trained with env_kwargs %.200s. Set env.kwargs to match.", env_kwargs)
    if NORMALISER in files:
        wrappers.statistics = _read_statistics(files[NORMALISER])
    elif config.get("normalize") and not re.search(r"norm_obs\W+False", str(config["normalize"])):
        raise InputError(
            f"{files[CONFIG]} says that observations were normalised, but {NORMALISER} is missing. Restore it."
        )
    return wrappers


def _listed(wrappers: Any) -> list[tuple[str, dict[str, Any]]]:
    entries = wrappers if isinstance(wrappers, list) else [wrappers] if wrappers else []
    pairs = [pair for entry in entries for pair in (entry.items() if isinstance(entry, dict) else [(entry, None)])]
    return [(str(name), options if isinstance(options, dict) else {}) for name, options in pairs]


def _read_yaml(path: Path) -> dict[str, Any]:
    yaml = import_extra("yaml", "sb3", "A Stable-Baselines3 agent")

    def plain(loader: Any, tag: str, node: Any) -> Any:
        """The Zoo dumps OrderedDicts. Any other Python object stays the text of its tag."""
        return dict(loader.construct_sequence(node, deep=True)[0]) if tag.endswith("collections.OrderedDict") else tag

    loader = type("Loader", (yaml.SafeLoader,), {})
    yaml.add_multi_constructor("tag:yaml.org,2002:python/", plain, loader)
    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > 16:
            raise ValueError("it has more than 16 aliases")
        return dict(yaml.load(text, loader) or {})
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"{path} is not a valid settings file: {one_line(error)}") from error


def _read_statistics(path: Path) -> dict[str | None, Statistics]:
    refuse_lfs_pointer(content := path.read_bytes(), path)
    try:
        state = read_pickle(content).state
        running = state["obs_rms"] if state["norm_obs"] else {}
        statistics: dict[str | None, Statistics] = {}
        for key, each in running.items() if isinstance(running, dict) else [(None, running)]:
            mean, variance = (np.array(_numbers(each.state[name]), np.float64) for name in ("mean", "var"))
            statistics[key] = Statistics(
                mean, np.sqrt(variance + _numbers(state["epsilon"])), float(_numbers(state["clip_obs"]))
            )
    except Exception as error:
        raise InputError(f"{path} is not a saved VecNormalize ({one_line(error)}). Copy it again.") from error
    return statistics


def _numbers(value: Any) -> np.ndarray:
    if (array := as_array(value)) is None:
        raise ValueError("its statistics are not numbers")
    return array
