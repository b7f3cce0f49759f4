"""DeepMind Control, through Shimmy's Gymnasium ids such as dm_control/cheetah-run-v0."""

import functools
import os
import warnings
from typing import Any, cast

import gymnasium
import numpy as np

from rollpack.collectors.base import Collector, GymnasiumSpec, spec_through_module
from rollpack.collectors.gymnasium import GymnasiumCollector, GymnasiumFamily, factory_for, settled_by
from rollpack.collectors.settings import GymnasiumKeys, Pixels, RecordSettings
from rollpack.dataset.schema.layout import Column
from rollpack.envs.factories import choose_mujoco_backend, find_spec, renders_off_screen
from rollpack.envs.probes import Probe, picture_probe
from rollpack.errors import import_extra
from rollpack.policies.base import TrainingEnv

_DEFAULT_SIZE = (64, 64)


class DmControlFamily(GymnasiumFamily):
    """The tasks whose ids begin with dm_control/."""

    def claims(self, env: GymnasiumKeys) -> bool:
        return str(env.id).lower().startswith("dm_control/")

    def require_known(self, env: GymnasiumKeys) -> None:
        if env.id not in gymnasium.registry:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # It warns of a missing display, even if nothing is to be drawn.
                for module in ("dm_control.suite", "shimmy"):
                    import_extra(module, "dm-control", "DeepMind Control")
        super().require_known(env)

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        if record.pixels or renders_off_screen(env.kwargs or {}):
            choose_mujoco_backend()
        factory = factory_for(find_spec(str(env.id)), env)
        return DmControlCollector(factory, settled_by(factory, env), record)

    def known_names(self) -> list[str]:
        return []

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec:
        return spec_through_module("shimmy", env)

    def film_pixels(self, side: int) -> Pixels:
        return Pixels.model_construct(size=[side, side], camera=0)


class DmControlCollector(GymnasiumCollector):
    """Runs a task with DeepMind Control's own renderer, so its pictures are those that published agents see."""

    may_report_success = False

    def make_env(self, pixels: bool = False, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        if renders_off_screen(kwargs):
            choose_mujoco_backend()
        return super().make_env(pixels, **kwargs)

    def _frames_per_second(self, example: Any) -> float:
        return float(1 / example.unwrapped.control_timestep())

    def _probes_for(self, example: Any) -> dict[str, Probe]:
        probes = {}
        if self.record.sim_state:
            example.reset(seed=0)  # Some tasks build their model only now.
            column = Column(np.dtype(np.float64), _joint_state(example).shape, extra_row=True)
            probes["sim_state"] = Probe(column, _joint_state)
        pixels = self.record.pixels
        if pixels:
            self.assets["renderer"] = _renderer()
        if pixels is None or pixels.camera is None:
            return probes | self._rendering_probes()
        from rollpack.envs.mujoco.camera import camera_number

        model = example.unwrapped.physics.model.ptr
        names = [model.camera(index).name for index in range(model.ncam)]
        height, width = pixels.size or _DEFAULT_SIZE
        for path, camera in pixels.camera_by_path.items():
            take = functools.partial(_picture, camera_number(cast(str | int, camera), names), height, width)
            take(example)  # If nothing can render here, that shows now, and not in a worker.
            probes[path] = picture_probe(take, (height, width), None)
        return probes


def _renderer() -> str:
    """Names what draws the pictures. Where there is a screen that may be a window, whose driver is not known."""
    from rollpack.envs.mujoco.camera import BACKENDS, find_driver

    backend = os.environ.get("MUJOCO_GL", "default")
    return find_driver().description if backend in BACKENDS else backend


def _joint_state(env: Any) -> np.ndarray:
    data = env.unwrapped.physics.data
    return np.concatenate([data.qpos, data.qvel])


def _picture(camera: int, height: int, width: int, env: Any) -> np.ndarray:
    return np.asarray(env.unwrapped.physics.render(height, width, camera))
