"""Lists the families of tasks, and finds the one that a task belongs to."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import model_validator

from rollpack.collectors.atari import AtariFamily, PlainAtariFamily
from rollpack.collectors.babyai import BabyAiFamily
from rollpack.collectors.base import Collector, ReferenceScores, TaskFamily
from rollpack.collectors.dm_control import DmControlFamily
from rollpack.collectors.doom import DoomFamily
from rollpack.collectors.envpool import EnvPoolFamily
from rollpack.collectors.functions import FunctionFamily
from rollpack.collectors.gymnasium import GymnasiumCollector, GymnasiumFamily
from rollpack.collectors.metaworld import MetaWorldFamily
from rollpack.collectors.mujoco import MujocoFamily
from rollpack.collectors.sample_factory import SampleFactoryFamily
from rollpack.collectors.settings import EnvKeys, RecordSettings
from rollpack.common.settings import changed
from rollpack.dataset.schema.compatibility import without_retired_keys
from rollpack.dataset.schema.provenance import Provenance
from rollpack.errors import InputError, UnknownEnvironmentError, suggestion
from rollpack.policies.base import TrainingEnv

# To add a family, list it here. The first that claims a task gets it.
FAMILIES: list[TaskFamily[Any]] = [
    FunctionFamily(),
    EnvPoolFamily(),
    SampleFactoryFamily(),
    MujocoFamily(),
    PlainAtariFamily(),
    AtariFamily(),
    MetaWorldFamily(),
    BabyAiFamily(),
    DmControlFamily(),
    DoomFamily(),
]
# Gymnasium's family claims every task, so it is asked last.
_ALL_FAMILIES = [*FAMILIES, GymnasiumFamily()]


def key_classes(families: Sequence[TaskFamily[Any]]) -> list[type[EnvKeys]]:
    """Each family's class of keys once, with subclasses before their bases, as Python needs for inheriting them."""
    distinct = dict.fromkeys(family.keys for family in families if family.keys is not EnvKeys)
    _refuse_keys_declared_twice(distinct)
    return sorted(distinct, key=lambda keys: len(keys.__mro__), reverse=True)


def _refuse_keys_declared_twice(classes: Iterable[type[EnvKeys]]) -> None:
    """Raises TypeError if two classes declare one key, since one would silently replace the other."""
    declared_by: dict[str, type] = {}
    for keys in classes:
        for base in keys.__mro__:
            for key in keys.model_fields.keys() & inspect.get_annotations(base).keys():
                first = declared_by.setdefault(key, base)
                if first is not base:
                    raise TypeError(f"Both {first.__name__} and {base.__name__} declare env.{key}. Share a base class.")


class EnvSettings(*key_classes(_ALL_FAMILIES), EnvKeys):  # type: ignore[misc]
    """The environment, with the keys of every family of tasks. A task takes only those of its own family."""

    _without_retired_keys = model_validator(mode="before")(without_retired_keys)


def collector_for(env: EnvSettings, record: RecordSettings, training: TrainingEnv) -> Collector:
    """Sets up and vets a task as a user names it. Without an id, it is the task that the policy was trained on."""
    name = (env.id or training.id or "").strip()
    if not name:
        raise InputError("This policy names no environment. Pass one with --env; `rollpack list` shows the tasks.")
    env = changed(env, id=name)
    family = family_for(env, training)
    family.require_as_named(env, training)
    collector = make_collector(family, env, record, training)
    if isinstance(collector, GymnasiumCollector):
        collector.vet()
    return collector


def family_for(env: EnvSettings, training: TrainingEnv) -> TaskFamily[Any]:
    return next(family for family in _ALL_FAMILIES if family.claims_for(env, training))


def family_of_dataset(env: EnvSettings) -> TaskFamily[Any]:
    """The family that made a dataset, given the [env] table that the dataset has recorded."""
    return next(family for family in _ALL_FAMILIES if family.claims_recorded(env))


def make_collector(
    family: TaskFamily[Any], env: EnvSettings, record: RecordSettings, training: TrainingEnv
) -> Collector:
    # The id is checked before the keys, because with a misspelt id the right keys would look wrong.
    """Asks a family for a collector, once the id and the keys are seen to be that family's."""
    require_known(family, env)
    for key, value in env:
        if value is not None and key not in family.keys.model_fields:
            raise InputError(f"env.{key} does not apply to {env.id}. Remove it.")
    return family.collector(env, record, training)


def require_known(family: TaskFamily[Any], env: EnvSettings) -> None:
    """Raises UnknownEnvironmentError, with the nearest name of any family, if this one cannot make the task."""
    try:
        family.require_known(env)
    except UnknownEnvironmentError as error:
        known = [name for other in _ALL_FAMILIES for name in other.known_names()]
        raise UnknownEnvironmentError(
            f"{error}{suggestion(str(env.id).rpartition(':')[2], known)} `rollpack list` shows the built-in tasks; "
            "for one of your own, pass --import MODULE with the module that registers it, or name a function as "
            "py:FILE.py:NAME."
        ) from None


def canonical_name(name: str) -> str:
    """One spelling for each task, so that "mujoco_hopper" and "Hopper-v4" compare equal."""
    return next(filter(None, (family.canonical_name(name) for family in _ALL_FAMILIES)), name)


def training_keys(name: str) -> tuple[str, ...]:
    """The [env] keys in which all policies of one dataset must have been trained alike."""
    return next((family.training_keys for family in _ALL_FAMILIES if family.canonical_name(name)), ())


def reference_scores(env_id: str) -> ReferenceScores | None:
    return next(filter(None, (family.reference_scores(env_id) for family in _ALL_FAMILIES)), None)


def reference_scores_of(provenance: Provenance) -> ReferenceScores | None:
    """The scores that an imported dataset has brought along, or else its task's. A selection's ancestors must agree."""
    found = []
    for root in provenance.roots:
        stated = root.origin.reference_scores if root.origin else []
        explanation = "0 and 100 are the reference returns that the dataset's source gives."
        own = ReferenceScores(stated[0], stated[1], "Normalised", explanation) if stated else None
        found.append(own or reference_scores(root.env_name))
    return found[0] if len({scores and scores[:2] for scores in found}) == 1 else None


def task_called_by_jat(config: str) -> str | None:
    task_lists = filter(None, (family.task_list() for family in _ALL_FAMILIES))
    tasks = [(name, gymnasium_id) for task_list in task_lists for name, gymnasium_id in task_list.tasks.items()]
    return next((each for task in tasks for each in task if jat_name(each) == config), None)


def jat_name(env_id: str) -> str | None:
    return next(filter(None, (family.jat_name(env_id) for family in _ALL_FAMILIES)), None)
