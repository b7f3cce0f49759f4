"""The public functions. Their imports wait until they are called, so that `import rollpack` is instant."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rollpack.errors import CollectionError, InputError, abridged, require

if TYPE_CHECKING:
    from rollpack.dataset.manifest import Catalog
    from rollpack.dataset.reader import Dataset

log = logging.getLogger(__name__)

PathLike: TypeAlias = str | os.PathLike[str]


def collect(
    policy: PathLike | Callable[..., Any],
    output: PathLike,
    *,
    episodes: int | str | None = None,
    steps: int | str | None = None,
    env: str | None = None,
    deterministic: bool | None = None,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    policy_index: int | None = None,
    imports: Sequence[str] = (),
    trust: bool = False,
    workers: int | None = None,
    device: str | None = None,
    compression: str | None = None,
    executor: str | None = None,
    part: str | None = None,
    tasks: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Any:
    """Makes, finishes or grows the dataset in `output`, and returns it. A suite gives a dict of them, by task.

    `policy` may be a recipe file, or a callable as docs/policies.md describes. The other arguments are the flags of
    `rollpack collect`; `settings` is `--set`, with dotted keys.
    """
    flags = {key: value for key, value in locals().items() if key not in ("policy", "output", "settings")}

    from rollpack.jobs.compose import compose, flag_overrides, parse_part
    from rollpack.jobs.launch import launch
    from rollpack.jobs.progress import Progress

    composition = compose(policy, flag_overrides(flags, settings or {}), _listed(tasks), trust)
    results = launch(composition, user_path(output), Progress() if progress else lambda _: None, parse_part(part))
    if failed := [f"{result.name} ({result.error})" for result in results if result.error]:
        raise CollectionError(f"{len(failed)} of {len(results)} tasks failed: {abridged(failed)}")
    datasets = {result.name: _dataset(result.folder, result.catalog, None) for result in results if result.catalog}
    return datasets if composition.is_suite else datasets[""]


def load(path: PathLike, *, memory: int | None = None, checksums: bool = True) -> "Dataset":
    """Opens a dataset: a folder, or hf:OWNER/NAME[/TASK][@REVISION].

    Columns are held in memory as far as `memory` bytes go (1 GiB by default), and the rest is streamed. Each shard's
    SHA-256 is compared when it is first read. Without `checksums`, only the chunks that are read are checked.
    """
    from rollpack.dataset.inventory import open_single

    require(
        memory is None or (isinstance(memory, Real) and memory >= 0), f"memory is a number of bytes, not {memory!r}"
    )
    if os.fspath(path).startswith("hf:"):
        from rollpack.exports.push import download

        path = download(os.fspath(path))
    folder = user_path(path)
    catalog = open_single(folder)
    if not catalog.complete:
        log.warning("%s is unfinished, so short episodes may be overrepresented. Collect again to finish it.", folder)
    for shard in () if checksums else catalog.shards:
        shard.trusted = True
    return _dataset(folder, catalog, memory)


def make_env(path: PathLike, *, imports: Sequence[str] = (), trust: bool = False, **kwargs: Any) -> Any:
    """The Gymnasium environment that a dataset came from. `kwargs`, such as `render_mode`, go to it.

    A dataset cannot import a module by itself, so name a custom environment's in `imports`. `trust` lets text in
    the recorded `env.kwargs`, which may name a file, through to the environment.
    """
    return load(path).make_env(imports=imports, trust=trust, **kwargs)


def user_path(path: PathLike) -> Path:
    if not os.fspath(path):
        raise InputError("A folder's name cannot be empty.")
    return Path(os.path.expanduser(path))


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _dataset(folder: Path, catalog: "Catalog", memory: int | None) -> "Dataset":
    from rollpack.dataset.reader import Dataset
    from rollpack.dataset.store import DEFAULT_MEMORY

    return Dataset(folder, catalog, DEFAULT_MEMORY if memory is None else memory, _recorded_env)


def _recorded_env(recipe: dict[str, Any], imports: Sequence[str], trust: bool, kwargs: dict[str, Any]) -> Any:
    from rollpack.jobs.replay import recorded_collector

    if "max_episode_steps" in kwargs:
        recipe = {**recipe, "env": {**recipe["env"], "max_episode_steps": kwargs.pop("max_episode_steps")}}
    return recorded_collector(recipe, imports, trust)[1].make_env(**kwargs)
