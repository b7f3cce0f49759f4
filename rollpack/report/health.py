"""Looks for what ruins datasets. It reads only a few episodes, so that `collect` can afford it every time."""

import numpy as np

from rollpack.collectors.registry import family_of_dataset
from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import GAVE_UP
from rollpack.dataset.schema.spaces import path_part
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.success import AT_END_KEY, EVER_KEY
from rollpack.policies import references
from rollpack.recipes.schema import Recipe
from rollpack.recipes.source_keys import Source

_SAMPLED_EPISODES = 32
_STALL_STEPS = 2000  # That is over two minutes of an Atari game.
_SATURATED_SHARE = 0.5
_SCORE_SHORTFALL = 0.5


def warnings_about(dataset: StoredDataset) -> list[str]:
    reader = ColumnReader.of(dataset)
    sources = dataset.provenance.sources
    recipe = None if dataset.provenance.recipe is None else Recipe.recorded(dataset.provenance)
    warnings = []
    for name in sources:
        rows = dataset.rows_of(name)
        if not len(rows):
            continue
        findings = [
            _identical_episodes(reader, rows, recipe, name),
            _stalled_games(reader, rows),
            None if sources[name].policy == references.EXPERT else _saturated_actions(reader, rows),
            _given_up(reader, rows),
            _low_return(dataset, recipe, name) if recipe else None,
        ]
        prefix = f"{name}: " if len(sources) > 1 else ""
        warnings += [prefix + finding for finding in findings if finding]
    return warnings + _absent_infos(dataset, reader) + _never_stopped(dataset, recipe)


def _absent_infos(dataset: StoredDataset, reader: ColumnReader) -> list[str]:
    if not len(dataset.episodes):
        return []
    # A key may have been stored with env_ in front, so that prefix is ignored on both sides.
    stored = {path.split("/")[1].removeprefix("env_") for path in dataset.layout.columns if path.startswith("infos/")}
    absent = [key for key in dataset.provenance.listed_infos if path_part(key).removeprefix("env_") not in stored]
    for row in evenly_spaced(np.arange(len(dataset.episodes)), _SAMPLED_EPISODES):
        if not absent:
            break
        reset_info = episode_metadata.decode(reader.metadata(row)).get(episode_metadata.RESET_INFO, {})
        absent = [key for key in absent if key not in reset_info]
    return [f"record.infos lists {key}, which no step had. Check its spelling." for key in absent]


def _never_stopped(dataset: StoredDataset, recipe: Recipe | None) -> list[str]:
    key = recipe.env.stop_on if recipe else None
    episodes = dataset.episodes
    is_known_key = key in (EVER_KEY, AT_END_KEY) and dataset.success_rate() is not None
    if key is None or is_known_key or not len(episodes) or episodes["terminated"].any():
        return []
    return [f"env.stop_on is {key}, which ended no episode. Check that the environment has an info of that name."]


def _given_up(reader: ColumnReader, rows: np.ndarray) -> str | None:
    if GAVE_UP not in reader.layout.columns:
        return None
    truncated = rows[reader.table["truncated"][rows]]
    given_up = truncated[reader.gather(GAVE_UP, truncated, reader.lengths[truncated] - 1)]
    if not len(given_up):
        return None
    finding = f"The expert gave up in {len(given_up):,} of {len(rows):,} episodes, which {GAVE_UP} marks."
    others = reader.table["return"][np.setdiff1d(rows, given_up)]
    is_known = len(others) and reader.layout.has_rewards
    return f"{finding} The mean return of the others is {others.mean():,.3f}." if is_known else finding


def _identical_episodes(reader: ColumnReader, rows: np.ndarray, recipe: Recipe | None, name: str) -> str | None:
    copies = len(rows) - len(np.unique(reader.table["digest"][rows]))
    if not copies:
        return None
    finding = f"{copies:,} of {len(rows):,} episodes are exact copies of others."
    if recipe is None:
        return finding
    advice = [
        _advice_on_exploring(recipe.sources[name]),
        family_of_dataset(recipe.env).advice_for_variety(recipe.env) or _advice_on_starts(reader, rows),
    ]
    return " ".join([finding, *filter(None, advice)])


def _advice_on_exploring(source: Source) -> str | None:
    if source.policy == references.RANDOM:
        return None
    if source.deterministic:
        return "For more variety, drop `deterministic`, or set epsilon."
    return f"For more variety, {'raise' if source.epsilon else 'set'} epsilon."


def _advice_on_starts(reader: ColumnReader, rows: np.ndarray) -> str:
    sample = evenly_spaced(rows, _SAMPLED_EPISODES)
    for path in reader.layout.observation_specs:
        starts = reader.gather(path, sample, np.zeros_like(sample))
        if (starts != starts[0]).any():
            return "A task with few possible starts repeats itself by chance."
    return "Episodes all start alike. If they should not, check that the environment uses the seed that reset is given."


def _stalled_games(reader: ColumnReader, rows: np.ndarray) -> str | None:
    if "infos/lives" not in reader.layout.columns or not reader.layout.has_rewards:
        return None
    timed_out = rows[~reader.table["terminated"][rows] & (reader.lengths[rows] >= _STALL_STEPS)]
    sample = evenly_spaced(timed_out, _SAMPLED_EPISODES)
    stalled = sum(not reader.as_stored("rewards", row)[-_STALL_STEPS:].any() for row in sample)
    if not stalled:
        return None
    count = f"{stalled}" if len(sample) == len(timed_out) else f"About {stalled * len(timed_out) // len(sample):,}"
    return (
        f"{count} of {len(rows):,} games stalled: they hit the time limit with no reward in their last "
        f"{_STALL_STEPS:,} steps. Check env.auto_fire, or lower env.max_episode_steps."
    )


def _saturated_actions(reader: ColumnReader, rows: np.ndarray) -> str | None:
    at_bounds = total = 0
    for path, spec in reader.layout.action_specs.items():
        if not spec.continuous:
            continue
        low, high = spec.bounds()
        for row in evenly_spaced(rows, _SAMPLED_EPISODES):
            actions = reader.as_stored(path, row)
            at_bounds += int(((actions <= low) | (actions >= high)).sum())
            total += actions.size
    if at_bounds <= _SATURATED_SHARE * total:
        return None
    return (
        f"{at_bounds / total:.0%} of action values are saturated, at or past their bounds. Check noise and temperature."
    )


def _low_return(dataset: StoredDataset, recipe: Recipe, name: str) -> str | None:
    source = recipe.sources[name]
    training_return = source.training_return
    explores = source.epsilon or source.noise or source.temperature > 1 or source.teacher_share
    is_harder = recipe.env.vary or family_of_dataset(recipe.env).makes_task_harder(recipe.env)
    if training_return is None or explores or is_harder:
        return None
    attempts = dataset.attempts_of(name)
    mean = attempts.return_mean if attempts else dataset.episodes_of(name)["return"].mean()
    if mean >= training_return - _SCORE_SHORTFALL * abs(training_return):
        return None
    return (
        f"The mean return, {mean:,.1f}, is far below the {training_return:,.1f} that the policy reached in training. "
        "Check the environment and its settings."
    )
