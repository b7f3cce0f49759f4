"""What an export says about its dataset beyond its format's own fields, so that an import can know it again."""

import json
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from rollpack.collectors.registry import reference_scores_of
from rollpack.common import trees
from rollpack.common.documents import parse_json
from rollpack.common.user_modules import module_name, split_reference
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import Provenance, with_shared_environment
from rollpack.dataset.schema.variation import TABLES, VARIATION
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.episode_table import seed_of
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.episodes import ForeignEpisode

# The description goes under this name, as JSON, wherever the format keeps metadata.
OWN_KEY = "rollpack"
# These columns have a row for the final observation too.
STATE_COLUMNS = ("pixels", "sim_state")
# An episode has this among its facts, as false, if it lacks its final observation.
HAS_FINAL = "has_final_observation"


def description_for(provenance: Provenance, **more: Any) -> str:
    root = with_shared_environment(provenance.roots)
    scores = reference_scores_of(provenance)
    has_stated_scores = any(origin.reference_scores for origin in provenance.origins)
    rates = {each.origin.frame_rate if each.origin else 0 for each in provenance.roots}
    known = Origin(
        authors=authors_of(provenance),
        license=license_of(provenance),
        citation="\n".join(dict.fromkeys(origin.citation for origin in provenance.origins if origin.citation)),
        reference_scores=[scores.low, scores.high] if scores and has_stated_scores else [],
        frame_rate=rates.pop() if len(rates) == 1 else 0,
        environment=root.env_table if root else {},
        imports=[module_name(split_reference(reference)[0]) for reference in root.imports] if root else [],
    )
    return json.dumps(known.to_json() | more)


def origin_of_own_export(description: Any, origin: Origin) -> Origin:
    """Adds rollpack's own `description`, if the file has one, to what the format's own fields say."""
    if not description:
        return origin
    known = Origin.from_json(parse_json(description, "The description that rollpack left in it"))
    return replace(origin, **known.to_json())


def facts_of_episode(reader: ColumnReader, row: int, **more: Any) -> str:
    """An episode's source, seed, truncation and metadata as JSON, for a format that has no place for them."""
    entry = reader.table[row]
    facts = {
        "source": reader.source_names[entry["source"]],
        "seed": seed_of(entry),
        "truncated": bool(entry["truncated"]),
        "metadata": episode_metadata.decode(reader.metadata(row)),
    }
    if entry["lacks_final_observation"]:
        facts[HAS_FINAL] = False
    return json.dumps(facts | more, separators=(",", ":"))


def restore_facts(episode: ForeignEpisode, text: bytes) -> None:
    facts = json.loads(text)
    episode.source, episode.seed, episode.metadata = facts["source"], facts["seed"], dict(facts["metadata"])
    episode.truncations[-1] |= facts["truncated"]
    episode.has_final_observation = facts.get(HAS_FINAL, True)


def take_variation(episode: ForeignEpisode, fields: dict[str, Any]) -> None:
    """Moves the draws of `env.vary` back out of the fields that an export has put them among."""
    group = fields.get(VARIATION)
    # An environment may have an info of that name too.
    if isinstance(group, dict) and all(name.partition(".")[0] in TABLES for name in group):
        for name, values in fields.pop(VARIATION).items():
            episode.variation[name] = rows.read(rows.as_rows(values, name), 0, 1, name)[0]


def with_keys_as_given(tree: Any) -> Any:
    """Unquotes the keys of a tree. An export names its fields after the columns, where a / or % is quoted."""
    return trees.fold(
        tree,
        lambda _keys, values: values,
        on_dict=lambda children: {unquote(key): child for key, child in children.items()},
    )


def authors_of(provenance: Provenance) -> list[str]:
    return list(dict.fromkeys(author for origin in provenance.origins for author in origin.authors))


def license_of(provenance: Provenance) -> str:
    return ", ".join(dict.fromkeys(origin.license for origin in provenance.origins if origin.license))


def summary_of(dataset: StoredDataset) -> str:
    """A paragraph for the format's own description."""
    provenance = dataset.provenance
    verb = "Collected" if provenance.recipe else "Exported"
    sentences = [f"{verb} with rollpack. The environment is {provenance.env_name}."]
    sentences.append(f"The original's digest is {dataset.digest}.")
    for origin in provenance.origins:
        sentences += filter(None, [origin.description, *origin.notes])
    return " ".join(sentences)
