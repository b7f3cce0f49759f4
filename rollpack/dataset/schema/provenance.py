"""Where a dataset's episodes came from, as far as reading and describing it need to know.

A collected dataset stores its whole recipe as a JSON document. This is the one module that looks inside that
document. Code that needs more of it, to make the environment again, uses `Recipe.recorded`.

Any other dataset has an `Origin` instead. A selection also has the provenance of each dataset that its episodes were
first stored in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.compatibility import with_detail_of_pictures, without_retired_keys
from rollpack.dataset.schema.origin import Origin

SOURCE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
DEFAULT_SOURCE = "default"
# These keys of a source say how it explores. Each is given with the value at which it has no effect.
_EXPLORATION_DEFAULTS = {"deterministic": False, "epsilon": 0, "noise": 0, "temperature": 1}


@dataclass(frozen=True)
class SourceProvenance:
    """One source's budget, and what is known of its policy."""

    budget: Budget
    policy: str | None = None
    checkpoint_file: str | None = None
    checkpoint_sha256: str | None = None
    revision: str | None = None
    training_return: float | None = None
    exploration: dict[str, float] = field(default_factory=dict)  # It has the keys that differ from their defaults.
    portable: bool = False
    keep: dict[str, float] = field(default_factory=dict)  # Only episodes within these limits were stored.
    teacher: "SourceProvenance | None" = None  # Its budget means nothing.
    teacher_share: float = 0
    target_return: float | None = None
    chunk: int | None = None

    def acts_as(self, other: "SourceProvenance") -> bool:
        """Whether both make the same episodes, as far as this can tell. A recipe's identity also covers `kwargs`."""
        ours, theirs = [
            (each.checkpoint_sha256, each.exploration, each.chunk, each.keep, each.teacher_share)
            for each in (self, other)
        ]
        if self.teacher and other.teacher:
            return ours == theirs and self.teacher.acts_as(other.teacher)
        return ours == theirs and self.teacher is other.teacher

    @property
    def policy_text(self) -> str:
        return " ".join(filter(None, [self.policy, self.checkpoint_file])) or "an unknown policy"

    def facts(self) -> list[tuple[str, str]]:
        """Labelled lines on what sets its episodes apart from plain ones of its policy."""
        lines = [("chunk", f"{self.chunk} actions are taken from each call")] if self.chunk else []
        if self.target_return is not None:
            key = "noise" if "noise" in self.exploration or "epsilon" not in self.exploration else "epsilon"
            found = f"{key} {self.exploration.get(key, 0):g}"
            lines.append(("target return", f"{self.target_return:,g}, for which rollpack has found {found}"))
        if self.teacher:
            share = f", which takes {100 * self.teacher_share:g}% of the steps" if self.teacher_share else ""
            lines.append(("teacher", self.teacher.policy_text + share))
        if self.keep:
            lines.append(("keep", ", ".join(f"{key} = {str(limit).lower()}" for key, limit in self.keep.items())))
        return lines

    @property
    def exploration_text(self) -> str:
        """How it explores, as in "deterministic, epsilon 0.1". An unknown or random policy has no such text."""
        if self.policy in (None, "random"):
            return ""
        settings = [key if value is True else f"{key} {value:g}" for key, value in self.exploration.items()]
        return ", ".join(settings) or "the policy's own"


class Ancestor(NamedTuple):
    """A collected or imported dataset, as far as a selection has episodes of it."""

    sources: dict[str, str]  # For each source of the selection that came from it, this has the name that it had there.
    provenance: "Provenance"
    versions: list[dict[str, str]]
    checked: int  # A check had made this many of its episodes again.


