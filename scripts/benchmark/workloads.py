"""What the collection benchmark runs."""

from pathlib import Path
from typing import NamedTuple

DEMOS = Path(__file__).parents[2] / "rollpack" / "policies" / "demos"


class Workload(NamedTuple):
    task: str
    gymnasium_id: str
    bundled: str | None = None  # otherwise an untrained network of Sample Factory's defaults for the task

    @property
    def atari(self) -> bool:
        return self.task.startswith("atari")

    def experiment(self, scratch: Path) -> Path:
        return DEMOS / self.bundled if self.bundled else scratch / self.task


PEERS = ("one-env", "minari", "envpool", "bare")
WORKLOADS = {
    "halfcheetah": Workload("mujoco_halfcheetah", "HalfCheetah-v4"),
    "hopper": Workload("mujoco_hopper", "Hopper-v4", "hopper"),
    "breakout": Workload("atari_breakout", "Breakout-v5"),
    "humanoid": Workload("mujoco_humanoid", "Humanoid-v4"),
    "reacher": Workload("mujoco_reacher", "Reacher-v4"),
    "pong": Workload("atari_pong", "Pong-v5", "pong"),
}
