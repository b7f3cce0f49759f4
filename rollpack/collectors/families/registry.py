"""Lists the families of tasks, and finds the one that a task belongs to."""

from typing import Any

from rollpack.collectors.base import Collector, EnvKeys
from rollpack.collectors.families.atari.family import AtariFamily
from rollpack.collectors.families.base import ReferenceScores, TaskFamily
from rollpack.collectors.families.general import GeneralFamily
from rollpack.collectors.families.mujoco.family import MujocoFamily
from rollpack.collectors.families.sample_factory import SampleFactoryFamily
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common.settings import changed
from rollpack.errors import InputError, UnknownEnvironmentError, suggestion
from rollpack.policies.base import TrainingEnv

# To add a family, list it here. The first that claims a task gets it, so the general one, which claims all, is last.
FAMILIES: list[TaskFamily[Any]] = [SampleFactoryFamily(), MujocoFamily(), AtariFamily(), GeneralFamily()]


def _key_classes() -> list[type[EnvKeys]]:
    """Each family's class of keys once, with subclasses before their bases, as Python needs for inheriting them."""
    distinct = dict.fromkeys(family.keys for family in FAMILIES if family.keys is not EnvKeys)
    return sorted(distinct, key=lambda keys: len(keys.__mro__), reverse=True)


class EnvSettings(*_key_classes(), EnvKeys):  # type: ignore[misc]
    """The environment, with the keys of every family of tasks. A task takes only those of its own family."""


def collector_for(env: EnvSettings, record: RecordSettings, training: TrainingEnv) -> Collector:
    """For a task as a user names it. Without an id, it is the task that the policy was trained on."""
    name = (env.id or training.id or "").strip()
    if not name:
        raise InputError("This policy names no environment. Pass one with --env; `rollpack list` shows the tasks.")
    env = changed(env, id=name)
    family = next(family for family in FAMILIES if family.claims(env))
    return make_collector(family, env, record, training)


def family_of_dataset(env: EnvSettings) -> TaskFamily[Any]:
    """`env` is the [env] table that the dataset has recorded."""
    return next(family for family in FAMILIES if family.has_collected(env))


def make_collector(
    family: TaskFamily[Any], env: EnvSettings, record: RecordSettings, training: TrainingEnv
) -> Collector:
    # The id is checked before the keys, because with a misspelt id the right keys would look wrong.
    try:
        family.require_known(env)
    except UnknownEnvironmentError as error:
        known = [name for other in FAMILIES for name in other.known_names()]
        raise UnknownEnvironmentError(
            f"{error}{suggestion(str(env.id).rpartition(':')[2], known)} `rollpack list` shows the built-in tasks; "
            "for one of your own, pass --import MODULE with the module that registers it."
        ) from None
    for key, value in env:
        if value is not None and key not in family.keys.model_fields:
            raise InputError(f"env.{key} does not apply to {env.id}. Remove it.")
    return family.collector(env, record, training)


def canonical_name(name: str) -> str:
    """One spelling for each task, so that "mujoco_hopper" and "Hopper-v4" compare equal."""
    return next(filter(None, (family.canonical_name(name) for family in FAMILIES)), name)


def training_keys(name: str) -> tuple[str, ...]:
    return next((family.training_keys for family in FAMILIES if family.canonical_name(name)), ())


def reference_scores(env_id: str) -> ReferenceScores | None:
    return next(filter(None, (family.reference_scores(env_id) for family in FAMILIES)), None)


def jat_name(env_id: str) -> str | None:
    return next(filter(None, (family.jat_name(env_id) for family in FAMILIES)), None)