@dataclass(frozen=True)
class Provenance:
    """The sources and the environment of a dataset, with the recipe or the origin that they are read from."""

    sources: dict[str, SourceProvenance]
    env_id: str | None = None
    pipeline: str | None = None  # It names the preprocessing of observations, where an environment has several.
    actions_clipped: bool = False
    listed_infos: tuple[str, ...] = ()  # These info keys were asked for by name.
    expected_return: float | None = None
    imports: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()
    recipe: dict[str, Any] | None = None  # Only a collected dataset has one.
    # This is what gets written. It differs from `recipe` only if `has_local_paths`.
    shareable_recipe: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None  # Every other dataset has this.
    ancestors: tuple[Ancestor, ...] = ()  # Only a selection has any.
    in_written_order: bool = False  # If false, episodes are in order of source and id.

    @classmethod
    def from_recipe(cls, as_stored: dict[str, Any]) -> "Provenance":
        """Reads a stored recipe. A malformed document raises ValueError, KeyError, TypeError or AttributeError."""
        as_stored = with_detail_of_pictures(as_stored)
        recipe = local_paths.shareable(as_stored)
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
            recipe=as_stored,
            shareable_recipe=recipe,
        )

    @classmethod
    def without_recipe(cls, episode_counts: Mapping[str, int], env_id: str | None, origin: Origin) -> "Provenance":
        """The provenance of episodes that rollpack did not collect. `episode_counts` is by source."""
        if origin.is_recording:
            return cls({DEFAULT_SOURCE: SourceProvenance(Budget())}, env_id, imports=(*origin.imports,), origin=origin)
        sources = _read_sources({name: {"episodes": count} for name, count in episode_counts.items()})
        return cls(
            sources,
            env_id,
            actions_clipped=origin.actions_in_bounds,
            imports=tuple(origin.imports),
            origin=origin,
            in_written_order=True,
        )

    @classmethod
    def of_selection(cls, episode_counts: Mapping[str, int], origin: Origin, ancestors: list[Ancestor]) -> "Provenance":
        provenances = [ancestor.provenance for ancestor in ancestors]
        bare = cls.without_recipe(episode_counts, _if_shared([each.env_id for each in provenances]), origin)
        inherited = {
            name: ancestor.provenance.sources[first_name]
            for ancestor in ancestors
            for name, first_name in ancestor.sources.items()
        }
        return replace(
            bare,
            sources={name: replace(inherited[name], budget=source.budget) for name, source in bare.sources.items()},
            pipeline=_if_shared([each.pipeline for each in provenances]),
            actions_clipped=all(each.actions_clipped for each in provenances),
            ancestors=tuple(ancestors),
        )

    def to_json(self) -> dict[str, Any]:
        """The one entry that it adds to a header."""
        if self.origin is None:
            return {"recipe": self.shareable_recipe}
        counts = {name: source.budget.episodes for name, source in self.sources.items()}
        document: dict[str, Any] = {"env": self.env_id, "episodes": counts, **self.origin.to_json()}
        if self.in_written_order:
            document["in_written_order"] = True
        if self.ancestors:
            document["ancestors"] = [
                {"sources": sources, **provenance.to_json(), "versions": versions, "checked": checked}
                for sources, provenance, versions, checked in self.ancestors
            ]
        return {"origin": document}

    @classmethod
    def from_json(cls, header: dict[str, Any]) -> "Provenance":
        if "origin" not in header:
            return cls.from_recipe(header["recipe"])
        document = header["origin"]
        origin = Origin.from_json(document)
        ancestors = [
            Ancestor(
                dict(entry["sources"]),
                cls.from_json(entry),
                [dict(each) for each in entry["versions"]],
                int(entry.get("checked", 0)),
            )
            for entry in document.get("ancestors", ())
        ]
        if ancestors:
            return cls.of_selection(document["episodes"], origin, ancestors)
        provenance = cls.without_recipe(document["episodes"], _text(document["env"]), origin)
        return replace(provenance, in_written_order=bool(document.get("in_written_order")))

    @property
    def roots(self) -> list["Provenance"]:
        """The provenances of a selection's ancestors. Any other dataset is its own root."""
        return [ancestor.provenance for ancestor in self.ancestors] or [self]

    def root_of(self, source: str) -> tuple["Provenance", str]:
        """Where a source's episodes were first stored, and the name that it had there."""
        for ancestor in self.ancestors:
            if source in ancestor.sources:
                return ancestor.provenance, ancestor.sources[source]
        return self, source

    @property
    def versions_of_ancestors(self) -> list[dict[str, str]]:
        every = [versions for ancestor in self.ancestors for versions in ancestor.versions]
        return [versions for position, versions in enumerate(every) if versions not in every[:position]]

    @property
    def origins(self) -> list[Origin]:
        """The dataset's own origin, and those of the imports that it has episodes of, whose authors keep credit."""
        provenances = [self, *(ancestor.provenance for ancestor in self.ancestors)]
        return [provenance.origin for provenance in provenances if provenance.origin]

    @property
    def env_name(self) -> str:
        """The environment's id, or words to show in its place."""
        if self.env_id is None and self.ancestors:
            return ", ".join(dict.fromkeys(root.env_name for root in self.roots))
        return "an unnamed environment" if self.env_id is None else self.env_id

    @property
    def has_local_paths(self) -> bool:
        """Whether its recipe was stored with paths or settings of the machine that made it."""
        return self.recipe not in (None, self.shareable_recipe)

    @property
    def is_portable(self) -> bool:
        return all(source.portable for source in self.sources.values())

    @property
    def code(self) -> list[str]:
        """The modules and functions that collecting its recipe would import and run."""
        policies = [str(each.policy) for source in self.sources.values() for each in (source, source.teacher) if each]
        is_a_function = self.env_name.startswith(("py:", "object:"))
        module_of_env = self.env_name if is_a_function else self.env_name.rpartition(":")[0]
        factories = [policy for policy in policies if policy.lower().startswith("py:")]
        named = [*self.imports, module_of_env, *self.wrappers, *factories]
        return list(dict.fromkeys(filter(None, named)))

    def has_environment_of(self, other: "Provenance") -> bool:
        """Whether both have the same environment, with the same settings. Neither may be a selection."""
        if self.recipe is None or other.recipe is None:
            # An import knows less than a recipe does, so only what it states can disagree.
            ours, theirs = self.env_table, other.env_table
            keys = (ours.keys() & theirs.keys()) - {"instruction"}
            return self.env_id == other.env_id and all(ours[key] == theirs[key] for key in keys)
        return _comparable_env(self.recipe) == _comparable_env(other.recipe)

    @property
    def env_table(self) -> dict[str, Any]:
        """The keys of [env], as far as they are known."""
        return self.origin.environment if self.origin else self.shareable_recipe["env"]

    @property
    def pixels_table(self) -> dict[str, Any] | None:
        """The keys of `record.pixels`, if it has drawn pictures."""
        return self.recipe.get("record", {}).get("pixels") if self.recipe else None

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


