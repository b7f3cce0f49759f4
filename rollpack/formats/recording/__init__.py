"""Stores the episodes that pass through an environment that someone else steps.

The modules `single`, `vector` and `sb3` each watch one kind of environment, and tell a `Recording` what happens. That
copies the values, and hands them to a `WriterThread`. There, `Lanes` makes episodes of them for a `RecordingWriter`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium

from rollpack.envs.batches import is_sb3_vec_env
from rollpack.errors import InputError
from rollpack.formats.recording import sb3
from rollpack.formats.recording.recording import Destination
from rollpack.formats.recording.single import RecordedEnv
from rollpack.formats.recording.vector import RecordedVectorEnv, is_vector_env


def record(env: Any, folder: Path, *, authors: Sequence[str], license: str | None, compression: str | None) -> Any:
    authors = [authors] if isinstance(authors, str) else list(authors)
    destination = Destination(folder, (compression or "gzip").lower(), authors, license or "")
    if is_sb3_vec_env(env):
        sb3.attach(env, destination)
        return env
    if is_vector_env(env):
        return RecordedVectorEnv(env, destination)
    if isinstance(env, gymnasium.Env):
        return RecordedEnv(env, destination)
    raise InputError(f"record takes a Gymnasium Env or VectorEnv, or a VecEnv of Stable-Baselines3, not {env!r:.80}.")
