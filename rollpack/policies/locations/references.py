"""The text that names a policy, such as a path, "demo:pong" or "hf:OWNER/NAME"."""

import os
from collections.abc import Callable
from pathlib import Path

from rollpack.errors import InputError, suggestion
from rollpack.policies.locations.base import PolicyLocation
from rollpack.policies.locations.folder import FolderLocation, is_policy
from rollpack.policies.locations.hub import HubLocation

RANDOM = "random"
EXPERT = "expert"
_DEMOS = Path(__file__).parents[1] / "demos"
_CODE_SCHEMES = ("py", "object")


def demo_names() -> list[str]:
    return sorted(f"demo:{path.name}" for path in _DEMOS.iterdir() if path.is_dir())


def _open_demo(reference: str, _revision: str | None) -> PolicyLocation:
    names = demo_names()
    if reference not in names:
        raise InputError(f"There is no {reference}.{suggestion(reference, names)} Bundled: {', '.join(names)}.")
    return FolderLocation(_DEMOS / reference.removeprefix("demo:"), reference)


# To add a place that policies come from, list it here under the word before the colon.
SCHEMES: dict[str, Callable[[str, str | None], PolicyLocation]] = {"demo": _open_demo, "hf": HubLocation}


def scheme_of(reference: str) -> str:
    return reference.partition(":")[0]


def is_code(reference: str) -> bool:
    """Whether the policy is written in Python."""
    return scheme_of(reference) in _CODE_SCHEMES


def has_files(reference: str) -> bool:
    return reference not in (RANDOM, EXPERT) and not is_code(reference)


def is_kept_in_datasets(reference: str) -> bool:
    """Whether a dataset keeps a copy of this policy's files. Every installation has the demos, so they need none."""
    return has_files(reference) and scheme_of(reference) != "demo"


def open_location(reference: str, revision: str | None = None) -> PolicyLocation:
    opener = SCHEMES.get(scheme_of(reference))
    return opener(reference, revision) if opener else FolderLocation(Path(reference))


def normalise(reference: str, base: Path) -> str:
    """One spelling for each policy. A relative path is taken to start at `base`, and becomes absolute."""
    scheme, colon, rest = reference.partition(":")
    if reference.lower() == RANDOM or (colon and scheme.lower() == "demo"):
        return reference.lower()
    # A folder that is called expert, and holds a policy, keeps its meaning.
    if reference.lower() == EXPERT and not is_policy(base / reference):
        return EXPERT
    if scheme == "py":
        module, _, factory = rest.rpartition(":")
        if module.endswith(".py"):
            return f"py:{absolute(module, base)}:{factory}"
    if colon and scheme.lower() in (*SCHEMES, *_CODE_SCHEMES):
        return f"{scheme.lower()}:{rest}"
    return absolute(reference, base)


def absolute(path: str, base: Path) -> str:
    joined = base / os.path.expanduser(path)
    if joined.name == "..":
        return str(joined.resolve())
    # The last part is left unresolved. In a download cache, a checkpoint is a link to a file without a useful name.
    return str(joined.parent.resolve() / joined.name)
