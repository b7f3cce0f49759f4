"""RLDS, read and written through TensorFlow Datasets.

An episode of T actions has T+1 steps, or T if it neither terminated nor has a final observation. An import holds an
episode as its file has it, and decodes its pictures a few at a time.
"""

import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.common.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.dataset.reading.column_names import column_tree
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.dataset.schema.variation import is_variation
from rollpack.dataset.storage import files
from rollpack.dataset.storage.episode_metadata import FINAL_INFO, INSTRUCTION
from rollpack.dataset.storage.episode_table import is_open_ended
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import RefusedError, import_extra, require
from rollpack.formats.base import DatasetFormat
from rollpack.formats.foreign import flat_files, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Notes, ReadContext, naming_faults
from rollpack.formats.own_exports import (
    HAS_FINAL,
    OWN_KEY,
    STATE_COLUMNS,
    description_for,
    facts_of_episode,
    origin_of_own_export,
    restore_facts,
    summary_of,
    take_variation,
    with_keys_as_given,
)

_INFO, _FEATURES = "dataset_info.json", "features.json"
_EARLY_TERMINAL = "In EPISODES, is_terminal is set before the last step. Every step is kept, and the last terminates."
# This many episodes show whether a set's last steps have real actions.
_SAMPLE = 16

# Each file holds about this much, counted before compression.
_FILE_BYTES = 2**30
_NAMED_BY_RLDS = ("observations", "actions", "rewards", "terminations", "truncations")


class RldsFormat(DatasetFormat):
    """A folder of TFRecord files, with the two JSON files that describe them."""

    file_pattern = r"([^/]+/)?(dataset_info\.json|features\.json|rollpack\.json|[^/]+\.tfrecord-[^/]+)"

    @staticmethod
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

        def episodes(context: ReadContext) -> Iterator[ForeignEpisode]:
            return _episodes(path, is_own_export, context.notes)

        return ForeignDataset(str(path), episodes, origin, origin.environment.get("id"))

    def check(self, dataset: StoredDataset, name: str) -> None:
        _tensorflow_datasets()

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        tfds, reader = _tensorflow_datasets(), ColumnReader.of(dataset)
        plain_name = re.sub(r"\W", "_", name.rpartition("/")[2].lower(), flags=re.ASCII)
        identity = tfds.core.DatasetIdentity(
            name=f"rollpack_{plain_name}",
            version=tfds.core.Version("1.0.0"),
            data_dir=str(path),
            module_name="rollpack",
        )
        info = tfds.core.DatasetInfo(
            builder=identity, features=_features(tfds, dataset.layout), description=summary_of(dataset)
        )
        path.mkdir()
        (path / f"{OWN_KEY}.json").write_text(description_for(dataset.provenance))
        step_bytes = sum(column.stacked_row_bytes for column in dataset.layout.columns.values())
        episodes_per_file = max(1, int(_FILE_BYTES / step_bytes / reader.lengths.mean()))
        writer = tfds.core.SequentialWriter(info, episodes_per_file)
        try:
            _write_episodes(writer, reader)
        except _tensorflow().errors.OpError as error:
            # TensorFlow has errors of its own for a failed write. Their text is the file, a semicolon and the cause.
            raise OSError(error.message.rpartition("; ")[2]) from error


def _refuse_what_leads_elsewhere(path: Path, documents: list[dict[str, Any]]) -> None:
    """Refuses foreign classes and paths. TensorFlow Datasets would import the former, and open the latter."""
    for keys, value in trees.leaves_by_keys(documents, branches=(dict, list)).items():
        names_code = keys[-1] in ("pythonClassName", "type") and not str(value).startswith("tensorflow_datasets.")
        is_path = keys[-1] in ("filepathTemplate", "name") and keys[0] == 0
        leads_out = is_path and (str(value).startswith(("/", "~")) or ".." in str(value) or ":" in str(value))
        if names_code or leads_out:
            raise RefusedError(f"{path} refers to {value!s:.100}, which is outside it. rollpack will not open it.")


def _episodes(path: Path, is_own_export: bool, notes: Notes) -> Iterator[ForeignEpisode]:
    tfds = _tensorflow_datasets()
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
    """Sorts the keys of a tree. TensorFlow Datasets gives them in another order in each process."""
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
    return rows.decoded(values, lambda content: feature.decode_example(_tensorflow().constant(content)).numpy(), field)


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
    if "reward" not in steps and "rewards" in steps:
        raise ValueError("has rewards, where RLDS calls for reward. Pass its episodes to rollpack.write")
    states = {}
    if is_own_export:
        del steps["discount"]
        states = {name: with_keys_as_given(steps.pop(name)) for name in STATE_COLUMNS if name in steps}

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
    actions, rewards = steps.pop("action"), steps.pop("reward", None)
    terminations, truncations = is_last & terminated, is_last & (not terminated)
    episode = ForeignEpisode(name, observations, actions, rewards, terminations, truncations, **states)
    episode.infos, episode.metadata = steps, facts
    if is_own_export:
        _undo_export(episode)
    elif instruction := _instruction_in(steps):
        facts[INSTRUCTION] = instruction
    return episode


def _instruction_in(steps: dict[str, Any]) -> str:
    """The sets of Open X-Embodiment repeat the task's sentence at every step."""
    texts = steps.get("language_instruction")
    if isinstance(texts, rows.LazyRows) and texts.dtype.kind == "S" and len(texts.shape) == 1:
        return texts[:1][0].decode()
    return ""


