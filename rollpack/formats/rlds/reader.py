"""Imports RLDS. An episode is held as its file has it, and its pictures are decoded a few at a time."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.common.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.dataset.storage import files
from rollpack.dataset.storage.episode_metadata import FINAL_INFO
from rollpack.errors import RefusedError, require
from rollpack.formats.foreign import flag_names, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Notes, Reading, naming_faults
from rollpack.formats.own_exports import (
    HAS_FINAL,
    OWN_KEY,
    STATE_COLUMNS,
    origin_of_own_export,
    restore_facts,
    with_keys_as_given,
)
from rollpack.formats.rlds.library import tensorflow, tensorflow_datasets

_INFO, _FEATURES = "dataset_info.json", "features.json"
_NO_REWARDS = "The source has no rewards, so all are 0."
_EARLY_TERMINAL = "In EPISODES, is_terminal is set before the last step. Every step is kept, and the last terminates."
# This many episodes show whether a set's last steps have real actions.
_SAMPLE = 16


def find(path: Path) -> ForeignDataset | None:
    if not (path / _INFO).is_file() or not (path / _FEATURES).is_file():
        return None
    info = read_json(files.inside(path, _INFO), MAX_MANIFEST_BYTES)
    _refuse_what_leads_elsewhere(path, [info, read_json(files.inside(path, _FEATURES), MAX_MANIFEST_BYTES)])
    name = "/".join(str(info[key]) for key in ("name", "configName", "version") if info.get(key))
    origin = Origin(
        description=f"Imported from the RLDS dataset {name}. {info.get('description', '')}".strip(),
        license=str(info.get("redistributionInfo", {}).get("license", "")),
        citation=str(info.get("citation", "")).strip(),
    )
    own_file = files.inside(path, f"{OWN_KEY}.json")
    origin = origin_of_own_export(own_file.read_bytes() if own_file.is_file() else None, origin)
    is_own_export = info.get("moduleName") == "rollpack"

    def episodes(reading: Reading) -> Iterator[ForeignEpisode]:
        return _episodes(path, is_own_export, reading.notes)

    return ForeignDataset(str(path), episodes, origin, origin.environment.get("id"))


def _refuse_what_leads_elsewhere(path: Path, documents: list[dict[str, Any]]) -> None:
    """TensorFlow Datasets imports the module of any class that a feature names, and opens any path."""
    for keys, value in trees.leaves_by_keys(documents, branches=(dict, list)).items():
        names_code = keys[-1] in ("pythonClassName", "type") and not str(value).startswith("tensorflow_datasets.")
        is_path = keys[-1] in ("filepathTemplate", "name") and keys[0] == 0
        leads_out = is_path and (str(value).startswith(("/", "~")) or ".." in str(value) or ":" in str(value))
        if names_code or leads_out:
            raise RefusedError(f"{path} refers to {value!s:.100}, which is outside it. rollpack will not open it.")


def _episodes(path: Path, is_own_export: bool, notes: Notes) -> Iterator[ForeignEpisode]:
    tfds = tensorflow_datasets()
    builder = tfds.builder_from_directory(str(path))
    require("steps" in builder.info.features.keys(), f"{path} is not in RLDS's form: it has no steps")  # noqa: SIM118
    step_features = builder.info.features["steps"].feature

    @functools.cache
    def others_act_at_last() -> bool:
        records = itertools.chain.from_iterable(_records(tfds, builder, split) for split in builder.info.splits)
        sample = (_decoded(tfds, step_features, each["steps"], "") for each in itertools.islice(records, _SAMPLE))
        return any(map(_acts_at_last, sample))

    for split in builder.info.splits:
        records = _records(tfds, builder, split)
        for number in itertools.count():
            name = f"episode {number} of the split {split}"
            with naming_faults(path, name):
                record = next(records, None)
                if record is None:
                    break
                steps = _decoded(tfds, step_features, _in_order(record.pop("steps")), "")
                episode = _episode(name, steps, _in_order(record), is_own_export, notes, others_act_at_last)
            if not is_own_export:
                episode.source = split if len(builder.info.splits) > 1 else DEFAULT_SOURCE
            yield episode


def _records(tfds: Any, builder: Any, split: str) -> Iterator[dict[str, Any]]:
    """The split's episodes, whose steps are not decoded yet."""
    decoders = {"steps": tfds.decode.SkipDecoding()}
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:  # Only a data source can read such files.
        source = builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
        return (tfds.as_numpy(builder.info.features.deserialize_example(raw, decoders=decoders)) for raw in source)
    # Files are read one after the other, and nothing is read ahead, since an episode can be very large.
    config = tfds.ReadConfig(
        interleave_cycle_length=1, try_autocache=False, skip_prefetch=True, num_parallel_calls_for_decode=1
    )
    return iter(builder.as_dataset(split=split, decoders=decoders, read_config=config).as_numpy_iterator())


def _in_order(tree: Any) -> Any:
    """TensorFlow Datasets gives the keys of a dict in another order in each process."""
    return trees.fold(tree, lambda _keys, leaf: leaf, on_dict=lambda children: dict(sorted(children.items())))


