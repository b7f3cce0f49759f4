"""Tells the reader of an export how `gymnasium.make` makes the dataset's environment."""

import json
import re
from typing import Any

from rollpack.collectors import registry
from rollpack.collectors.base import GymnasiumSpec, spec_through_module
from rollpack.collectors.settings import variation_of, wrapping_of
from rollpack.common.settings import changed, validate
from rollpack.dataset.schema.provenance import Provenance, with_shared_environment
from rollpack.envs.wrapping import Wrapping
from rollpack.errors import InputError
from rollpack.replay.environment import RecordedEnvironment


def env_spec_of(provenance: Provenance) -> str | None:
    """The environment as the JSON of a Gymnasium spec, or None if `gymnasium.make` cannot make it as it was."""
    root = with_shared_environment(provenance.roots)
    if root is None or not root.env_table.get("id"):
        return None
    if root.origin and root.origin.minari_env_spec:
        return root.origin.minari_env_spec
    env = validate(registry.EnvSettings, root.env_table, "the dataset's environment")
    if variation_of(env):
        return None
    if root.origin:
        try:
            env = changed(env, **dict(RecordedEnvironment.of_origin(root.origin, (), trust=False).collector().env))
        except InputError:
            return None
    family = registry.family_of_dataset(env)
    own_spec = family.gymnasium_spec(env)
    how_to_make = own_spec or _through_its_module(root, env)
    is_reshaped = env.frame_stack or wrapping_of(env) != Wrapping()
    if how_to_make is None or (is_reshaped and not (own_spec and family.spec_covers_frames)):
        return None
    spec: dict[str, Any] = {
        "id": how_to_make.id,
        "entry_point": how_to_make.entry_point,
        "max_episode_steps": env.max_episode_steps,
        "kwargs": how_to_make.kwargs,
        "additional_wrappers": [],
    }
    return json.dumps(spec)


def _through_its_module(root: Provenance, env: registry.EnvSettings) -> GymnasiumSpec | None:
    """The spec of an environment that another package registers. Gymnasium imports that, given MODULE:ID."""
    modules = [module for module in root.imports if re.fullmatch(r"[\w.]+", module) and not module.endswith(".py")]
    if len(modules) != 1 or len(root.imports) != 1:
        return None
    return spec_through_module(modules[0], env)
