"""What the collection benchmark runs, and the ratios that rollpack aims for."""

from pathlib import Path
from typing import NamedTuple

DEMOS = Path(__file__).parents[2] / "rollpack" / "policies" / "demos"


class Workload(NamedTuple):
    task: str
    gymnasium_id: str
    bundled: str | None = None  # otherwise an untrained network of Sample Factory's defaults for the task
    targets: tuple[float, ...] = ()  # in the order of PEERS

    @property
    def atari(self) -> bool:
        return self.task.startswith("atari")

    def experiment(self, scratch: Path) -> Path:
        return DEMOS / self.bundled if self.bundled else scratch / self.task


PEERS = ("one-env", "minari", "envpool", "bare")
WORKLOADS = {
    "halfcheetah": Workload("mujoco_halfcheetah", "HalfCheetah-v4", None, (25, 8, 1.15, 0.6)),
    "hopper": Workload("mujoco_hopper", "Hopper-v4", "hopper", (20, 8, 1.15, 0.6)),
    "breakout": Workload("atari_breakout", "Breakout-v5", None, (7, 5, 1.0, 0.35)),
    "humanoid": Workload("mujoco_humanoid", "Humanoid-v4"),
    "reacher": Workload("mujoco_reacher", "Reacher-v4"),
    "pong": Workload("atari_pong", "Pong-v5", "pong"),
}
