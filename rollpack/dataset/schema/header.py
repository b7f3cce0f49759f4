"""What every shard, and the manifest, says about the dataset as a whole."""

from dataclasses import dataclass
from typing import Any

from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import Provenance
from rollpack.errors import RefusedError
from rollpack.version import __version__

NEWEST_FORMAT_VERSION = 3


@dataclass(frozen=True)
class Header:
    identity: str  # All shards of one dataset share it. For a collected dataset it is the recipe's identity hash.
    provenance: Provenance
    layout: Layout

    @property
    def format_version(self) -> int:
        """The oldest version that can express this dataset, so that as many releases as possible can read it."""
        # A reader of version 2 would bootstrap from the row that fills the place of a missing final observation.
        if any(origin.lacks_final_observations for origin in self.provenance.origins):
            return 3
        observations = [column for path, column in self.layout.columns.items() if path.startswith("observations")]
        # A reader of version 1 knows no text among observations, and rebuilds the stacks of images alone.
        is_beyond_1 = any(column.is_text or (column.stack and not column.image_chunk) for column in observations)
        return 2 if self.provenance.recipe is None or is_beyond_1 else 1

    @property
    def source_names(self) -> list[str]:
        """In sorted order. A table of episodes refers to a source by its position here."""
        return list(self.provenance.sources)

    @property
    def budgets(self) -> list[Budget]:
        """In the order of `source_names`."""
        return [source.budget for source in self.provenance.sources.values()]

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            "identity": self.identity,
            **self.provenance.to_json(),
            "spaces": self.layout.spaces_json(),
            "columns": self.layout.columns_json(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Header":
        """Raises ValueError where the document is malformed."""
        try:
            layout = Layout.from_json(document["spaces"], document["columns"])
            if not any(path.startswith("observations") for path in layout.columns):
                raise ValueError("it has no observations")
            return cls(str(document["identity"]), Provenance.from_json(document), layout)
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"its description is malformed at {error}") from error


def check_format_version(version: Any, origin: object) -> None:
    if type(version) is not int or version < 1:
        raise ValueError("it has no valid format version")
    if version > NEWEST_FORMAT_VERSION:
        raise RefusedError(
            f"{origin} has format version {version}, and rollpack {__version__} reads up to version "
            f"{NEWEST_FORMAT_VERSION}. Upgrade rollpack."
        )
