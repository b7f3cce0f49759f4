"""Sample Factory's names for Atari games, and the Gymnasium ids that mean the same."""

import re
from typing import NamedTuple

import gymnasium

_ATARI_57 = """
alien amidar assault asterix asteroids atlantis bank_heist battle_zone beam_rider berzerk bowling boxing breakout
centipede chopper_command crazy_climber defender demon_attack double_dunk enduro fishing_derby freeway frostbite
gopher gravitar hero ice_hockey jamesbond kangaroo krull kung_fu_master montezuma_revenge ms_pacman name_this_game
phoenix pitfall pong private_eye qbert riverraid road_runner robotank seaquest skiing solaris space_invaders
star_gunner surround tennis time_pilot tutankham up_n_down venture video_pinball wizard_of_wor yars_revenge zaxxon
"""
_IRREGULAR_NAMES = {
    "asteroids": "asteroid",
    "kung_fu_master": "kongfumaster",
    "montezuma_revenge": "montezuma",
    "private_eye": "privateye",
}
# Both are matched against lowercase text.
_TASK_NAME = re.compile(r"atari[_-](?P<game>\w+)")
_GYMNASIUM_ID = re.compile(
    r"(?:ale_py:)?(?:ale/)?(?P<game>[a-z0-9]+?)(?P<kind>noframeskip|deterministic)?-v(?P<version>[045])"
)


class IdMeaning(NamedTuple):
    """What a Gymnasium id says besides the game."""

    sticky_actions: float
    frame_skip: int | None  # It is None where each action lasts from two to four frames, by chance.


def task_name(rom: str) -> str:
    return "atari_" + _IRREGULAR_NAMES.get(rom, rom.replace("_", ""))


def camel_case(rom: str) -> str:
    """The game's name as Gymnasium ids have it."""
    return rom.title().replace("_", "")


ROM_BY_TASK = {task_name(rom): rom for rom in _ATARI_57.split()}


def is_gymnasium_id(name: str) -> bool:
    return _GYMNASIUM_ID.fullmatch(name.lower()) is not None


def meaning_of(name: str) -> IdMeaning | None:
    """It is None for anything but a Gymnasium id."""
    match = _GYMNASIUM_ID.fullmatch(name.lower())
    if match is None:
        return None
    sticky_actions = 0.0 if match["version"] == "4" else 0.25
    if match["kind"] == "noframeskip":
        return IdMeaning(sticky_actions, 1)
    if match["kind"] == "deterministic":
        return IdMeaning(sticky_actions, 3 if match["game"] == "spaceinvaders" else 4)
    return IdMeaning(sticky_actions, 4 if match["version"] == "5" else None)


def is_game(name: str) -> bool:
    # Someone may have registered an environment of their own under a game's name, such as Tetris-v0.
    registered = gymnasium.registry.get(name)
    is_namesake = registered is not None and "ale_py" not in str(registered.entry_point)
    return not is_namesake and rom_of(name) is not None


def rom_of(name: str) -> str | None:
    """The ROM that a name or id means, in any letter case. ale-py's games beyond the 57 count too."""
    match = _TASK_NAME.fullmatch(name.lower()) or _GYMNASIUM_ID.fullmatch(name.lower())
    if match is None:
        return None
    from ale_py import roms

    game = match["game"].replace("_", "")
    for rom in roms.get_all_rom_ids():
        if game in (rom.replace("_", ""), _IRREGULAR_NAMES.get(rom)):
            return rom
    return None
