"""A recipe's [env.vary] table."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from rollpack.common import trees
from rollpack.common.settings import Arguments, Settings
from rollpack.dataset.schema.variation import TABLES
from rollpack.envs.mujoco import model_arrays
from rollpack.envs.variation import Choice, Distribution, LogUniform, Uniform, Variation

_KINDS = ("uniform", "log_uniform", "choice")
_FORMS = "{ uniform = [a, b] }, { log_uniform = [a, b] } or { choice = [...] }"


# It is not a `Settings`, so that a stronger table replaces it whole, and does not merge with it.
class Draw(BaseModel):
    """How one value is drawn for each episode. It has exactly one of its keys."""

    model_config = Settings.model_config

    uniform: list[float] | None = Field(None, description="The two ends of a range.")
    log_uniform: list[float] | None = Field(None, description="The same, but the logarithm is uniform.")
    choice: list[Any] | None = Field(None, description="Values that are all equally likely.")

    @property
    def listed(self) -> list[Any]:
        """The ends or the choices."""
        return self.uniform or self.log_uniform or self.choice or []

    def distribution(self) -> Distribution:
        if self.choice:
            return Choice(self.choice)
        return Uniform(*self.listed) if self.uniform else LogUniform(*self.listed)


def _by_dotted_name(table: Any) -> Any:
    """Checks a table of draws, and gives `body_mass.torso` as one name, where TOML has a table within a table."""
    if not isinstance(table, dict):
        return table
    draws: dict[str, Any] = {}
    for name, draw in (found for key, value in table.items() for found in _draws_in(key, value)):
        if name in draws:
            raise ValueError(f"{name} is given twice")
        draws[name] = draw
    return draws


def _draws_in(name: str, table: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(table, dict) or not table:
        raise ValueError(f"{name} = {table!r:.80} is not of the form NAME = {_FORMS}")
    own = {kind: value for kind, value in table.items() if kind in _KINDS and not isinstance(value, dict)}
    if len(own) > 1:
        raise ValueError(f"{name} has both {' and '.join(own)}. Keep one")
    for kind, values in own.items():
        _check(f"{name}.{kind}", kind, values)
        yield name, own
    for key in [key for key in table if key not in own]:
        yield from _draws_in(f"{name}.{key}", table[key])


def _check(name: str, kind: str, values: Any) -> None:
    try:
        TypeAdapter(Arguments).validate_python({kind: values})
    except ValueError:
        raise ValueError(f"{name} should hold only finite numbers, text, true, false, lists and tables") from None
    if kind == "choice":
        if not isinstance(values, list) or not values:
            raise ValueError(f"{name} should be a list of at least one value, not {values!r:.80}")
    elif not (isinstance(values, list) and len(values) == 2 and _are_numbers(values) and values[0] <= values[1]):
        raise ValueError(f"{name} should be two numbers, with the lower first, not {values!r:.80}")
    elif kind == "log_uniform" and values[0] <= 0:
        raise ValueError(f"{name} should have both ends above 0, not {values}")


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


_Draws = Annotated[dict[str, Draw], BeforeValidator(_by_dotted_name, json_schema_input_type=dict[str, dict[str, Any]])]


class Vary(Settings):
    """What is drawn anew for each episode, from its seed."""

    kwargs: _Draws = Field({}, description=f"Arguments for `gymnasium.make`, by name. Each is `{_FORMS}`.")
    reset_options: _Draws = Field({}, description="Options for `reset`, in the same form.")
    model: _Draws = Field(
        {},
        description="Factors on a MuJoCo model, in the same form. Each is for a whole array, such as `body_mass`, or "
        "for one element, such as `body_mass.torso`.",
    )

    @model_validator(mode="after")
    def _require_one_time_limit(self) -> "Vary":
        if "max_episode_steps" in self.kwargs:
            raise ValueError("kwargs.max_episode_steps cannot vary. Set one time limit, with env.max_episode_steps")
        return self

    @model_validator(mode="after")
    def _require_sensible_factors(self) -> "Vary":
        for name, draw in self.model.items():
            if not _are_numbers(draw.listed):
                raise ValueError(f"model.{name} is a factor, so its choices should be numbers")
            names, least = {name, name.partition(".")[0]}, min(draw.listed)
            if least <= 0 and names.intersection(model_arrays.POSITIVE):
                raise ValueError(f"model.{name} is a factor that should be above 0, not {least:g}")
            if least < 0 and names.intersection(model_arrays.NOT_NEGATIVE):
                raise ValueError(f"model.{name} is a factor that should be at least 0, not {least:g}")
        return self

    def by_name(self) -> dict[str, Draw]:
        """Every key, by a name such as "kwargs.g". They are sorted, so the order in a recipe changes nothing."""
        return {f"{table}.{name}": draw for table in TABLES for name, draw in sorted(getattr(self, table).items())}

    def variation(self) -> Variation:
        return Variation({name: draw.distribution() for name, draw in self.by_name().items()})

    def clash_with(self, table: str, fixed: dict[str, Any]) -> str | None:
        """Names a key that is drawn and also has another value: in `fixed`, or as a part of another drawn one."""
        drawn = list(getattr(self, table))
        others = [".".join(keys) for keys in trees.leaves_by_keys(fixed, branches=(dict,))]
        for name in drawn:
            for other in [*others, *(each for each in drawn if each != name)]:
                if f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}."):
                    where = f"env.{table}" if other in others else f"env.vary.{table}"
                    return f"{where}.{other} and env.vary.{table}.{name} set the same value. Remove one"
        return None
