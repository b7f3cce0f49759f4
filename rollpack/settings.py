"""What every table of a recipe shares: strict types, friendly counts and errors that name the key."""

import re
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WithJsonSchema

from rollpack.errors import InputError, suggestion

_COUNT = re.compile(r"([+-]?(?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmb]?)", re.IGNORECASE)
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_MAX_COUNT = 10**15


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )


S = TypeVar("S", bound=Settings)


def parse_count(value: Any) -> int:
    """Takes 500000, "500k", "1M", "1e6", "1_000_000" or "1,000,000"."""
    match = _COUNT.fullmatch(str(value).strip())
    # In much of the world "1.000" is a thousand.
    if match and not (isinstance(value, str) and re.fullmatch(r"\d+\.000", value.strip())):
        number = Decimal(match[1].replace(",", "")) * _MULTIPLIERS[match[2].lower()]
        if number == int(number) and 1 <= number <= _MAX_COUNT:
            return int(number)
    raise ValueError("should be a whole number of at least 1, such as 100, 500k, 1M or 1e6")


Count = Annotated[
    int,
    BeforeValidator(parse_count),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "examples": ["500k", "1M"]}]}),
]
Lowercase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def validate(model: type[S], document: Any, origin: str) -> S:
    """Raises an InputError that names `origin`, the first bad key and what that key accepts."""
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        error = failure.errors()[0]
    path, fields = _locate(model, error["loc"])
    key = ".".join(path)
    prefix = f"{origin}: " if origin else ""
    if error["type"] == "extra_forbidden":
        elsewhere = [name for name in _dotted_keys(model) if name.rpartition(".")[2] == path[-1]]
        hint = suggestion(key, elsewhere[:1]) or suggestion(path[-1], fields)
        hint = f" Did you mean {elsewhere[0]}?" if elsewhere and not hint else hint
        raise InputError(f"{prefix}unknown key {key}.{hint or ' Accepted: ' + ', '.join(fields) + '.'}")
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    if "[key]" in error["loc"]:
        message = "should be a name of up to 64 letters, digits and _.- (an environment's id can go in env.id)"
    if error["type"] == "model_type":
        message = "should be a table"
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        raise InputError(f"{prefix}{key + ': ' if key else ''}{message}.")
    raise InputError(f"{prefix}{key} {message}, not {error['input']!r:.80}.")


def _table_type(annotation: Any) -> type[Settings] | None:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(_table_type, get_args(annotation))), None)


def _locate(model: type[Settings], location: tuple[Any, ...]) -> tuple[list[str], list[str]]:
    """The key that an error is about, without pydantic's labels for union members, and the keys beside it."""
    path: list[str] = []
    parts = iter(part for part in location if part != "[key]")
    for part in parts:
        path.append(str(part))
        field = model.model_fields.get(part)
        table = _table_type(field.annotation) if field else None
        if field is None or table is None:
            break
        if get_origin(field.annotation) is dict and (name := next(parts, None)) is not None:
            path.append(str(name))
        model = table
    return path, list(model.model_fields)


def _dotted_keys(model: type[Settings]) -> list[str]:
    keys = list(model.model_fields)
    for name, field in model.model_fields.items():
        table = _table_type(field.annotation)
        inner = table.model_fields if table else {}
        keys += [f"{name}.{key}" for key in inner if table is field.annotation]
    return keys
