"""The public functions. They import the rest of rollpack when they are called, so that `import rollpack` is instant."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rollpack.errors import CollectionError, InputError, abridged, require

if TYPE_CHECKING:
    from rollpack.dataset.reading.dataset import Dataset
    from rollpack.dataset.schema.provenance import Provenance
    from rollpack.dataset.storage.stored_dataset import StoredDataset
    from rollpack.policies.network import Network

log = logging.getLogger(__name__)

PathLike: TypeAlias = str | os.PathLike[str]


def collect(
    policy: "PathLike | Network | Callable[..., Any]",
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
    """Rolls out a policy and stores its episodes, as `rollpack collect` does.

    If `output` holds an interrupted dataset, this finishes it. With a larger budget, it grows a finished one. An
    argument that is left as None comes from the recipe, or else has its default.

    Args:
        policy: A policy such as "demo:pong" or an experiment's folder, a recipe's .toml file, a `Network`, or a
            callable `policy(observation, state, rng)`. See docs/policies.md.
        output: The dataset's folder.
        episodes: The number of episodes to collect, such as 100 or "10k". It is 10 if no budget is given.
        steps: Collects whole episodes until they have at least this many steps.
        env: A Sample Factory name or a Gymnasium id. By default it is the one that the policy was trained on.
        deterministic: Takes the likeliest action, or the mean, instead of sampling.
        seed: The seed that every episode's own seeds follow from. It is 0 by default.
        checkpoint: "latest" (the default), "best", "milestones" or a file.
        policy_index: Which policy to use, where training made a population of them.
        imports: Modules or .py files that register a custom environment or model.
        trust: Lets code run that is in a Stable-Baselines3 zip, or in a dataset's copy of a `Network`.
        workers: The number of processes. By default there is one for each usable core.
        device: Where networks run: "cpu" (the default), "cuda" or "auto".
        compression: "gzip" (the default) or "zstd".
        executor: "local" (the default), "slurm" or "ray".
        part: "I/N" makes only part I of N of the dataset, counting from 0. See docs/clusters.md.
        tasks: For a suite, the tasks to collect. By default all are.
        settings: Any other recipe keys, by dotted name, as in {"env.noop_max": 0}.
        progress: Shows progress on standard error.

    Returns:
        The `Dataset`. For a suite, it is a dict with a `Dataset` for each task.

    Raises:
        InputError: An argument, the recipe, the policy or the folder cannot be used.
        CollectionError: Collecting failed after it had begun, or a task of a suite failed.
    """
    from rollpack.jobs.launch import launch
    from rollpack.jobs.parts import parse_part
    from rollpack.jobs.progress import ProgressDisplay, show_nothing
    from rollpack.recipes.overrides import Flags
    from rollpack.recipes.request import ONLY_TASK, read_request

    flags = Flags(
        episodes=episodes,
        steps=steps,
        env=env,
        deterministic=deterministic,
        seed=seed,
        checkpoint=checkpoint,
        policy_index=policy_index,
        imports=imports,
        workers=workers,
        device=device,
        compression=compression,
        executor=executor,
        settings=settings or {},
    )
    task_names = [tasks] if isinstance(tasks, str) else list(tasks)
    request = read_request(policy, flags.overrides(), task_names, trust)
    results = launch(request, user_path(output), ProgressDisplay() if progress else show_nothing, parse_part(part))
    failures = [f"{result.name} ({result.error})" for result in results if result.error]
    if failures:
        raise CollectionError(f"{len(failures)} of {len(results)} tasks failed: {abridged(failures)}")
    datasets = {result.name: _dataset(result.folder, result.dataset, None) for result in results if result.dataset}
    return datasets if request.is_suite else datasets[ONLY_TASK]


def load(path: PathLike, *, memory: int | None = None, checksums: bool = True) -> "Dataset":
    """Opens a dataset for reading. Episodes are read only when they are asked for.

    Args:
        path: The dataset's folder, or "hf:OWNER/NAME" for one on the Hugging Face Hub. The full form there is
            "hf:OWNER/NAME/TASK@REVISION".
        memory: How many bytes of columns samplers may hold in memory. It is 1 GiB by default, of which a column of
            images may take 64 MiB. Columns that do not fit are read from disk as needed.
        checksums: If true, each shard's SHA-256 is compared when the shard is first read. If false, only the
            checksums of the chunks that are read are compared.

    Returns:
        The `Dataset`.

    Raises:
        InputError: The path is not a dataset, or the dataset has a newer format than this release reads.
        DatasetError: A file is missing or damaged. Reading an episode can raise this later too.
    """
    from rollpack.dataset.storage.opening import open_single_dataset

    if memory is not None:
        require(isinstance(memory, Real) and memory >= 0, f"memory is a number of bytes, not {memory!r}")
    if os.fspath(path).startswith("hf:"):
        from rollpack.formats.hub.download import download

        path = download(os.fspath(path))
    folder = user_path(path)
    stored = open_single_dataset(folder)
    if not stored.complete:
        log.warning("%s is unfinished, so short episodes may be overrepresented. Collect again to finish it.", folder)
    if not checksums:
        for shard in stored.shards:
            shard.trusted = True
    return _dataset(folder, stored, memory)


def make_env(path: PathLike, *, imports: Sequence[str] = (), trust: bool = False, **kwargs: Any) -> Any:
    """Makes the Gymnasium environment that a dataset came from, to evaluate a model that was trained on it.

    Args:
        path: The dataset, as `load` takes it.
        imports: The modules that register a custom environment. A dataset cannot import one by itself.
        trust: Lets text in the recorded `env.kwargs`, which may name a file, reach the environment.
        kwargs: Arguments for the environment, such as `render_mode`, or another `max_episode_steps`. With
            `pixels=True`, each observation is the very picture that `record.pixels` would store.

    Returns:
        An environment whose observations have the preprocessing and the dtypes of the dataset's.

    Raises:
        InputError: The environment is unknown, or needs `imports` or `trust`.
    """
    return load(path).make_env(imports=imports, trust=trust, **kwargs)


def user_path(path: PathLike) -> Path:
    if not os.fspath(path):
        raise InputError("A folder's name cannot be empty.")
    return Path(os.path.expanduser(path))


def _dataset(folder: Path, stored: "StoredDataset", memory: int | None) -> "Dataset":
    from rollpack.dataset.reading.dataset import Dataset

    # The dataset layer may not import simulators, so it is handed the function that makes an environment.
    return Dataset(folder, stored, memory, _make_recorded_env)


def _make_recorded_env(provenance: "Provenance", imports: Sequence[str], trust: bool, kwargs: dict[str, Any]) -> Any:
    from rollpack.replay.environment import RecordedEnvironment

    return RecordedEnvironment(provenance, imports, trust).make_env(**kwargs)
