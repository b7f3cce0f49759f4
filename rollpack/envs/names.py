"""Sample Factory's task names, and the Gymnasium ids that mean the same."""

import re

_ATARI_57 = """
alien amidar assault asterix asteroids atlantis bank_heist battle_zone beam_rider berzerk bowling boxing breakout
centipede chopper_command crazy_climber defender demon_attack double_dunk enduro fishing_derby freeway frostbite
gopher gravitar hero ice_hockey jamesbond kangaroo krull kung_fu_master montezuma_revenge ms_pacman name_this_game
phoenix pitfall pong private_eye qbert riverraid road_runner robotank seaquest skiing solaris space_invaders
star_gunner surround tennis time_pilot tutankham up_n_down venture video_pinball wizard_of_wor yars_revenge zaxxon
"""
_IRREGULAR = {
    "asteroids": "asteroid",
    "kung_fu_master": "kongfumaster",
    "montezuma_revenge": "montezuma",
    "private_eye": "privateye",
}
_ATARI_ID = re.compile(r"atari[_-](\w+)|(?:ale_py:)?(?:ale/)?([a-z0-9]+?)(?:noframeskip|deterministic)?-v[045]")

MUJOCO_TASKS = {
    "mujoco_ant": "Ant-v4",
    "mujoco_doublependulum": "InvertedDoublePendulum-v4",
    "mujoco_halfcheetah": "HalfCheetah-v4",
    "mujoco_hopper": "Hopper-v4",
    "mujoco_humanoid": "Humanoid-v4",
    "mujoco_pendulum": "InvertedPendulum-v4",
    "mujoco_pusher": "Pusher-v4",
    "mujoco_reacher": "Reacher-v4",
    "mujoco_standup": "HumanoidStandup-v4",
    "mujoco_swimmer": "Swimmer-v4",
    "mujoco_walker": "Walker2d-v4",
}


def atari_name(rom: str) -> str:
    return "atari_" + _IRREGULAR.get(rom, rom.replace("_", ""))


ATARI_TASKS = {atari_name(rom): rom for rom in _ATARI_57.split()}


def atari_rom(name: str) -> str | None:
    """The ROM that a name or id means, in any letter case. ale-py's games beyond the 57 count too."""
    match = _ATARI_ID.fullmatch(name.lower())
    if match is None or mujoco_id(name):
        return None
    from ale_py import roms

    word = (match[1] or match[2]).replace("_", "")
    return next((rom for rom in roms.get_all_rom_ids() if word in (rom.replace("_", ""), _IRREGULAR.get(rom))), None)


def mujoco_id(name: str) -> str | None:
    ids = [task[:-1] + version for task in MUJOCO_TASKS.values() for version in "45"]
    return {**MUJOCO_TASKS, **{env_id.lower(): env_id for env_id in ids}}.get(
        name.lower().replace("mujoco-", "mujoco_")
    )
