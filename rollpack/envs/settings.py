"""A recipe's [env] table. Keys that are left out are filled in from the policy and the task."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rollpack.settings import Count, Lowercase, Settings


class EnvSettings(Settings):
    id: str | None = Field(None, description="A Sample Factory name or a Gymnasium id.")
    max_episode_steps: Count | None = Field(None, description="Truncate episodes after this many agent steps.")
    clip_actions: bool | None = Field(None, description="Clip continuous actions to the action space.")
    kwargs: dict[str, Any] | None = Field(None, description="Arguments for gymnasium.make.")
    fast_path: bool | None = Field(None, description="MuJoCo: step the simulator directly where that is exact.")
    pipeline: Annotated[Literal["envpool", "sample-factory", "sb3"] | None, Lowercase] = Field(
        None, description="Atari: whose preprocessing to reproduce."
    )
    noop_max: int | None = Field(None, ge=0, le=1000, description="Atari: most frames to idle at the start.")
    sticky_actions: float | None = Field(
        None, ge=0, lt=1, description="Atari: chance, per frame, that the previous action is repeated."
    )
    auto_fire: bool | None = Field(None, description="Atari: press FIRE at the start and after each lost life.")
    frame_skip: int | None = Field(None, ge=1, le=100, description="Atari: frames per agent step.")
    frame_stack: int | None = Field(None, ge=1, le=64, description="Atari: frames per observation.")
    sample_factory_config: str | None = Field(
        None, description="Filled in for a custom Sample Factory environment: the config it is made with, as JSON."
    )
