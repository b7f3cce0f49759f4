"""What is known of episodes that were imported, written, recorded or selected, and so have no recipe of their own."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rollpack.common import trees
from rollpack.dataset.schema.local_paths import is_local_path


@dataclass(frozen=True)
class Origin:
    """The credit and the facts of a dataset without a recipe. The names of the fields are part of the file format."""

    description: str = ""  # It is a sentence on where the episodes came from.
    authors: list[str] = field(default_factory=list)
    license: str = ""
    citation: str = ""
    notes: list[str] = field(default_factory=list)  # Each says how rollpack has read the source.
    environment: dict[str, Any] = field(default_factory=dict)  # These are keys of a recipe's [env] table.
    imports: list[str] = field(default_factory=list)  # These modules register the environment.
    reference_scores: list[float] = field(default_factory=list)  # The two returns normalise to 0 and to 100.
    actions_in_bounds: bool = False  # If true, no action lies outside its space.
    lacks_final_observations: bool = False  # If true, some episodes do. The episode table says which.
    frame_rate: float = 0  # This is the number of steps in a second of the task, or 0 if that is not known.
    minari_env_spec: str = ""  # It is kept for an export back to Minari.
    # It is kept for an export back to LeRobot: the `robot_type`, and under `features` each column's `key` and `names`.
    lerobot: dict[str, Any] = field(default_factory=dict)
    taken_from: list[dict[str, str]] = field(default_factory=list)  # Each dataset has its `name` and `digest` here.
    is_recording: bool = False  # If true, `rollpack.record` made the dataset and may add to it, so it has no budget.
    recorded_with: dict[str, Any] = field(default_factory=dict)  # A run that adds to a recording must share these.

    def to_json(self) -> dict[str, Any]:
        """The origin as a header has it, without empty fields, and without the folders of files."""
        document = asdict(self)
        document["imports"] = [Path(reference).name for reference in self.imports]
        document["environment"] = trees.map_document(_without_folders, self.environment)
        document["recorded_with"] = trees.map_document(_without_folders, self.recorded_with)
        if self.minari_env_spec:
            spec = trees.map_document(_without_folders, json.loads(self.minari_env_spec))
            document["minari_env_spec"] = json.dumps(spec)
        return {key: value for key, value in document.items() if value}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Origin":
        """Reads an origin. A malformed document raises ValueError, KeyError, TypeError or AttributeError."""
        texts = {key: str(document.get(key, "")) for key in ("description", "license", "citation", "minari_env_spec")}
        lists = {key: [str(item) for item in document.get(key, ())] for key in ("authors", "notes", "imports")}
        scores = [float(score) for score in document.get("reference_scores", ())]
        parents = [{key: str(entry[key]) for key in ("name", "digest")} for entry in document.get("taken_from", ())]
        fields: dict[str, Any] = {**texts, **lists, "environment": dict(document.get("environment", {}))}
        flags = ("actions_in_bounds", "lacks_final_observations", "is_recording")
        fields |= {key: document.get(key) is True for key in flags}
        fields["frame_rate"] = float(document.get("frame_rate", 0))
        fields |= {key: dict(document.get(key, {})) for key in ("lerobot", "recorded_with")}
        return cls(**fields, reference_scores=scores if len(scores) == 2 else [], taken_from=parents)

    def facts(self) -> list[tuple[str, str]]:
        """Labelled lines for a summary, a card or a report."""
        lines = [("origin", self.description)]
        lines += [("taken from", f"{parent['name']}, with the digest {parent['digest']}") for parent in self.taken_from]
        lines += [("authors", ", ".join(self.authors)), ("license", self.license), ("citation", self.citation)]
        lines += [("note", note) for note in self.notes]
        return [(label, text) for label, text in lines if text]


def _without_folders(value: Any) -> Any:
    return f"./{Path(value).name}" if isinstance(value, str) and is_local_path(value) else value