def _acts_at_last(steps: dict[str, Any]) -> bool:
    """Whether the last step has a real action or reward, as in many sets, and not RLDS's zeros or NaN."""
    values = [
        _last_row(leaf, field)
        for field in ("action", "reward")
        if field in steps
        for leaf in trees.leaves(steps[field])
    ]
    is_filler = any(each.dtype.kind == "f" and np.isnan(each).all() for each in values)
    return not is_filler and any(map(np.count_nonzero, values))


def _is_discrete(actions: Any) -> bool:
    """Whether actions are integers. Then 0 is an action too, so only other episodes show whether it is a filler."""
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
    take_variation(episode, with_keys_as_given(fields))
    episode.observations, episode.actions, episode.infos = with_keys_as_given(
        (episode.observations, episode.actions, fields.get("infos", {}))
    )
    if OWN_KEY in facts:
        restore_facts(episode, facts[OWN_KEY])
    else:  # A stored export may have only these two facts.
        episode.source, episode.seed = facts.pop("source").decode(), int(facts.pop("seed")) % 2**64


def _terminated(steps: dict[str, Any], count: int, notes: Notes) -> bool:
    """Whether the episode terminated. This takes the three flags out of the steps, and checks them."""
    terminal = next((field for field in flat_files.TERMINALS if field in steps), "is_terminal")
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


def _write_episodes(writer: Any, reader: ColumnReader) -> None:
    writer.initialize_splits(["train"])
    for row, entry in enumerate(reader.table):
        facts = {"episode_id": entry["id"], "seed": entry["seed"], "source": reader.source_names[entry["source"]]}
        facts[OWN_KEY] = facts_of_episode(reader, row)
        writer.add_examples({"train": [{"steps": _steps(reader, row), **facts}]})
    writer.close_all()


def _map_columns_to_dicts(space: Space, root: str, function: Callable[[str, Spec], Any]) -> Any:
    """Like `spaces.map_columns`, but TFDS has no tuples, so their positions become keys."""
    return trees.fold(
        space,
        lambda keys, spec: function(spaces.column_path(root, keys), spec),
        on_dict=lambda children: {spaces.path_part(key): child for key, child in children.items()},
        on_sequence=lambda children: {str(position): child for position, child in enumerate(children)},
    )


def _map_other_columns(layout: Layout, function: Callable[[str], Any]) -> Any:
    """Calls `function` for the columns that RLDS has no name for, which keep their own. Infos are nested."""
    others = {name: paths for name, paths in column_tree(layout).items() if paths and name not in _NAMED_BY_RLDS}
    return trees.fold(
        others,
        lambda _keys, path: function(path),
        on_dict=lambda children: {spaces.path_part(key): child for key, child in children.items()},
    )


def _features(tfds: Any, layout: Layout) -> Any:
    def tensor(path: str, _spec: Spec | None = None) -> Any:
        column = layout.columns[path]
        shape = column.stacked_shape
        if column.is_text:
            return tfds.features.Tensor(shape=shape, dtype=np.str_) if shape else tfds.features.Text()
        # Without an encoding, TFDS would store each pixel as an int64, and float64 as float32.
        if column.holds_images:
            encoding = "zlib"
        elif column.dtype == np.float64:
            encoding = "bytes"
        else:
            encoding = "none"
        return tfds.features.Tensor(shape=shape, dtype=column.dtype.type, encoding=encoding)

    step = {
        "observation": _map_columns_to_dicts(layout.observation_space, "observations", tensor),
        "action": _map_columns_to_dicts(layout.action_space, "actions", tensor),
        **({"reward": tensor("rewards")} if layout.has_rewards else {}),
        "discount": np.float32,
        "is_first": np.bool_,
        "is_last": np.bool_,
        "is_terminal": np.bool_,
        **_map_other_columns(layout, tensor),
    }
    episode = {"steps": tfds.features.Dataset(step), "episode_id": np.int64, "seed": np.int64, "source": np.str_}
    return tfds.features.FeaturesDict(episode | {OWN_KEY: np.str_})


def _steps(reader: ColumnReader, row: int) -> dict[str, Any]:
    """An episode's steps. The last holds the final observation, and zeros in the columns that have no such row."""
    layout = reader.layout
    # RLDS allows a meaningless final observation only in a terminal step. Otherwise the last action ends the episode.
    count = reader.lengths[row] + (0 if is_open_ended(reader.table[row]) else 1)

    def with_zero_row(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros_like(values[:1])])[:count]

    def read(path: str, _spec: Spec | None = None) -> np.ndarray:
        values = reader.episode(path, row)
        if is_variation(path):
            return np.repeat(values[:1], count, axis=0)
        return values[:count] if layout.columns[path].extra_row else with_zero_row(values)

    steps = np.arange(count)
    is_last = steps == steps[-1]
    return {
        "observation": _map_columns_to_dicts(layout.observation_space, "observations", read),
        "action": _map_columns_to_dicts(layout.action_space, "actions", read),
        **({"reward": read("rewards")} if layout.has_rewards else {}),
        "discount": with_zero_row((~reader.episode("terminations", row)).astype(np.float32)),
        "is_first": steps == 0,
        "is_last": is_last,
        "is_terminal": is_last & reader.table["terminated"][row],
        **_map_other_columns(layout, read),
    }


def _tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("absl").setLevel(logging.ERROR)
    return import_extra("tensorflow", "rlds", "RLDS")


def _tensorflow_datasets() -> Any:
    """Imports the library so that it is quiet and stays off the network."""
    _tensorflow()
    library = import_extra("tensorflow_datasets", "rlds", "RLDS")
    # Some versions ask Google's servers whether they have a dataset of this name, and have no public switch for that.
    library.core.utils.gcs_utils._is_gcs_disabled = True
    return library
