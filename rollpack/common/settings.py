"""What every table of a recipe shares: strict types, counts such as "500k", and errors that name the key."""

import json
import re
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_args, get_origin

import tomli_w
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, WithJsonSchema

from rollpack.errors import InputError, suggestion

_COUNT = re.compile(
    r"""
    (?P<number>
        [+-]?
        (?: \d{1,3} (?:,\d{3})+ | \d+ (?:_\d+)* )  # 1,000,000 or 1_000_000
        (?: \.\d+ )?
        (?: e \+? \d{1,2} )?
    )
    [ ]? (?P<unit> [kmb]? )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_MAX_COUNT = 10**15


class Settings(BaseModel):
    """A table of settings. It cannot be changed, and it refuses unknown keys and values of the wrong type."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )


Table = TypeVar("Table", bound=Settings)


def changed(table: Table, **values: Any) -> Table:
    """A copy of the table with these values, which are not validated."""
    return table.model_copy(update=values)


def parse_count(value: Any) -> int:
    """Reads a count such as 500000, "500k", "1M", "1e6", "1_000_000" or "1,000,000"."""
    match = _COUNT.fullmatch(str(value).strip())
    # In much of the world "1.000" is a thousand, so it is refused rather than read as 1.
    ambiguous = isinstance(value, str) and re.fullmatch(r"\d+\.000", value.strip())
    if match and not ambiguous:
        number = Decimal(match["number"].replace(",", "")) * _UNITS[match["unit"].lower()]
        if number == int(number) and 1 <= number <= _MAX_COUNT:
            return int(number)
    raise ValueError("should be a whole number of at least 1, such as 100, 500k, 1M or 1e6")


Count = Annotated[
    int,
    BeforeValidator(parse_count),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "examples": ["500k", "1M"]}]}),
]
Lowercase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def _storable(table: dict[str, Any]) -> dict[str, Any]:
    """Refuses a table that cannot be written both as TOML and as JSON, as a dataset's recipe must be."""
    try:
        tomli_w.dumps(table)
        return dict(json.loads(json.dumps(table, allow_nan=False)))
    except (TypeError, ValueError):
        raise ValueError("should hold only finite numbers, text, true, false, lists and tables") from None


Arguments = Annotated[dict[str, Any], AfterValidator(_storable)]


def validate(model: type[Table], document: Any, origin: str = "") -> Table:
    """Makes a table of settings, or raises an InputError that names `origin`, the bad key and what it accepts."""
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        problem = _describe(model, failure.errors()[0])
    raise InputError(f"{origin}: {problem}" if origin else problem)


def _describe(model: type[Settings], error: Any) -> str:
    """One of pydantic's errors, in the words of a recipe."""
    path, siblings = _locate(model, error["loc"])
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        return f"unknown key {key}.{_hint_for_unknown_key(model, path, siblings)}"
    if error["type"] == "model_type":
        message = "should be a table"
    elif "[key]" in error["loc"]:  # This is how pydantic marks an error in the name of a source or task.
        message = "should be a name of up to 64 letters, digits and _.- (an environment's id can go in env.id)"
    else:
        message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    about_a_whole_table = error["type"] == "value_error" and isinstance(error["input"], dict)
    if about_a_whole_table:
        return f"{key}: {message}." if key else f"{message}."
    return f"{key} {message}, not {error['input']!r:.80}."


def _hint_for_unknown_key(model: type[Settings], path: list[str], siblings: list[str]) -> str:
    """Offers a key of another table or of another spelling, or else lists what the table accepts."""
    namesakes = [key for key in _dotted_keys(model) if key.rpartition(".")[2] == path[-1]]
    hint = suggestion(".".join(path), namesakes[:1]) or suggestion(path[-1], siblings)
    if hint:
        return hint
    if namesakes:
        return f" Did you mean {namesakes[0]}?"
    return f" Accepted: {', '.join(siblings)}."


def _table_type(annotation: Any) -> type[Settings] | None:
    """The kind of table inside an annotation such as `Pixels | None` or `dict[str, Source]`, if there is one."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    for argument in get_args(annotation):
        table = _table_type(argument)
        if table is not None:
            return table
    return None


def _locate(model: type[Settings], location: tuple[Any, ...]) -> tuple[list[str], list[str]]:
    """The parts of the key that an error is about, and the other keys of its table.

    pydantic's location goes on past the key, to say which member of a union failed. That rest is dropped.
    """
    remaining = [str(part) for part in location if part != "[key]"]
    path: list[str] = []
    while remaining:
        path.append(remaining.pop(0))
        field = model.model_fields.get(path[-1])
        table = _table_type(field.annotation) if field else None
        if field is None or table is None:
            break
        if remaining and (get_origin(field.annotation) is dict or remaining[0].isdecimal()):
            path.append(remaining.pop(0))  # It is the name of a source or task, or a position in a list.
        model = table
    return path, list(model.model_fields)


def _dotted_keys(model: type[Settings]) -> list[str]:
    """The model's own keys, and those of the tables directly in it."""
    keys = list(model.model_fields)
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            keys += [f"{name}.{key}" for key in field.annotation.model_fields]
    return keys