def with_shared_environment(roots: Sequence[Provenance]) -> Provenance | None:
    """The root that says the most about the environment, or None unless they all have the same."""
    first, *rest = sorted(roots, key=lambda root: root.recipe is None)
    return first if all(first.has_environment_of(other) for other in rest) else None


def _comparable_env(recipe: dict[str, Any]) -> dict[str, Any]:
    env = local_paths.comparable(recipe, recipe.get("paths", {}))["env"]
    return {**without_retired_keys(env), "reuse": None, "instruction": None}


def _read_sources(tables: Mapping[str, Any]) -> dict[str, SourceProvenance]:
    if not tables:
        raise ValueError("it has no sources")
    return {name: _read_source(tables[name]) for name in sorted(tables)}


def _read_source(table: dict[str, Any]) -> SourceProvenance:
    budget = Budget(table.get("episodes"), table.get("steps"))
    limits = [limit for limit in budget if limit is not None]
    if not limits or not all(type(limit) is int and limit > 0 for limit in limits):
        raise ValueError("a source has no valid budget")
    policy = _read_policy(table, budget)
    teacher = _read_policy(table["teacher"], budget) if "teacher" in table else None
    keep = table.get("keep")
    return replace(
        policy,
        portable=policy.portable and (teacher is None or teacher.portable),
        keep=dict(keep) if isinstance(keep, dict) else {},
        teacher=teacher,
        teacher_share=_number(table.get("teacher_share")) or 0,
        target_return=_number(table.get("target_return")),
    )


def _read_policy(table: dict[str, Any], budget: Budget) -> SourceProvenance:
    return SourceProvenance(
        budget,
        policy=_text(table.get("policy")),
        checkpoint_file=_text(table.get("checkpoint_file")),
        checkpoint_sha256=_text(table.get("checkpoint_sha256")),
        revision=_text(table.get("revision")),
        training_return=_number(table.get("training_return")),
        exploration={
            key: table[key]
            for key, default in _EXPLORATION_DEFAULTS.items()
            if _number(table.get(key)) not in (None, default)
        },
        portable=table.get("portable") is True,
        chunk=table.get("chunk"),
    )


def _if_shared(values: list[str | None]) -> str | None:
    return values[0] if len(set(values)) == 1 else None


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None
