"""What every shard, and the manifest, says about the dataset as a whole."""

from dataclasses import dataclass
from typing import Any

from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.compatibility import FORMAT_VERSION
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import Provenance


@dataclass(frozen=True)
class Header:
    """The identity, provenance and layout of a dataset."""

    identity: str  # All shards of one dataset share it. For a collected dataset it is the recipe's identity hash.
    provenance: Provenance
    layout: Layout

    @property
    def source_names(self) -> list[str]:
        """The names of the sources, sorted. A table of episodes refers to a source by its position here."""
        return list(self.provenance.sources)

    @property
    def budgets(self) -> list[Budget]:
        """Each source's budget, in the order of `source_names`."""
        return [source.budget for source in self.provenance.sources.values()]

    @property
    def is_recording(self) -> bool:
        return self.provenance.origin is not None and self.provenance.origin.is_recording

    def has_grown_from(self, earlier: "Header") -> bool:
        """Whether both are of one dataset, which may have gained sources since the earlier one.

        Two copies of a dataset keep its identity, and may each gain another source of the same name.
        """
        ours = self.provenance.sources
        return self.identity == earlier.identity and all(
            name in ours and ours[name].acts_as(source) for name, source in earlier.provenance.sources.items()
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            **self.provenance.to_json(),
            "spaces": self.layout.spaces_json(),
            "columns": self.layout.columns_json(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Header":
        """Reads a header, and raises ValueError where the document is malformed."""
        try:
            layout = Layout.from_json(document["spaces"], document["columns"])
            if not any(path.startswith("observations") for path in layout.columns):
                raise ValueError("it has no observations")
            return cls(str(document["identity"]), Provenance.from_json(document), layout)
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"its description is malformed at {error}") from error
