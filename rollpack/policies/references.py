"""The text that names a policy, such as a path, "demo:pong" or "hf:OWNER/NAME", and the place that it leads to."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from rollpack.common import hub
from rollpack.errors import InputError, abridged, require, suggestion
from rollpack.policies.base import LocalPolicy
from rollpack.policies.formats import FORMATS, unrecognised, what_a_policy_can_be

RANDOM = "random"
EXPERT = "expert"
_DEMOS = Path(__file__).parent / "demos"
_CODE_SCHEMES = ("py", "object")
_HUB_FILE = re.compile(r"(?P<repository>hf:[^/]+/[^/]+)/(?P<file>[^@]+)(?P<revision>@.+)?")
_LISTING_TIMEOUT_SECONDS = 30


class PolicyLocation(Protocol):
    """A place that holds a policy's files. Register a new kind in `SCHEMES`."""

    name: str
    revision: str | None  # On the Hub, this is the commit once a file has been fetched. Elsewhere it is None.
    checkpoint: str | None  # It is set if the user's reference singles out one checkpoint.
    policy_index: int | None  # It is set if the user's reference singles out one policy of a population.

    def files(self) -> list[str]:
        """Its files, as relative paths with forward slashes."""

    def fetch(self, file: str) -> Path:
        """Where one of the files is on this machine, after downloading it if need be."""


class FolderLocation:
    """A policy in a folder on this machine."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        """Opens the policy at `path`, which is its folder, or a file or folder in it that its format knows."""
        policy = _require_policy(path)
        self._folder = policy.folder
        self.name = name or str(policy.folder)
        self.revision: str | None = None
        self.checkpoint = policy.checkpoint
        self.policy_index = policy.policy_index

    def files(self) -> list[str]:
        nested_folders = {name for policy_format in FORMATS for name in policy_format.nested_folders}
        found = []
        for parent, folders, names in os.walk(self._folder, followlinks=True):
            relative = Path(parent).relative_to(self._folder)
            # A policy may lie in a home folder, so the walk goes no deeper than some format needs.
            if len(relative.parts) == 1:
                folders[:] = [folder for folder in folders if folder in nested_folders]
            elif len(relative.parts) > 1:
                folders.clear()
            found += [(relative / name).as_posix() for name in names if not name.startswith(".")]
        return sorted(found)

    def fetch(self, file: str) -> Path:
        return self._folder / file


def _locate(path: Path) -> LocalPolicy | None:
    """The policy that a path stands for.

    If several formats know the path, the one whose folder is nearest to it wins.
    """
    answers = [policy_format.locate(path) for policy_format in FORMATS]
    return max(filter(None, answers), key=lambda policy: len(policy.folder.parts), default=None)


def is_policy(path: Path) -> bool:
    return path.exists() and _locate(path) is not None


def _require_policy(path: Path) -> LocalPolicy:
    if not path.exists():
        neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = suggestion(path.name, ["random", "expert", *neighbours])
        raise InputError(f"{path} does not exist.{hint} {what_a_policy_can_be()}")
    policy = _locate(path)
    if policy is not None:
        return policy
    children = sorted(path.iterdir()) if path.is_dir() else []
    policies_inside = [str(child) for child in children if child.is_dir() and _locate(child)]
    if policies_inside:
        raise InputError(f"{path} is not itself a policy. Did you mean {abridged(policies_inside)}?")
    raise unrecognised(path)


def fetch_file(reference: str) -> Path:
    """Downloads the one file that hf:OWNER/NAME/FILE names."""
    match = _HUB_FILE.fullmatch(reference)
    if match is None:
        raise InputError(f"{reference} is not of the form hf:OWNER/NAME/FILE or hf:OWNER/NAME/FILE@REVISION.")
    return HubLocation(match["repository"] + (match["revision"] or ""), None).fetch(match["file"])


class HubLocation:
    """A policy on the Hugging Face Hub. Only the files that are asked for are downloaded."""

    checkpoint: str | None = None
    policy_index: int | None = None

    def __init__(self, reference: str, revision: str | None) -> None:
        """Opens a repository. `revision` is what a recipe has pinned, and wins over one in the reference."""
        self.name = reference
        self._client = hub.client()
        parsed = hub.parse(reference)
        require(not parsed.task, f"{reference} is not of the form hf:OWNER/NAME. A policy is a whole repository")
        self._repository = parsed.repository
        self.revision: str | None = revision or parsed.revision
        self._files: list[str] | None = None

    def files(self) -> list[str]:
        if self._files is None:
            with hub.explaining_errors(self.name):
                self._files = sorted(self._list())
        return self._files

    def fetch(self, file: str) -> Path:
        with hub.explaining_errors(self.name):
            download = functools.partial(self._client.hf_hub_download, self._repository, file, revision=self.revision)
            path = Path(hub.with_retries(download))
        # The cache keeps files in a folder named after their commit. Later files are taken from the same commit, so
        # that a push in the meantime cannot mix two versions.
        self.revision = path.parents[file.count("/")].name
        return path

    def _list(self) -> list[str]:
        # Unlike list_repo_files, this does not retry for half a minute where there is no network.
        ask = functools.partial(
            self._client.model_info, self._repository, revision=self.revision, timeout=_LISTING_TIMEOUT_SECONDS
        )
        try:
            info = ask()
        except Exception as error:
            if hub.is_refusal(error):
                raise
            cached = self._cached_files()
            if cached:
                return cached
            info = hub.with_retries(ask)
        return [sibling.rfilename for sibling in info.siblings]

    def _cached_files(self) -> list[str]:
        try:
            # Asking for no files in particular lets the client return a snapshot that has only some of them.
            found = self._client.snapshot_download(
                self._repository, revision=self.revision, local_files_only=True, allow_patterns=[]
            )
        except self._client.errors.LocalEntryNotFoundError:
            return []
        snapshot = Path(found)
        self.revision = snapshot.name
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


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
