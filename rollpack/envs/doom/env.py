"""One of Sample Factory's ViZDoom tasks as a Gymnasium environment, whose episodes follow from the seed alone.

Minari exports name `rollpack.envs.doom.env:DoomEnv`, so that must keep working.
"""

import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import cv2
import gymnasium
import numpy as np
import vizdoom
from gymnasium import spaces

from rollpack.envs.doom.process import GameProcess, require_usable_folders
from rollpack.envs.doom.tasks import FRAMES_PER_SECOND, TASKS, map_path
from rollpack.envs.doom.variables import CombatShaping, HealthShaping, measurement_space, measurements

_SCREEN_SIZE = (120, 160)
_WIDE_SCREEN_SIZE = (144, 256)
_SEED_COUNT = 2**32
# The weapon sways by up to 16 pixels, and comes to rest by one pixel for each picture that is drawn.
_PICTURES_TO_REST = 17
_DEATHMATCH_RULES = (
    "-host 1 -deathmatch +name AI0_host +colorset 0 +sv_forcerespawn 1 +sv_respawnprotect 1 +sv_spawnfarthest 1 "
    "+sv_noautoaim 1 +sv_nocrouch 1 +sv_noexit 1 +sv_nofreelook 1 +sv_nojump 1"
)


class DoomEnv(gymnasium.Env[Any, Any]):
    """Each episode is the first that a new environment of Sample Factory's gives for the same seed.

    Only a task's limit of frames differs: it truncates, and the last observation shows the screen. No game runs until
    the first reset.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"]}  # type: ignore[misc]

    def __init__(
        self,
        task: str,
        frame_skip: int = 4,
        res_w: int = 128,
        res_h: int = 72,
        wide_aspect_ratio: bool = False,
        channels_last: bool = False,
        num_bots: int | None = None,
        timelimit: float = 4.0,
        render_mode: str | None = None,
    ) -> None:
        require_usable_folders()
        self._task = TASKS[task]
        self._map = map_path(task)
        self._frame_skip = frame_skip
        self._frame_limit = self._task.frame_limit or math.inf
        self._match_minutes = timelimit
        self._bots = self._task.bots if num_bots is None else num_bots
        self._width_and_height = (res_w, res_h)
        self._channels_last = channels_last
        self._buttons = list(dict.fromkeys(name for each in self._task.controls for held in each for name in held))
        self._screen = np.zeros((*(_WIDE_SCREEN_SIZE if wide_aspect_ratio else _SCREEN_SIZE), 3), np.uint8)
        self._game: Any = None
        self._end_game: Callable[[], None] = lambda: None

        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": FRAMES_PER_SECOND / frame_skip}  # type: ignore[misc]
        choices: list[spaces.Space[Any]] = [spaces.Discrete(len(control)) for control in self._task.controls]
        self.action_space = choices[0] if len(choices) == 1 else spaces.Tuple(choices)
        self.observation_space = spaces.Box(0, 255, self._picture().shape, np.uint8)
        if self._task.has_measurements:
            self.observation_space = spaces.Dict({"measurements": measurement_space(), "obs": self.observation_space})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        game_seed = int(self.np_random.integers(_SEED_COUNT)) if seed is None else seed % _SEED_COUNT
        # A deathmatch keeps its bots and its scores from one episode to the next, so it always gets a new game.
        if self._game is None or self._task.bots:
            self._start_game(game_seed)
        # A new game is restarted too, so that its first episode begins just as all of its later ones do.
        if not self._task.bots:
            self._restart_map(game_seed)
        self._frames = 0
        self._shaping = {"health": HealthShaping(), "combat": CombatShaping(), None: None}[self._task.shaping]
        self._screen, self._variables = self._game.get_state().screen_buffer, self._read_variables()
        for _ in range(self._bots):
            self._game.send_game_command("addbot")
        return self._observation(), _info(self._variables, game_reward=0.0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frames = int(min(self._frame_skip, self._frame_limit - self._frames))
        reward = game_reward = self._game.make_action(self._strengths_of_buttons(action), frames)
        self._frames += frames
        terminated = self._game.is_episode_finished()
        truncated = not terminated and self._frames >= self._frame_limit
        variables = self._read_variables()
        if terminated:
            # ViZDoom has no picture of a finished game. Sample Factory gives a black one, with the last measurements.
            self._screen = np.zeros_like(self._screen)
        else:
            self._screen, self._variables = self._game.get_state().screen_buffer, variables
        if self._shaping and not (terminated or truncated):
            reward += self._shaping.reward(variables)
        info = _info(variables, game_reward)
        return self._observation(), reward * self._task.reward_scale, terminated, truncated, info

    def render(self) -> Any:
        return self._screen.copy()

    def close(self) -> None:
        self._game = None
        self._end_game()

    def _start_game(self, seed: int) -> None:
        self.close()
        task, game = self._task, vizdoom.DoomGame()
        # Left to choose, ViZDoom would take a doom2.wad from the working folder, which has other graphics.
        game.set_doom_game_path(str(Path(vizdoom.root_path, "freedoom2.wad")))
        game.set_doom_scenario_path(str(self._map))
        game.set_doom_skill(task.skill)
        game.set_living_reward(task.living_reward)
        game.set_death_penalty(task.death_penalty)
        game.set_available_buttons([getattr(vizdoom.Button, name) for name in self._buttons])
        game.set_window_visible(False)
        height, width, _ = self._screen.shape
        game.set_screen_resolution(getattr(vizdoom.ScreenResolution, f"RES_{width}X{height}"))
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        for part in ("hud", "weapon", "crosshair", "decals", "particles"):
            getattr(game, f"set_render_{part}")(part in task.drawn)
        if task.bots:
            clocks = f"+viz_respawn_delay {task.respawn_seconds} +timelimit {self._match_minutes}"
            game.add_game_args(f"{_DEATHMATCH_RULES} {clocks}")
        game.set_seed(seed)
        # This also ends the game of an environment that is dropped without being closed.
        self._end_game = weakref.finalize(self, GameProcess(game).close)
        self._game = game

    def _restart_map(self, seed: int) -> None:
        """Brings a used game to the very state of a new one, in a small part of the time that starting one takes."""
        game, idle = self._game, [0.0] * len(self._buttons)
        # The weapon's sway carries over from the last episode, so it is left to die down in one that does not count.
        game.set_seed(0)
        game.new_episode()
        for _ in range(_PICTURES_TO_REST):
            game.make_action(idle)
        # Now and then the renderer misses a column, which keeps what it last showed. In a new game that is black.
        game.send_game_command("r_clearbuffer 1")
        game.set_seed(seed)
        game.new_episode()
        # If `new_episode` waited for the first frame itself, the status bar would not be drawn as in a new game.
        if self._task.first_frame > 1:
            game.make_action(idle, self._task.first_frame - 1)
        game.send_game_command("r_clearbuffer 0")

    def _strengths_of_buttons(self, action: Any) -> list[float]:
        controls, held = self._task.controls, {}
        for control, choice in zip(controls, [action] if len(controls) == 1 else action, strict=True):
            if not 0 <= choice < len(control):
                raise ValueError(f"The action {action} is not in {self.action_space}.")
            held.update(control[int(choice)])
        return [held.get(name, 0.0) for name in self._buttons]

    def _read_variables(self) -> dict[str, float]:
        read = self._game.get_game_variable
        return {name: read(getattr(vizdoom.GameVariable, name)) for name in self._task.variables}

    def _observation(self) -> Any:
        if self._task.has_measurements:
            return {"measurements": measurements(self._variables), "obs": self._picture()}
        return self._picture()

    def _picture(self) -> np.ndarray:
        picture = cv2.resize(self._screen, self._width_and_height, interpolation=cv2.INTER_NEAREST)
        return picture if self._channels_last else picture.transpose(2, 0, 1)


def _info(variables: dict[str, float], game_reward: float) -> dict[str, Any]:
    return {"game_reward": game_reward} | {name.lower(): value for name, value in variables.items()}
