"""The public functions. They import the rest of rollpack when they are called, so that `import rollpack` is instant."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollpack.common.paths import PathLike, user_path
from rollpack.errors import CollectionError, abridged, require

if TYPE_CHECKING:
    from rollpack.dataset.reading.cache import CacheFolder
    from rollpack.dataset.reading.dataset import Dataset
    from rollpack.dataset.schema.layout import Layout
    from rollpack.dataset.schema.provenance import Provenance
    from rollpack.dataset.storage.stored_dataset import StoredDataset
    from rollpack.policies.python.network import Network
    from rollpack.recipes.loaded_policy import LoadedPolicy

log = logging.getLogger(__name__)


def collect(
    policy: "PathLike | Network | Callable[..., Any]",
    output: PathLike,
    *,
    episodes: int | str | None = None,
    steps: int | str | None = None,
    env: str | Callable[..., Any] | None = None,
    deterministic: bool | None = None,
    keep: str | Mapping[str, Any] | None = None,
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
            callable `policy(observation, state, rng)`. See docs/policies.md and docs/networks.md.
        output: The dataset's folder.
        episodes: The number of episodes to collect, such as 100 or "10k". It is 10 if no budget is given.
        steps: Collects whole episodes until they have at least this many steps.
        env: A task's name, a Gymnasium id, or a function that makes an environment or a vector of them. By default
            it is the one that the policy was trained on. See docs/factories.md.
        deterministic: Takes the likeliest action, or the mean, instead of sampling.
        keep: Stores and counts only some episodes: "success", or limits such as {"min_return": 100}.
        seed: The seed that every episode's own seeds follow from. It is 0 by default.
        checkpoint: "latest" (the default), "best", "milestones" or a file.
        policy_index: Which policy to use, where training made a population of them.
        imports: Modules or .py files that register a custom environment or model.
        trust: Lets code run that is in a Stable-Baselines3 zip, or in a dataset's copy of a `Network`.
        workers: The number of processes. By default there is one for each usable core, and twice as many with a GPU.
        device: Where networks run: "cpu" (the default), "cuda" or "auto".
        compression: "gzip" (the default) or "zstd".
        executor: "local" (the default), "slurm" or "ray".
        part: "I/N" makes only part I of N of the dataset, counting from 0. See docs/clusters.md.
        tasks: For a suite, the tasks to collect. By default all are.
        settings: Any other recipe keys, by dotted name, as in {"env.noop_max": 0}.
        progress: Shows progress on standard error.

    Returns:
        The `Dataset`. For a suite, it is a dict with a `Dataset` for each task. With `part`, it has every episode
        that is stored so far, as with `load(output, partial=True)`.

    Raises:
        InputError: An argument, the recipe, the policy or the folder cannot be used.
        CollectionError: Collecting failed after it had begun, a task of a suite failed, or the digest is not the
            recipe's `expected_digest`.
    """
    from rollpack.jobs import collecting
    from rollpack.recipes.request import ONLY_TASK, overrides_of, read_request
    from rollpack.run.ids import parse_part
    from rollpack.run.progress import ProgressDisplay, show_nothing

    overrides = overrides_of(
        episodes=episodes,
        steps=steps,
        env=env,
        deterministic=deterministic,
        keep=keep,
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
    request = read_request(policy, overrides, task_names, trust)
    show = ProgressDisplay() if progress else show_nothing
    results = collecting.collect(request, user_path(output), show, parse_part(part))
    failures = [f"{result.name} ({result.error})" for result in results if result.error]
    if failures:
        raise CollectionError(f"{len(failures)} of {len(results)} tasks failed: {abridged(failures)}")
    datasets = {result.name: _dataset(result.folder, result.dataset, None) for result in results if result.dataset}
    return datasets if request.is_suite else datasets[ONLY_TASK]


def load(
    path: PathLike,
    *,
    memory: int | None = None,
    cache: PathLike | None = None,
    cache_images: bool = False,
    checksums: bool = True,
    partial: bool = False,
) -> "Dataset":
    """Opens a dataset for reading. Episodes are read only when they are asked for.

    Args:
        path: The dataset's folder, or "hf:OWNER/NAME" for one on the Hugging Face Hub. The full form there is
            "hf:OWNER/NAME/TASK@REVISION". A thin file there is expanded once, into rollpack's own cache.
        memory: How many bytes of columns samplers may hold in memory. It is 1 GiB by default, of which a column of
            images may take 64 MiB. Columns that do not fit are read from disk as needed.
        cache: A folder into which samplers unpack the columns that are not images, once. Those are then mapped from
            there, whatever `memory` is, and all processes share them. See docs/training.md.
        cache_images: Unpacks images into `cache` too. They are then sampled much faster, but take their full size on
            disk.
        checksums: If true, each shard's SHA-256 is compared when the shard is first read. If false, only the
            checksums of the chunks that are read are compared.
        partial: Gives every stored episode of an unfinished dataset, although short ones are overrepresented among
            them. By default, it has only those before each source's first missing id.

    Returns:
        The `Dataset`.

    Raises:
        InputError: The path is not a dataset, or the dataset has a newer format than this release reads.
        DatasetError: A file is missing or damaged. Reading an episode can raise this later too.
    """
    from rollpack.dataset.reading.cache import CacheFolder
    from rollpack.dataset.storage.opening import before_first_gaps, open_single_dataset

    if memory is not None:
        require(isinstance(memory, Real) and memory >= 0, f"memory is a number of bytes, not {memory!r}")
    require(cache is not None or not cache_images, "cache_images needs a folder to unpack them into, as cache=FOLDER")
    cache_folder = None
    if cache is not None:
        require(isinstance(cache, str | os.PathLike), f"cache is the path of a folder, not {cache!r}")
        cache_path = user_path(cache).absolute()
        require(not os.path.isfile(cache_path), f"The cache {cache_path} is not a folder")
        cache_folder = CacheFolder(cache_path, cache_images)
    if os.fspath(path).startswith("hf:"):
        from rollpack.formats.hub.download import download

        downloaded = download(os.fspath(path))
        if downloaded.is_file():
            from rollpack.importing import expanded_in_cache

            downloaded = expanded_in_cache(downloaded, os.fspath(path))
        path = downloaded
    folder = user_path(path)
    stored = open_single_dataset(folder)
    if not stored.complete and not partial:
        stored = before_first_gaps(stored)
        log.warning(
            "%s is unfinished, so only the %d episodes before the first missing ones are loaded. "
            "Collect again to finish it.",
            folder,
            len(stored.episodes),
        )
    if not checksums:
        for shard in stored.shards:
            shard.trusted = True
    return _dataset(folder, stored, memory, cache_folder)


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


def load_policy(
    reference: "PathLike | Network | Callable[..., Any]",
    *,
    env: str | Callable[..., Any] | None = None,
    deterministic: bool | None = None,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    policy_index: int | None = None,
    source: str | None = None,
    task: str | None = None,
    imports: Sequence[str] = (),
    trust: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> "LoadedPolicy":
    """Gives a policy as a plain function, which takes the actions that a collection would. See docs/evaluating.md.

    Args:
        reference: Anything that `collect` takes as its policy. A dataset's recipe.toml gives that dataset's own.
        env: The environment, as `collect` takes it. By default it is the one that the policy was trained on.
        deterministic: Takes the likeliest action, or the mean, instead of sampling.
        seed: The seed of the collection whose episodes `rng_of` is to repeat. It is 0 by default.
        checkpoint: "latest" (the default), "best" or a file.
        policy_index: Which policy to use, where training made a population of them.
        source: Which source's policy to load, where a recipe has several.
        task: Which task's policy to load, for a suite.
        imports: Modules or .py files that register a custom environment or model.
        trust: Lets code run that is in a Stable-Baselines3 zip, or in a dataset's copy of a `Network`.
        settings: Any other recipe keys, by dotted name, as in {"epsilon": 0.1, "record.values": True}.

    Returns:
        The policy, to call as `action, state = policy(observation, state, rng)`.

    Raises:
        InputError: The policy cannot be loaded, or does not fit the environment.
    """
    from rollpack.recipes import standalone
    from rollpack.recipes.request import overrides_of

    overrides = overrides_of(
        settings,
        imports,
        env=env,
        deterministic=deterministic,
        seed=seed,
        checkpoint=checkpoint,
        policy_index=policy_index,
    )
    return standalone.load_policy(reference, overrides, source, task, trust)


def write(
    episodes: Iterable[Any],
    output: PathLike,
    *,
    observation_space: Any = None,
    action_space: Any = None,
    env: str | None = None,
    authors: Sequence[str] = (),
    license: str | None = None,
    compression: str | None = None,
) -> "Dataset":
    """Stores episodes that you have as arrays. They are taken one at a time, so a generator keeps memory small.

    Args:
        episodes: Dicts or objects with `observations`, `actions`, `rewards`, `terminations` and `truncations`.
            `rewards` is None where there are none. See docs/sharing.md for what else they may have.
        output: The dataset's folder. It must not exist, or be empty.
        observation_space: A Gymnasium space. By default it follows from `env`, or else from the first episode.
        action_space: The same for the actions.
        env: The id of the environment, for `make_env` and `normalized_score`.
        authors: Who made the episodes, for the card.
        license: Their licence, for the card.
        compression: "gzip" (the default) or "zstd".

    Returns:
        The `Dataset`.

    Raises:
        InputError: An episode is malformed. The message names it and the field, and nothing is left behind.
    """
    from rollpack.formats.arrays import given_dataset
    from rollpack.formats.importing import ImportOptions, write_foreign

    options = ImportOptions(env, authors=_as_list(authors), license=license, trust=True, compression=compression)
    folder = user_path(output).absolute()
    write_foreign(given_dataset(episodes, observation_space, action_space), folder, options)
    return _with_notes_logged(load(folder))


def record(
    env: Any,
    output: PathLike,
    *,
    authors: Sequence[str] = (),
    license: str | None = None,
    compression: str | None = None,
) -> Any:
    """Stores the episodes of an environment that you step yourself, as in a training run.

    Args:
        env: A Gymnasium `Env` or `VectorEnv`, or a `VecEnv` of Stable-Baselines3.
        output: The dataset's folder. It must be new or empty, or hold a recording of the same environment to add to.
        authors: Who made the episodes, for the card.
        license: Their licence.
        compression: "gzip" (the default) or "zstd".

    Returns:
        The environment to use in the place of `env`. Its `close` finishes the dataset. If writing fails, its next
        `step`, `reset` or `close` raises `CollectionError`.

    Raises:
        InputError: The environment cannot be recorded, or the folder holds something else. Nothing has been changed.
    """
    from rollpack.formats import recording

    folder = user_path(output).absolute()
    return recording.record(env, folder, authors=authors, license=license, compression=compression)


def import_dataset(
    path: PathLike,
    output: PathLike,
    *,
    env: str | None = None,
    max_episode_steps: int | None = None,
    authors: Sequence[str] = (),
    license: str | None = None,
    imports: Sequence[str] = (),
    trust: bool = False,
    workers: int | None = None,
    compression: str | None = None,
    progress: bool = False,
) -> Any:
    """Makes a dataset from a thin file, or from a dataset of another format, as `rollpack import` does.

    Args:
        path: The file or folder, or "hf:OWNER/NAME[/PATH][@REVISION]" on the Hugging Face Hub. Its content shows
            whether it is thin, or of Minari, D4RL, RLDS, JAT, OGBench, LeRobot or robomimic.
        output: The dataset's folder.
        env: The id of the environment, where the source names none.
        max_episode_steps: The time limit, for a source that does not mark truncations.
        authors: Who made the episodes, for the card. By default it is whoever the source names.
        license: The same for their licence.
        imports: Modules or .py files that register a custom environment.
        trust: Lets text in the environment's arguments, which may name a file, reach the environment.
        workers: The number of processes that expand a thin file. By default there is one for each usable core.
        compression: "gzip" (the default) or "zstd".
        progress: Shows the progress of expanding a thin file on standard error.

    Returns:
        The `Dataset`. Where the source holds several, it is a dict with a `Dataset` for each task.

    Raises:
        InputError: The source is malformed, or of no known format.
        CollectionError: An episode of a thin file has come out otherwise than it was collected.
    """
    from rollpack.formats.importing import ImportOptions
    from rollpack.importing import import_path
    from rollpack.run.progress import ProgressDisplay, show_nothing

    options = ImportOptions(env, max_episode_steps, _as_list(authors), license, _as_list(imports), trust, compression)
    show = ProgressDisplay() if progress else show_nothing
    results = import_path(user_path(path), user_path(output), options, workers, show)
    failures = [f"{result.name} ({result.error})" for result in results if result.error]
    if failures:
        raise CollectionError(f"{len(failures)} of {len(results)} tasks failed: {abridged(failures)}")
    datasets = {result.name: _with_notes_logged(load(result.folder)) for result in results}
    return datasets.get("", datasets)


def export(
    dataset_or_path: "Dataset | PathLike",
    output: PathLike,
    to: str = "minari",
    *,
    imports: Sequence[str] = (),
    trust: bool = False,
    codec: str | None = None,
    crf: int | None = None,
    fps: float | None = None,
) -> None:
    """Writes a dataset in another format, as `rollpack export` does. The export appears whole or not at all.

    Args:
        dataset_or_path: A `Dataset`, a view, or the folder of a dataset or a suite.
        output: The file or folder to make. It must not exist.
        to: "minari", "d4rl", "jat", "rlds", "ogbench", "lerobot", "robomimic" or "thin".
        imports: The modules that register a custom environment. A thin file needs them.
        trust: Lets text in the recorded `env.kwargs`, which may name a file, reach the environment.
        codec: For LeRobot, the codec of the videos: "av1" (the default), "h264" or "lossless".
        crf: For LeRobot, the constant rate factor. A lower one gives better pictures. The default is 30.
        fps: For LeRobot, the number of steps in a second. It is needed only where the dataset does not say.

    Raises:
        InputError: The format cannot hold this dataset, or the dataset is unfinished.
    """
    from rollpack.dataset.reading.dataset import Dataset
    from rollpack.formats.export import export as write_export

    data = dataset_or_path
    if not isinstance(data, Dataset) and os.fspath(data).startswith("hf:"):
        data = load(data)
    if isinstance(data, Dataset):
        require(data.complete, f"{data.path} is unfinished. Finish it, or save the episodes that it has")
    source = data._as_stored() if isinstance(data, Dataset) else user_path(data)
    target = user_path(output).absolute()
    write_export(source, str(to).lower(), target, _as_list(imports), trust, codec=codec, crf=crf, fps=fps)


def _as_list(texts: Sequence[str]) -> list[str]:
    return [os.fspath(text) for text in ([texts] if isinstance(texts, str) else texts)]


def _with_notes_logged(data: "Dataset") -> "Dataset":
    origin = data._as_stored().provenance.origin
    for note in origin.notes if origin else ():
        log.warning("%s: %s", data.path, note)
    return data


def _dataset(
    folder: Path, stored: "StoredDataset", memory: int | None, cache: "CacheFolder | None" = None
) -> "Dataset":
    from rollpack.dataset.reading.dataset import Dataset, TaskLookups

    return Dataset(folder, stored, memory, cache, TaskLookups(_make_recorded_env, _reference_scores))


def _make_recorded_env(
    provenance: "Provenance", layout: "Layout", imports: Sequence[str], trust: bool, kwargs: dict[str, Any]
) -> Any:
    from rollpack.replay import environment

    return environment.make_env(provenance, layout, imports, trust, kwargs)


def _reference_scores(provenance: "Provenance") -> Any:
    from rollpack.collectors.registry import reference_scores_of

    return reference_scores_of(provenance)
