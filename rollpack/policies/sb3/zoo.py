"""What stood between the environment and the agent in training, read without running any code."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from rollpack.common.documents import read_bytes, refuse_lfs_pointer
from rollpack.errors import InputError, import_extra, one_line
from rollpack.policies.safe_loading import as_array, read_pickle

CONFIG = "config.yml"
ARGUMENTS = "args.yml"
NORMALISER = "vecnormalize.pkl"
# This is a normaliser that lies beside the zip without being named after it, and so may be another agent's.
UNNAMED_NORMALISER = "vec_normalize.pkl"
# This is such a file in a folder that has several agents.
SHARED_NORMALISER = "shared_vec_normalize.pkl"
# This takes the place of a dict key for an observation that is a single array.
WHOLE_OBSERVATION = None

# A YAML file with many aliases can expand into an enormous document.
_MOST_ALIASES = 16
# These leave the observations and the actions as they are.
_HARMLESS_WRAPPERS = ("Monitor", "VecMonitor", "RecordEpisodeStatistics", "DoneOnSuccessWrapper")


@dataclass(frozen=True)
class _PythonObject:
    """Stands for an object that a YAML file names, and that was not made."""

    tag: str

    def __str__(self) -> str:
        return self.tag


class Normaliser(NamedTuple):
    """The statistics with which VecNormalize scaled one array of the observation."""

    mean: np.ndarray
    deviation: np.ndarray
    clip: float


@dataclass
class Wrappers:
    """How the environment was made and wrapped in training, as far as the agent's files say."""

    env_id: str | None = None
    time_feature: bool = False
    frame_stack: int = 1
    frame_skip: int | None = None
    has_atari_wrapper: bool = False
    # An argument is None if a recipe cannot hold its value. The whole is None if it is given as Python code.
    env_kwargs: dict[str, Any] | None = field(default_factory=dict)
    normalised: bool | None = None  # This is what the Zoo's config says. It is None where there is no config.
    normalisers: dict[str | None, Normaliser] = field(default_factory=dict)  # They go by key of the observation.


def read_wrappers(files: Mapping[str, Path]) -> Wrappers:
    config = _read_yaml(files[CONFIG]) if CONFIG in files else {}
    arguments = _read_yaml(files[ARGUMENTS]) if ARGUMENTS in files else {}
    wrappers = Wrappers(arguments["env"] if isinstance(arguments.get("env"), str) else None)
    for name, options in [
        *_names_and_options(config.get("env_wrapper")),
        *_names_and_options(config.get("vec_env_wrapper")),
    ]:
        class_name = name.rpartition(".")[2]
        if class_name == "TimeFeatureWrapper" and not options:
            wrappers.time_feature = True
        elif class_name == "AtariWrapper" and options.keys() <= {"frame_skip", "terminal_on_life_loss", "clip_reward"}:
            wrappers.has_atari_wrapper = True
            wrappers.frame_skip = options.get("frame_skip")
        elif class_name not in _HARMLESS_WRAPPERS:
            raise InputError(
                f"{files[CONFIG]} names the wrapper {name!s:.100}, which rollpack cannot reproduce. Register the "
                "wrapped environment under an id of its own, and take the wrapper out of a copy of that file."
            )
    if isinstance(config.get("frame_stack"), int):
        wrappers.frame_stack = config["frame_stack"]
    wrappers.env_kwargs = _env_kwargs(config.get("env_kwargs") or {}, arguments.get("env_kwargs") or {})
    if "policy" in config or "normalize" in config:
        setting = config.get("normalize")
        wrappers.normalised = bool(setting) and not re.search(r"norm_obs\W+False", str(setting))
    if file := normaliser_file(files):
        wrappers.normalisers = _read_normalisers(file)
    elif wrappers.normalised:
        raise InputError(
            f"{files[CONFIG]} says that observations were normalised, but {NORMALISER} is missing. Restore it."
        )
    return wrappers


def normaliser_file(files: Mapping[str, Path]) -> Path | None:
    return files.get(NORMALISER) or files.get(UNNAMED_NORMALISER) or files.get(SHARED_NORMALISER)


def _env_kwargs(in_config: Any, on_command_line: Any) -> dict[str, Any] | None:
    if not isinstance(in_config, dict) or not isinstance(on_command_line, dict):
        return None
    arguments = in_config | on_command_line
    # How an episode is shown has no effect on it.
    return {str(name): _storable_or_none(value) for name, value in arguments.items() if name != "render_mode"}


def _storable_or_none(value: Any) -> Any:
    """The value, if it comes back unchanged from both TOML and JSON, as which a recipe is recorded."""
    try:
        tomli_w.dumps({"value": value})
        return value if json.loads(json.dumps(value, allow_nan=False)) == value else None
    except (TypeError, ValueError, RecursionError):
        return None


def _names_and_options(entry: Any) -> list[tuple[str, dict[str, Any]]]:
    """The wrappers in an entry of the config.

    The Zoo writes a wrapper as a name or as {name: options}, either alone or in a list.
    """
    if not entry:
        return []
    found: list[tuple[str, dict[str, Any]]] = []
    for wrapper in entry if isinstance(entry, list) else [entry]:
        if isinstance(wrapper, dict):
            found += [(str(name), options if isinstance(options, dict) else {}) for name, options in wrapper.items()]
        else:
            found.append((str(wrapper), {}))
    return found


def _read_yaml(path: Path) -> dict[str, Any]:
    yaml = import_extra("yaml", "sb3", "A Stable-Baselines3 agent")

    def construct_harmlessly(loader: Any, tag: str, node: Any) -> Any:
        """The Zoo dumps OrderedDicts, which become dicts. Tuples become lists, and other objects stand-ins."""
        if tag == "tuple":
            return loader.construct_sequence(node, deep=True)
        if not tag.endswith("collections.OrderedDict"):
            return _PythonObject(tag)
        pairs = loader.construct_sequence(node, deep=True)[0]
        return dict(pairs)

    # The constructor goes on a subclass, so that other users of SafeLoader are not affected.
    loader = type("Loader", (yaml.SafeLoader,), {})
    yaml.add_multi_constructor("tag:yaml.org,2002:python/", construct_harmlessly, loader)
    content = read_bytes(path)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(content)) > _MOST_ALIASES:
            raise ValueError(f"it has more than {_MOST_ALIASES} aliases")
        return dict(yaml.load(content, loader) or {})
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"{path} is not a valid settings file: {one_line(error)}") from error


def _read_normalisers(path: Path) -> dict[str | None, Normaliser]:
    content = path.read_bytes()
    refuse_lfs_pointer(content, path)
    try:
        saved = read_pickle(content).state
        if not saved["norm_obs"]:
            return {}
        by_key = saved["obs_rms"] if isinstance(saved["obs_rms"], dict) else {WHOLE_OBSERVATION: saved["obs_rms"]}
        normalisers: dict[str | None, Normaliser] = {}
        for key, running in by_key.items():
            mean = np.array(_numbers(running.state["mean"]), np.float64)
            variance = np.array(_numbers(running.state["var"]), np.float64)
            deviation = np.sqrt(variance + _numbers(saved["epsilon"]))
            normalisers[key] = Normaliser(mean, deviation, float(_numbers(saved["clip_obs"])))
    except Exception as error:
        raise InputError(f"{path} is not a saved VecNormalize ({one_line(error)}). Copy it again.") from error
    return normalisers


def _numbers(value: Any) -> np.ndarray:
    array = as_array(value)
    if array is None:
        raise ValueError("its statistics are not numbers")
    return array
