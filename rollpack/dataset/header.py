"""What every shard, and the manifest, says about the dataset as a whole."""

from dataclasses import dataclass
from typing import Any

from rollpack.dataset.layout import Layout
from rollpack.dataset.table import Budget
from rollpack.errors import RefusedError
from rollpack.version import __version__

FORMAT_VERSION = 1
JSON_FIELDS = ("recipe", "spaces", "columns")


@dataclass(frozen=True)
class Header:
    identity: str  # a hash of the half of the recipe that decides the episodes
    recipe: dict[str, Any]
    layout: Layout

    @property
    def sources(self) -> list[str]:
        return sorted(self.recipe["sources"])

    @property
    def budgets(self) -> list[Budget]:
        tables = [self.recipe["sources"][name] for name in self.sources]
        return [Budget(table.get("episodes"), table.get("steps")) for table in tables]

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "recipe": self.recipe,
            "spaces": self.layout.spaces_json(),
            "columns": self.layout.columns_json(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Header":
        try:
            layout = Layout.from_json(document["spaces"], document["columns"])
            header = cls(str(document["identity"]), document["recipe"], layout)
            limits = [[limit for limit in budget if limit is not None] for budget in header.budgets]
            if not limits or not all(each and all(type(n) is int and n > 0 for n in each) for each in limits):
                raise ValueError("a source has no valid budget")
            if not isinstance(header.recipe["env"]["id"], str) or "observations" not in "".join(layout.columns):
                raise ValueError("it names no environment or no observations")
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"its description is malformed at {error}") from error
        return header


def check_version(version: Any, origin: object) -> None:
    if type(version) is not int or version < 1:
        raise ValueError("it has no valid format version")
    if version > FORMAT_VERSION:
        raise RefusedError(
            f"{origin} has format version {version}, and rollpack {__version__} reads up to version "
            f"{FORMAT_VERSION}. Upgrade rollpack."
        )
