"""What an export says about its dataset beyond its format's own fields, so that an import can know it again."""

import json
from dataclasses import replace
from typing import Any

from rollpack.common.documents import parse_json
from rollpack.common.user_modules import module_name, split_reference
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import Provenance, with_shared_environment
from rollpack.dataset.storage.stored_dataset import StoredDataset

# The description goes under this name, as JSON, wherever the format keeps metadata.
OWN_KEY = "rollpack"


def description_for(provenance: Provenance) -> str:
    root = with_shared_environment(provenance.roots)
    known = Origin(
        authors=authors_of(provenance),
        license=license_of(provenance),
        environment=root.env_table if root else {},
        imports=[module_name(split_reference(reference)[0]) for reference in root.imports] if root else [],
    )
    return json.dumps(known.to_json())


def origin_of_own_export(description: Any, origin: Origin) -> Origin:
    """`origin` is what the format's own fields say. `description` is None where rollpack did not write the file."""
    if not description:
        return origin
    known = Origin.from_json(parse_json(description, "The description that rollpack left in it"))
    return replace(origin, **known.to_json())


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
