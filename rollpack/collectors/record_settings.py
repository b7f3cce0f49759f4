"""A recipe's [record] table, which asks for columns beyond the usual ones."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from rollpack.common.settings import Settings

Side = Annotated[int, Field(ge=1, le=4096)]


def _as_pair(size: Any) -> Any:
    return [size, size] if isinstance(size, int) else size


class Pixels(Settings):
    size: Annotated[
        Annotated[list[Side], Field(min_length=2, max_length=2)] | None,
        BeforeValidator(_as_pair, json_schema_input_type=int | list[int]),
    ] = Field(None, description="Height and width, or one number for both. Default: the screen's, or 64 for MuJoCo.")
    camera: str | int | None = Field(None, description="MuJoCo: the name or number of one of the model's cameras.")


def _as_table(pixels: Any) -> Any:
    """`pixels = true` means a table with all of its defaults."""
    if isinstance(pixels, bool):
        return {} if pixels else None
    return pixels


class RecordSettings(Settings):
    distribution: bool = Field(False, description="Store the network's logits, or its means and log deviations.")
    values: bool = Field(False, description="Store the critic's output.")
    rnn_state: bool = Field(False, description="Store the recurrent state that each action was chosen from.")
    sim_state: bool = Field(False, description="Store MuJoCo's qpos and qvel, or the Atari console's RAM.")
    infos: bool | list[str] = Field(False, description="Store the environment's info keys: all, or those listed.")
    pixels: Annotated[Pixels | None, BeforeValidator(_as_table, json_schema_input_type=bool | Pixels)] = Field(
        None, description="Store a lossless RGB picture of every state: true, or a table."
    )
    float64: bool = Field(False, description="Keep float64 observations, rewards and infos as they are.")

    @property
    def policy_extras(self) -> frozenset[str]:
        """The columns that it asks of the policy, as opposed to the simulator."""
        return frozenset(name for name in ("distribution", "values", "rnn_state") if getattr(self, name))

    @property
    def float_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.float64 else np.float32)
