"""Published scores that returns are normalised against.

Atari: random and human play, as in the JAT project's table (huggingface/jat, scores_dict.json). That has lost the
minus signs of the human scores in Double Dunk, Fishing Derby and Tennis, and a digit of Battle Zone's random score;
those four are the usual Atari-57 figures. MuJoCo: D4RL's random and expert returns (Farama-Foundation/D4RL, infos.py).
"""

from typing import NamedTuple

_RANDOM_AND_HUMAN = {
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
_RANDOM_AND_EXPERT = {
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "Ant": (-325.6, 3879.7),
}


class Reference(NamedTuple):
    low: float
    high: float
    name: str
    caveat: str

    def normalise(self, score: float) -> float:
        return 100 * (score - self.low) / (self.high - self.low)


def reference_for(env_id: str) -> Reference | None:
    if scores := _RANDOM_AND_HUMAN.get(env_id):
        return Reference(
            *scores, "Human-normalised", "0 is random play and 100 a human tester, without sticky actions."
        )
    if scores := _RANDOM_AND_EXPERT.get(env_id.partition("-")[0]):
        return Reference(*scores, "D4RL-normalised", "0 is random and 100 expert. D4RL measured both on the v2 tasks.")
    return None
