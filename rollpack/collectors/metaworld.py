"""Meta-World's 50 manipulation tasks, with their scripted policies as experts."""

from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollpack.collectors.base import Collector, GymnasiumSpec, TaskFamily, TaskList, in_agent_steps
from rollpack.collectors.gymnasium import GymnasiumCollector, factory_for, settled_by
from rollpack.collectors.settings import GymnasiumKeys, Pixels, RecordSettings
from rollpack.common.settings import changed
from rollpack.errors import import_extra
from rollpack.policies.base import TrainingEnv

_NAMES = """
assembly basketball bin-picking box-close button-press button-press-topdown button-press-topdown-wall
button-press-wall coffee-button coffee-pull coffee-push dial-turn disassemble door-close door-lock door-open
door-unlock drawer-close drawer-open faucet-close faucet-open hammer hand-insert handle-press handle-press-side
handle-pull handle-pull-side lever-pull peg-insert-side peg-unplug-side pick-out-of-hole pick-place pick-place-wall
plate-slide plate-slide-back plate-slide-back-side plate-slide-side push push-back push-wall reach reach-wall
shelf-place soccer stick-pull stick-push sweep sweep-into window-close window-open
"""
TASKS = {f"metaworld_{name.replace('-', '_')}": f"{name}-v3" for name in _NAMES.split()}

_ENTRY_POINT = "rollpack.envs.metaworld_task:make_task"
_TIME_LIMIT = 500
# Each environment holds its own meshes and textures, and a step is too slow for batching to matter.
_LANES = 4
# From the free camera, the arm hides the objects. The cameras in the corners are upside down.
_DEFAULT_CAMERA = "behindGripper"


class MetaWorldFamily(TaskFamily[GymnasiumKeys]):
    """The tasks by names such as metaworld_pick_place."""

    keys = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return self.canonical_name(str(env.id)) is not None

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        import_extra("metaworld", "metaworld", "Meta-World")
        from rollpack.envs.metaworld_task import ScriptedExpert

        name = str(self.canonical_name(str(env.id)))
        spec = EnvSpec(_spec_id(name), _ENTRY_POINT, max_episode_steps=_TIME_LIMIT, kwargs={"task": TASKS[name]})
        factory = factory_for(spec, env)
        if record.pixels and record.pixels.camera is None:
            record = changed(record, pixels=changed(record.pixels, camera=_DEFAULT_CAMERA))
        collector = GymnasiumCollector(factory, changed(settled_by(factory, env), id=name), record)
        collector.expert = ScriptedExpert(TASKS[name])
        collector.lanes = _LANES
        return collector

    def canonical_name(self, name: str) -> str | None:
        spelling = name.lower().replace("-", "_")
        return spelling if spelling in TASKS else None

    def task_list(self) -> TaskList:
        return TaskList("Meta-World tasks (with the extra [metaworld])", TASKS)

    def makes_task_harder(self, env: GymnasiumKeys) -> bool:
        return bool(env.stop_on) or env.max_episode_steps != in_agent_steps(_TIME_LIMIT, env)

    def film_pixels(self, side: int) -> Pixels:
        return Pixels.model_construct(size=[side, side])

    def jat_name(self, env_id: str) -> str | None:
        return env_id.replace("_", "-") if env_id in TASKS else None

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec:
        kwargs: dict[str, Any] = {"task": TASKS[str(env.id)], **(env.kwargs or {})}
        return GymnasiumSpec(_spec_id(str(env.id)), _ENTRY_POINT, kwargs)


def _spec_id(name: str) -> str:
    return f"rollpack/{name}-v0"
