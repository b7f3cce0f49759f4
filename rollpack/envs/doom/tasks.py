"""What Sample Factory 2.1.1 means by each `doom_*` name: the map, the rules, the buttons and the rewards."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rollpack.errors import InputError

FRAMES_PER_SECOND = 35
WEAPON_SLOTS = range(8)

# A control is one choice in an action. Each of its options holds some buttons, each with its strength.
Control = tuple[dict[str, float], ...]


def _one_of(*buttons: str) -> Control:
    """The first option presses nothing, and each other presses one button."""
    return ({}, *({button: 1.0} for button in buttons))


def _turn_by(options: int, most_degrees: float) -> Control:
    """Evenly spaced turns for each frame, from the fastest to the left to the fastest to the right."""
    spacing = 2 * most_degrees / (options - 1)
    return tuple({"TURN_LEFT_RIGHT_DELTA": index * spacing - most_degrees} for index in range(options))


@dataclass(frozen=True)
class Task:
    """One task. Its durations count the game's frames."""

    map_file: str
    controls: tuple[Control, ...]  # One control makes a Discrete space, and several make a Tuple.
    variables: tuple[str, ...]  # Measurements and shaping see only these of the game's variables.
    drawn: tuple[str, ...] = ("hud", "weapon")
    skill: int = 3
    first_frame: int = 1  # The agent takes over at this frame.
    frame_limit: int | None = 2100
    living_reward: float = 0.0
    death_penalty: float = 0.0
    reward_scale: float = 1.0
    shaping: Literal["health", "combat"] | None = None
    has_measurements: bool = False
    bots: int = 0  # A task with bots is a deathmatch.
    respawn_seconds: int = 0


_TURN = _one_of("TURN_LEFT", "TURN_RIGHT")
_WALK = _one_of("MOVE_FORWARD", "MOVE_BACKWARD")
_STRAFE = _one_of("MOVE_RIGHT", "MOVE_LEFT")
_ATTACK = _one_of("ATTACK")
_RUN = _one_of("SPEED")
_SELECT_WEAPON = _one_of(*(f"SELECT_WEAPON{slot}" for slot in range(1, 8)))
_TURN_OR_WALK = _one_of("TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD", "MOVE_BACKWARD")

_POSE = ("POSITION_X", "POSITION_Y", "ANGLE")
_BATTLE_VARIABLES = (*_POSE, "SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "HEALTH", "USER2")
_DEATHMATCH_VARIABLES = (
    *_BATTLE_VARIABLES,
    *("ARMOR", "ATTACK_READY", "DEAD", "DEATHCOUNT", "FRAGCOUNT", "HITCOUNT", "DAMAGECOUNT", "PLAYER_COUNT"),
    *(f"{kind}{slot}" for kind in ("WEAPON", "AMMO") for slot in WEAPON_SLOTS),
)

_MY_WAY_HOME = Task(
    "my_way_home.wad", (_TURN, _WALK), ("AMMO0",), drawn=("weapon",), skill=5, first_frame=10, living_reward=-0.0001
)
_DEFEND = Task("defend_the_center.wad", (_TURN, _ATTACK), ("AMMO2", "HEALTH"), first_frame=10, death_penalty=1)
_GATHER = Task("health_gathering.wad", (_TURN_OR_WALK,), ("HEALTH",), drawn=(), living_reward=0.01, shaping="health")
_BATTLE = Task(
    "battle.wad",
    (_WALK, _STRAFE, _ATTACK, _RUN, _turn_by(11, 10)),
    _BATTLE_VARIABLES,
    drawn=("hud", "weapon", "crosshair"),
    skill=2,
    shaping="combat",
    has_measurements=True,
)
_DEATHMATCH = replace(
    _BATTLE,
    map_file="dwango5.wad",
    controls=(_WALK, _STRAFE, _SELECT_WEAPON, _ATTACK, _RUN, _turn_by(21, 12.5)),
    variables=_DEATHMATCH_VARIABLES,
    skill=3,
    frame_limit=None,  # The match has a clock of its own.
    bots=7,
)

TASKS = {
    "doom_basic": Task(
        "basic.wad",
        (_one_of("MOVE_LEFT", "MOVE_RIGHT", "ATTACK"),),
        ("AMMO2", *_POSE),
        skill=5,
        first_frame=14,
        frame_limit=300,
        living_reward=-1,
        reward_scale=0.01,
    ),
    "doom_deadly_corridor": Task(
        "deadly_corridor.wad",
        (_TURN, _WALK, _one_of("MOVE_LEFT", "MOVE_RIGHT"), _ATTACK),
        ("HEALTH",),
        skill=5,
        death_penalty=100,
        reward_scale=0.01,
    ),
    "doom_defend_the_center": _DEFEND,
    "doom_defend_the_center_flat_actions": replace(_DEFEND, controls=(_one_of("TURN_LEFT", "TURN_RIGHT", "ATTACK"),)),
    "doom_defend_the_line": replace(_DEFEND, map_file="defend_the_line.wad", frame_limit=None),
    "doom_health_gathering": _GATHER,
    "doom_health_gathering_supreme": replace(_GATHER, map_file="health_gathering_supreme.wad"),
    "doom_my_way_home": _MY_WAY_HOME,
    "doom_my_way_home_flat_actions": replace(_MY_WAY_HOME, controls=(_TURN_OR_WALK,)),
    "doom_two_colors_easy": replace(_GATHER, map_file="two_colors_easy.wad", controls=(_TURN, _WALK)),
    "doom_two_colors_hard": replace(_GATHER, map_file="two_colors_hard.wad", controls=(_TURN, _WALK)),
    "doom_battle": _BATTLE,
    "doom_battle2": replace(_BATTLE, map_file="battle2.wad"),
    "doom_benchmark": replace(
        _BATTLE,
        controls=(
            _one_of(
                "MOVE_FORWARD", "MOVE_BACKWARD", "MOVE_RIGHT", "MOVE_LEFT", "TURN_RIGHT", "TURN_LEFT", "ATTACK", "SPEED"
            ),
        ),
        shaping=None,
        has_measurements=False,
    ),
    "doom_deathmatch_bots": _DEATHMATCH,
    "doom_duel_bots": replace(
        _DEATHMATCH,
        map_file="ssl2.wad",
        controls=(_WALK, _STRAFE, _SELECT_WEAPON, _ATTACK, _RUN, _one_of("USE"), _turn_by(21, 12.5)),
        bots=1,
        respawn_seconds=2,
    ),
}
MULTI_AGENT_TASKS = ("doom_dm", "doom_dwango5", "doom_duel", "doom_deathmatch_full")

# ViZDoom's package has these maps with the very bytes of Sample Factory's. It lacks the others, or has other versions.
_MAPS_IN_VIZDOOM = {
    "basic.wad",
    "deadly_corridor.wad",
    "defend_the_center.wad",
    "defend_the_line.wad",
    "health_gathering.wad",
    "my_way_home.wad",
}


def map_path(name: str) -> Path:
    """Finds a task's map among the files of an installed package, without importing that."""
    file = TASKS[name].map_file
    if file in _MAPS_IN_VIZDOOM:
        package, folder, install = "vizdoom", "scenarios", "'rollpack[doom]'"
    else:
        package, folder, install = "sf_examples", "vizdoom/doom/scenarios", "--no-deps sample-factory==2.1.1"
    spec = importlib.util.find_spec(package)
    for root in (spec.submodule_search_locations or []) if spec else []:
        if (path := Path(root, folder, file)).is_file():
            return path.absolute()
    raise InputError(f"{name} needs the map {file}, which comes with another package: pip install {install}")