def _decoded(tfds: Any, feature: Any, values: Any, field: str) -> Any:
    """One feature of all the steps. What is stored as bytes for each step is decoded only when it is read."""
    if isinstance(feature, tfds.features.FeaturesDict):
        return {key: _decoded(tfds, feature[key], values[key], f"{field}/{key}".lstrip("/")) for key in values}
    if not isinstance(values, np.ndarray):
        raise ValueError(f"has {field} whose shape changes from step to step")
    if values.dtype != object or feature.np_dtype in (np.str_, np.object_):
        return rows.as_rows(values, field)
    if isinstance(feature, tfds.features.Tensor):
        return rows.decoded(values, lambda content: np.asarray(feature.decode_example_np(content)), field)
    # Pictures go through TensorFlow, since another JPEG decoder would give other values than its users see.
    return rows.decoded(values, lambda content: feature.decode_example(tensorflow().constant(content)).numpy(), field)


def _episode(
    name: str,
    steps: dict[str, Any],
    facts: dict[str, Any],
    is_own_export: bool,
    notes: Notes,
    others_act_at_last: Callable[[], bool],
) -> ForeignEpisode:
    for field in ("observation", "action"):
        if field not in steps:
            raise ValueError(f"lacks {field}")
    observations = steps.pop("observation")
    count = len(trees.leaves(observations)[0])
    if not count:
        raise ValueError("has no steps")
    terminated = _terminated(steps, count, notes)
    if "reward" not in steps:
        if "rewards" in steps:
            raise ValueError("has rewards, where RLDS calls for reward. Pass its episodes to rollpack.write")
        notes.add(_NO_REWARDS)
        steps["reward"] = np.zeros(count, np.float32)
    states = {}
    if is_own_export:
        del steps["discount"]
        states = {name: steps.pop(name) for name in STATE_COLUMNS if name in steps}

    if is_own_export:
        is_open_ended = not terminated and not json.loads(facts.get(OWN_KEY, "{}")).get(HAS_FINAL, True)
        length = count if is_open_ended else count - 1
    elif count == 1 or _acts_at_last(steps) or (_is_discrete(steps["action"]) and others_act_at_last()):
        length = count
    else:
        length = count - 1
        if final_info := _final_info({name: steps[name] for name in steps if name not in ("action", "reward")}):
            facts[FINAL_INFO] = final_info

    steps = trees.map_leaves(lambda values: rows.sliced(values, 0, length), steps)
    is_last = np.arange(length) == length - 1
    actions, rewards = steps.pop("action"), steps.pop("reward")
    terminations, truncations = is_last & terminated, is_last & (not terminated)
    episode = ForeignEpisode(name, observations, actions, rewards, terminations, truncations, **states)
    episode.infos, episode.metadata = steps, facts
    if is_own_export:
        _undo_export(episode)
    return episode


def _acts_at_last(steps: dict[str, Any]) -> bool:
    """RLDS fills the last step's action and reward with zeros or NaN. But many sets have real ones there."""
    values = [
        _last_row(leaf, field)
        for field in ("action", "reward")
        if field in steps
        for leaf in trees.leaves(steps[field])
    ]
    is_filler = any(each.dtype.kind == "f" and np.isnan(each).all() for each in values)
    return not is_filler and any(map(np.count_nonzero, values))


def _is_discrete(actions: Any) -> bool:
    """Then 0 is an action like any other, so only the set's other episodes show whether it is a filler."""
    return all(leaf.dtype.kind in "biu" for leaf in trees.leaves(actions))


def _final_info(fields: dict[str, Any]) -> dict[str, Any]:
    """What a last step without an action has besides its observation. Fields that are all zeros are left out."""
    found = {}
    for name, values in fields.items():
        if isinstance(values, dict):
            if inner := _final_info(values):
                found[name] = inner
        elif np.count_nonzero(last := _last_row(values, name)):
            found[name] = last[0]
    return found


def _last_row(values: rows.Rows, name: str) -> np.ndarray:
    return rows.read(values, len(values) - 1, len(values), name)


def _undo_export(episode: ForeignEpisode) -> None:
    fields, facts = episode.infos, episode.metadata
    episode.log_probs = fields.get("log_probs")
    episode.observations, episode.actions, episode.infos = with_keys_as_given(
        (episode.observations, episode.actions, fields.get("infos", {}))
    )
    if OWN_KEY in facts:
        restore_facts(episode, facts[OWN_KEY])
    else:  # Exports of the first release have only these two facts.
        episode.source, episode.seed = facts.pop("source").decode(), int(facts.pop("seed")) % 2**64


def _terminated(steps: dict[str, Any], count: int, notes: Notes) -> bool:
    """It takes the three flags out of the steps, and checks them."""
    terminal = next((field for field in flag_names.TERMINALS if field in steps), "is_terminal")
    is_first, is_last, is_terminal = (
        np.asarray(steps.pop(field, np.zeros(count)), bool).ravel() for field in ("is_first", "is_last", terminal)
    )
    if is_first[1:].any():
        raise ValueError(f"has is_first set at step {1 + is_first[1:].argmax()}")
    if is_last[:-1].any():
        raise ValueError(f"has is_last set at step {is_last.argmax()}, but goes on until step {count - 1}")
    # Some sets flag the step whose action ends the episode, and not the last one, which has the final observation.
    if is_terminal.any() and not is_terminal[is_terminal.argmax() : -1].all():
        raise ValueError(f"has {terminal} set at step {is_terminal.argmax()}, but goes on until step {count - 1}")
    if is_terminal[:-1].any():
        notes.add(_EARLY_TERMINAL)
    return bool(is_terminal.any())
