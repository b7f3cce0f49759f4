"""Meta-World's 50 manipulation tasks, with their scripted policies as experts."""

from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollpack.collectors.base import Collector, GymnasiumSpec, TaskFamily, TaskList, in_agent_steps
from rollpack.collectors.gymnasium import GymnasiumCollector, factory_for, settled_by
from rollpack.collectors.settings import GymnasiumKeys, Pixels, RecordSettings
from rollpack.common.settings import changed
from rollpack.errors import import_extra
from rollpack.policies.base import TrainingEnv

# Each sentence tells its task from all the others, so that one policy can learn them all.
INSTRUCTIONS = {
    "assembly": "Pick up the ring and put it over the peg.",
    "basketball": "Pick up the ball and drop it through the hoop.",
    "bin-picking": "Move the block from one bin to the other.",
    "box-close": "Pick up the lid and put it on the box.",
    "button-press": "Press the button from the front.",
    "button-press-topdown": "Press the button from above.",
    "button-press-topdown-wall": "Reach past the wall and press the button from above.",
    "button-press-wall": "Reach past the wall and press the button from the front.",
    "coffee-button": "Press the button of the coffee machine.",
    "coffee-pull": "Pull the mug away from the coffee machine.",
    "coffee-push": "Push the mug under the coffee machine.",
    "dial-turn": "Turn the dial to the goal.",
    "disassemble": "Lift the ring off the peg.",
    "door-close": "Push the door shut.",
    "door-lock": "Turn the latch to lock the door.",
    "door-open": "Pull the door open.",
    "door-unlock": "Turn the latch to unlock the door.",
    "drawer-close": "Push the drawer shut.",
    "drawer-open": "Pull the drawer open.",
    "faucet-close": "Turn the faucet off.",
    "faucet-open": "Turn the faucet on.",
    "hammer": "Pick up the hammer and drive the nail in.",
    "hand-insert": "Take the block down into the hole in the table.",
    "handle-press": "Press the handle down.",
    "handle-press-side": "Press down the handle that faces sideways.",
    "handle-pull": "Pull the handle up.",
    "handle-pull-side": "Pull up the handle that faces sideways.",
    "lever-pull": "Swing the lever up.",
    "peg-insert-side": "Pick up the peg and insert it into the side of the box.",
    "peg-unplug-side": "Pull the plug out of the side of the box.",
    "pick-out-of-hole": "Lift the puck out of the hole and take it to the goal.",
    "pick-place": "Pick up the puck and take it to the goal.",
    "pick-place-wall": "Pick up the puck and take it over the wall to the goal.",
    "plate-slide": "Slide the plate forward into the net.",
    "plate-slide-back": "Slide the plate back out of the net.",
    "plate-slide-back-side": "Slide the plate sideways out of the net.",
    "plate-slide-side": "Slide the plate sideways into the net.",
    "push": "Push the puck forward to the goal.",
    "push-back": "Bring the block back along the table to the goal.",
    "push-wall": "Push the puck around the wall to the goal.",
    "reach": "Move the gripper to the goal.",
    "reach-wall": "Move the gripper past the wall to the goal.",
    "shelf-place": "Pick up the block and put it on the shelf.",
    "soccer": "Push the ball into the net.",
    "stick-pull": "Pick up the stick and use it to pull the jug to the goal.",
    "stick-push": "Pick up the stick and use it to push the jug to the goal.",
    "sweep": "Sweep the block to the edge of the table.",
    "sweep-into": "Sweep the block into the hole in the table.",
    "window-close": "Slide the window shut.",
    "window-open": "Slide the window open.",
}
TASKS = {f"metaworld_{name.replace('-', '_')}": f"{name}-v3" for name in INSTRUCTIONS}

_ENTRY_POINT = "rollpack.envs.metaworld_task:make_task"
_TIME_LIMIT = 500
_STEPS_PER_SECOND = 80
# Each environment holds its own meshes and textures, and a step is too slow for batching to matter.
_LANES = 4
# From the free camera, the arm hides the objects.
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
        collector = MetaWorldCollector(factory, changed(settled_by(factory, env), id=name), record)
        collector.expert = ScriptedExpert(TASKS[name])
        collector.instruction = INSTRUCTIONS[TASKS[name].removesuffix("-v3")]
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

    def frame_rate(self, env: GymnasiumKeys) -> float | None:
        return _STEPS_PER_SECOND / (env.frame_skip or 1)

    def jat_name(self, env_id: str) -> str | None:
        return env_id.replace("_", "-") if env_id in TASKS else None

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec:
        kwargs: dict[str, Any] = {"task": TASKS[str(env.id)], **(env.kwargs or {})}
        return GymnasiumSpec(_spec_id(str(env.id)), _ENTRY_POINT, kwargs)


class MetaWorldCollector(GymnasiumCollector):
    """Runs a task, whose cameras need other care than those of most MuJoCo models."""

    upside_down_cameras = frozenset({"corner", "corner2", "corner3", "corner4"})
    # It also moves the markers of some goals by their poses alone, which another update would undo.
    updates_its_poses = True


def _spec_id(name: str) -> str:
    return f"rollpack/{name}-v0"
