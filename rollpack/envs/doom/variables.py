"""What Sample Factory makes of the game's variables: the measurements in an observation, and the shaping rewards."""

import math
from collections import deque
from collections.abc import Mapping

import gymnasium
import numpy as np

from rollpack.envs.doom.tasks import WEAPON_SLOTS

Variables = Mapping[str, float]

# Each measurement has its variable, the divisor, the cap on the result, and the bounds that its space declares.
_MEASUREMENTS = [
    ("SELECTED_WEAPON", 1, math.inf, (0, 20)),
    ("SELECTED_WEAPON_AMMO", 15, 5, (0, 50)),
    ("HEALTH", 30, math.inf, (-1, 50)),
    ("ARMOR", 30, math.inf, (-1, 50)),
    ("USER2", 10, math.inf, (-50, 50)),  # The battle maps count kills in it.
    ("ATTACK_READY", 1, math.inf, (0, 1)),
    ("PLAYER_COUNT", 5, math.inf, (0, 10)),
    *((f"WEAPON{slot}", 1, math.inf, (0, 5)) for slot in WEAPON_SLOTS),
    *((f"AMMO{slot}", 15, 5, (0, 50)) for slot in WEAPON_SLOTS),
]

_WORTH_OF_WEAPONS = (1, 1, 1, 5, 5, 5, 10, 10)
# Each variable has the reward for rising by one, and the reward for falling by one.
_REWARDS_FOR_CHANGES = {
    "FRAGCOUNT": (1, -1.5),
    "DEATHCOUNT": (-0.75, 0.75),
    "HITCOUNT": (0.01, -0.01),
    "DAMAGECOUNT": (0.003, -0.003),
    "HEALTH": (0.005, -0.003),
    "ARMOR": (0.005, -0.001),
    **{f"WEAPON{slot}": (0.02 * worth, -0.01 * worth) for slot, worth in enumerate(_WORTH_OF_WEAPONS)},
    **{f"AMMO{slot}": (0.0002 * worth, -0.0001 * worth) for slot, worth in enumerate(_WORTH_OF_WEAPONS)},
}
_LARGEST_REWARDED_RISE = {"DAMAGECOUNT": 200, "HITCOUNT": 5}
# Holding one loaded weapon for this many steps earns a reward at each step. Sample Factory pays all weapons alike.
_STEPS_TO_HOLD = 5
_REWARD_FOR_HOLDING = 0.002


def measurement_space() -> gymnasium.spaces.Box:
    low, high = np.array([bounds for *_, bounds in _MEASUREMENTS], np.float32).T
    return gymnasium.spaces.Box(low, high)


def measurements(variables: Variables) -> np.ndarray:
    """The vector beside the screen. A variable that the task lacks counts as 0, except that there is one player."""
    known = {"PLAYER_COUNT": 1, **variables}
    values = [min(max(known.get(name, 0), 0) / divisor, cap) for name, divisor, cap, _ in _MEASUREMENTS]
    return np.array(values, np.float32)


class HealthShaping:
    """Rewards each step of one episode in which health rises, but never its first."""

    def __init__(self) -> None:
        self._health = math.inf

    def reward(self, variables: Variables) -> float:
        before, self._health = self._health, variables["HEALTH"]
        return float(self._health > before)


class CombatShaping:
    """Rewards the changes in one episode's variables, except at the first step of each life."""

    def __init__(self) -> None:
        self._before: Variables = {"DEAD": 1}
        self._weapons: deque[float] = deque(maxlen=_STEPS_TO_HOLD)

    def reward(self, variables: Variables) -> float:
        before, now = self._before, {**variables, "HEALTH": max(variables["HEALTH"], 0)}
        self._before = now
        self._weapons.append(max(now["SELECTED_WEAPON"], 0))
        if before.get("DEAD") and not now.get("DEAD"):
            return 0.0
        total = 0.0
        for name, (for_rising, for_falling) in _REWARDS_FOR_CHANGES.items():
            if name in before:
                change = min(now[name] - before[name], _LARGEST_REWARDED_RISE.get(name, math.inf))
                total += abs(change) * (for_rising if change > 0 else for_falling)
        has_held_its_weapon = self._weapons.count(self._weapons[-1]) == _STEPS_TO_HOLD
        if has_held_its_weapon and now["SELECTED_WEAPON_AMMO"] > 0:
            total += _REWARD_FOR_HOLDING
        return total
