"""Where a dataset's episodes came from, as far as reading and describing it need to know.

A collected dataset stores its whole recipe as a JSON document. This is the one module that looks inside that
document. Code that needs more of it, to make the environment again, uses `Recipe.recorded`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollpack.dataset.schema.budget import Budget

SOURCE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


@dataclass(frozen=True)
class SourceProvenance:
    budget: Budget
    policy: str | None = None
    checkpoint_file: str | None = None
    checkpoint_sha256: str | None = None
    revision: str | None = None
    training_return: float | None = None


@dataclass(frozen=True)
class Provenance:
    sources: dict[str, SourceProvenance]
    env_id: str | None = None
    pipeline: str | None = None  # It names the preprocessing of observations, where an environment has several.
    actions_clipped: bool = False
    listed_infos: tuple[str, ...] = ()  # These info keys were asked for by name.
    expected_return: float | None = None
    imports: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()
    recipe: dict[str, Any] | None = None  # It is None where the episodes were written from arrays.

    @classmethod
    def from_recipe(cls, recipe: dict[str, Any]) -> "Provenance":
        """A malformed document raises ValueError, KeyError, TypeError or AttributeError."""
        env = recipe["env"]
        if not isinstance(env["id"], str):
            raise ValueError("it names no environment")
        infos = recipe.get("record", {}).get("infos")
        return cls(
            sources=_read_sources(recipe["sources"]),
            env_id=env["id"],
            pipeline=_text(env.get("pipeline")),
            actions_clipped=bool(env.get("clip_actions")),
            listed_infos=tuple(map(str, infos)) if isinstance(infos, list) else (),
            expected_return=_number(recipe.get("expected_return")),
            imports=tuple(map(str, recipe.get("imports", ()))),
            wrappers=tuple(str(wrapper["name"]) for wrapper in env.get("wrappers", ())),
            recipe=recipe,
        )

    @classmethod
    def without_recipe(cls, episode_counts: Mapping[str, int], env_id: str | None = None) -> "Provenance":
        """For episodes that rollpack did not collect. `episode_counts` is by source."""
        return cls(_read_sources({name: {"episodes": count} for name, count in episode_counts.items()}), env_id)

    def to_json(self) -> dict[str, Any]:
        """The one entry that it adds to a header."""
        if self.recipe is not None:
            return {"recipe": self.recipe}
        counts = {name: source.budget.episodes for name, source in self.sources.items()}
        return {"origin": {"env": self.env_id, "episodes": counts}}

    @classmethod
    def from_json(cls, header: dict[str, Any]) -> "Provenance":
        if "origin" in header:
            return cls.without_recipe(header["origin"]["episodes"], _text(header["origin"]["env"]))
        return cls.from_recipe(header["recipe"])

    @property
    def env_name(self) -> str:
        """The environment's id, or words to show in its place."""
        return "an unnamed environment" if self.env_id is None else self.env_id

    @property
    def code(self) -> list[str]:
        """The modules and functions that collecting its recipe would import and run."""
        policies = [str(source.policy) for source in self.sources.values()]
        module_of_env = self.env_name.rpartition(":")[0]
        factories = [policy for policy in policies if policy.lower().startswith("py:")]
        named = [*self.imports, module_of_env, *self.wrappers, *factories]
        return list(dict.fromkeys(filter(None, named)))

    def has_environment_of(self, other: "Provenance") -> bool:
        """Whether both have a recipe, with the same environment and the same settings for it."""
        if self.recipe is None or other.recipe is None:
            return False
        ignored = {"reuse": None}
        return bool(self.recipe["env"] | ignored == other.recipe["env"] | ignored)

    def with_budgets_of(self, later_recipe: dict[str, Any]) -> "Provenance":
        """The same provenance, but with the budgets that a later recipe gives to its sources."""
        later = _read_sources({name: later_recipe["sources"][name] for name in self.sources})
        if self.recipe is None or all(later[name].budget == source.budget for name, source in self.sources.items()):
            return self
        sources = {}
        for name, table in self.recipe["sources"].items():
            others = {key: value for key, value in table.items() if key not in Budget._fields}
            limits = {key: limit for key, limit in later[name].budget._asdict().items() if limit is not None}
            sources[name] = others | limits
        return Provenance.from_recipe({**self.recipe, "sources": sources})


def _read_sources(tables: Mapping[str, Any]) -> dict[str, SourceProvenance]:
    if not tables:
        raise ValueError("it has no sources")
    return {name: _read_source(tables[name]) for name in sorted(tables)}


def _read_source(table: dict[str, Any]) -> SourceProvenance:
    budget = Budget(table.get("episodes"), table.get("steps"))
    limits = [limit for limit in budget if limit is not None]
    if not limits or not all(type(limit) is int and limit > 0 for limit in limits):
        raise ValueError("a source has no valid budget")
    return SourceProvenance(
        budget,
        policy=_text(table.get("policy")),
        checkpoint_file=_text(table.get("checkpoint_file")),
        checkpoint_sha256=_text(table.get("checkpoint_sha256")),
        revision=_text(table.get("revision")),
        training_return=_number(table.get("training_return")),
    )


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None
