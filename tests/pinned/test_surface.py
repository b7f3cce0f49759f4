"""Everything in surface.json has been released, so it must stay. That file may only grow.

Run as a script, this prints today's surface, from which a release adds its new entries.
"""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollpack

HERE = Path(__file__).parent
FROZEN_HOPPER = HERE.parent / "dataset/frozen/v1/hopper"


def output_of(*arguments):
    return subprocess.check_output([sys.executable, "-m", "rollpack", *arguments], text=True)


def flags():
    """Each command with each of its flags. A flag that takes a value ends in `=`."""
    found = []
    for command in re.findall(r"^  (\S+)", output_of("--help").partition("Commands:")[2], re.MULTILINE):
        options = output_of(command, "--help").partition("Options:")[2]
        for spelling in re.findall(r"^  (-\S*(?: \S+)*)", options, re.MULTILINE):
            words = spelling.replace(",", " ").replace(" / ", " ").split()
            names = [word for word in words if re.fullmatch(r"--?[a-z][\w-]*", word)]
            takes_value = len(names) < len(words)
            found += [f"{command} {name}{'=' if takes_value else ''}" for name in names]
    return found


def recipe_keys():
    """Each key by its dotted name, with its default and the words that it accepts."""
    schema = json.loads(output_of("schema"))

    def keys_of(table, prefix):
        for key, field in table["properties"].items():
            text = json.dumps(field)
            inner = re.search(r'"#/\$defs/(\w+)"', text)
            yield prefix + key
            if inner:
                yield from keys_of(schema["$defs"][inner[1]], f"{prefix}{key}.") if key != "tasks" else ()
                continue
            yield f"{prefix}{key} defaults to {json.dumps(field.get('default'))}"
            for option in [field, *field.get("anyOf", [])]:
                yield from (f"{prefix}{key} accepts {word}" for word in option.get("enum", []))

    return list(keys_of(schema, ""))


def parameters_of(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}(**)"
        elif parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{name}(*)"
        else:
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {position}"
            default = "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
            yield f"{name}({parameter.name}): {place}, {default}"


def python_names():
    """The public names, and the public attributes and methods of what they return."""
    data = rollpack.load(FROZEN_HOPPER)
    found = [f"rollpack.{name}" for name in rollpack.__all__]
    for name in rollpack.__all__:
        value = getattr(rollpack, name)
        if inspect.isfunction(value):
            found += parameters_of(name, value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            found += [f"{name} is a {base.__name__}" for base in value.__mro__[1:]]
    returned = {
        "Dataset": data,
        "Episode": data[0],
        "sampler": data.sampler(1, priorities=True),
        "windows": data.windows(1, length=1),
        "episode_sampler": data.episode_sampler(1),
        "spec": data.specs["actions"],
        "statistics": data.observation_statistics(),
    }
    for owner, value in returned.items():
        for name in dir(value):
            if not name.startswith("_"):
                found.append(f"{owner}.{name}")
                is_property = isinstance(getattr(type(value), name, None), property)
                if not is_property and inspect.ismethod(getattr(value, name)):
                    found += parameters_of(f"{owner}.{name}", getattr(value, name))
    return [*found, *parameters_of("Episode", rollpack.Episode)]


def info_keys():
    facts = json.loads(output_of("info", FROZEN_HOPPER, "--json"))
    return [*facts, *(f"sources.{key}" for key in facts["sources"]["default"])]


PARTS = {"flags": flags, "recipe keys": recipe_keys, "python": python_names, "info --json": info_keys}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_was_released_is_gone(part):
    released = json.loads((HERE / "surface.json").read_text())[part]
    assert released and set(released) - set(PARTS[part]()) == set()


def test_nothing_that_was_optional_or_absent_is_required():
    released = json.loads((HERE / "surface.json").read_text())["python"]
    released_functions = {entry.partition("(")[0].removeprefix("rollpack.") for entry in released}
    required = [entry for entry in python_names() if entry.endswith("required")]
    assert [
        entry for entry in required if entry.partition("(")[0] in released_functions and entry not in released
    ] == []


if __name__ == "__main__":
    print(json.dumps({part: sorted(describe()) for part, describe in PARTS.items()}, indent=1))
