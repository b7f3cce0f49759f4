"""The Atari games: Sample Factory's names for them, the Gymnasium ids that mean the same, and published scores."""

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
    frame_skip: int | None  # None means that each action lasts from two to four frames, by chance.


def task_name(rom: str) -> str:
    return "atari_" + _IRREGULAR_NAMES.get(rom, rom.replace("_", ""))


def camel_case(rom: str) -> str:
    """The game's name as Gymnasium ids have it."""
    return rom.title().replace("_", "")


ROM_BY_TASK = {task_name(rom): rom for rom in _ATARI_57.split()}


def is_gymnasium_id(name: str) -> bool:
    return _GYMNASIUM_ID.fullmatch(name.lower()) is not None


def meaning_of(name: str) -> IdMeaning | None:
    """What a Gymnasium id says besides the game, or None for any other name."""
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


# These are the returns of random play and of a human tester, as in the JAT project's table (huggingface/jat,
# scores_dict.json), with four corrections. That table has lost the minus signs of the human scores in Double Dunk,
# Fishing Derby and Tennis, and a digit of Battle Zone's random score. Those four are the usual Atari-57 figures.
RANDOM_AND_HUMAN_SCORES = {
    "atari_alien": (227.8, 7127.7),
    "atari_amidar": (5.8, 1719.5),
    "atari_assault": (222.4, 742.0),
    "atari_asterix": (210.0, 8503.3),
    "atari_asteroid": (719.0, 47388.7),
    "atari_atlantis": (12850.0, 29028.1),
    "atari_bankheist": (14.2, 753.1),
    "atari_battlezone": (2360.0, 37187.5),
    "atari_beamrider": (363.9, 16926.5),
    "atari_berzerk": (123.7, 2630.4),
    "atari_bowling": (23.1, 160.7),
    "atari_boxing": (0.1, 12.1),
    "atari_breakout": (1.7, 30.5),
    "atari_centipede": (2090.9, 12017.0),
    "atari_choppercommand": (811.0, 7387.8),
    "atari_crazyclimber": (10780.5, 35829.4),
    "atari_defender": (2874.5, 18688.9),
    "atari_demonattack": (152.1, 1971.0),
    "atari_doubledunk": (-18.6, -16.4),
    "atari_enduro": (0.0, 860.5),
    "atari_fishingderby": (-91.7, -38.7),
    "atari_freeway": (0.0, 29.6),
    "atari_frostbite": (65.2, 4334.7),
    "atari_gopher": (257.6, 2412.5),
    "atari_gravitar": (173.0, 3351.4),
    "atari_hero": (1027.0, 30826.4),
    "atari_icehockey": (-11.2, 0.9),
    "atari_jamesbond": (29.0, 302.8),
    "atari_kangaroo": (52.0, 3035.0),
    "atari_krull": (1598.0, 2665.5),
    "atari_kongfumaster": (258.5, 22736.3),
    "atari_montezuma": (0.0, 4753.3),
    "atari_mspacman": (307.3, 6951.6),
    "atari_namethisgame": (2292.3, 8049.0),
    "atari_phoenix": (761.5, 7242.6),
    "atari_pitfall": (-229.4, 6463.7),
    "atari_pong": (-20.7, 14.6),
    "atari_privateye": (24.9, 69571.3),
    "atari_qbert": (163.9, 13455.0),
    "atari_riverraid": (1338.5, 17118.0),
    "atari_roadrunner": (11.5, 7845.0),
    "atari_robotank": (2.2, 11.9),
    "atari_seaquest": (68.4, 42054.7),
    "atari_skiing": (-17098.0, -4336.9),
    "atari_solaris": (1236.3, 12326.7),
    "atari_spaceinvaders": (148.0, 1668.7),
    "atari_stargunner": (664.0, 10250.0),
    "atari_surround": (-10.0, 6.5),
    "atari_tennis": (-23.8, -8.3),
    "atari_timepilot": (3568.0, 5229.2),
    "atari_tutankham": (11.4, 167.6),
    "atari_upndown": (533.4, 11693.2),
    "atari_venture": (0.0, 1187.5),
    "atari_videopinball": (0.0, 17667.9),
    "atari_wizardofwor": (563.5, 4756.5),
    "atari_yarsrevenge": (3092.9, 54576.9),
    "atari_zaxxon": (32.5, 9173.3),
}
