"""Records a single Gymnasium environment."""

import itertools
from typing import Any

import gymnasium

from rollpack.envs.inspection import layers_of
from rollpack.envs.true_endings import FINAL_OBSERVATION_KEYS
from rollpack.errors import InputError
from rollpack.formats.recording import final_observations
from rollpack.formats.recording.description import describe, member_of
from rollpack.formats.recording.lanes import Ending
from rollpack.formats.recording.recording import Destination, Recording


class RecordedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Passes everything through, and stores the episodes."""

    def __init__(self, env: gymnasium.Env[Any, Any], destination: Destination) -> None:
        super().__init__(env)
        layers = layers_of(env)
        # Gymnasium 1.x's wrapper resets in the step after an episode's last, and 0.29's within the last.
        self._resets_in_next_step = any(type(layer).__name__ == "Autoreset" for layer in layers)
        self._outer_layers = list(itertools.takewhile(_is_not_same_step_autoreset, layers[:-1]))
        self._needs_reset = False
        self._last_info: Any = None  # It is that of the latest ending, unless that had a final observation.
        self._final_keys = list(FINAL_OBSERVATION_KEYS)
        description = describe(env.observation_space, env.action_space, [member_of(env)], vector_wrappers=[])
        self._recording = Recording(description, None, destination)
        under_autoreset = layers[len(self._outer_layers) + 1 :]
        self._lookout = final_observations.Lookout(under_autoreset[:1], wrappers=[])

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec leaves this wrapper out, so that an environment that is made from it does not record."""
        return self.env.spec

    def reset(self, **kwargs: Any) -> Any:
        # A DummyVecEnv around this one adds its key to our info, where it stays if the environment reuses that dict.
        if added_key := final_observations.key_in(self._last_info, self._final_keys):
            self._final_keys.remove(added_key)
        self._last_info = None
        self._recording.before_reset()
        result = self.env.reset(**kwargs)
        self._recording.after_reset(result[0], seed=kwargs.get("seed"))
        self._needs_reset = False
        return result

    def step(self, action: Any) -> Any:
        if self._needs_reset:
            raise InputError(
                "The episode has ended, so call reset before the next step. An environment that resets itself must "
                'give its final observation as info["final_obs"], or be reset by Gymnasium\'s Autoreset wrapper.'
            )
        self._recording.before_step(action)
        result = self.env.step(action)
        observation, reward, terminated, truncated, info = result
        endings = [self._ending(terminated, truncated, info)] if terminated or truncated else ()
        self._recording.after_step(observation, reward, endings)
        return result

    def close(self) -> None:
        try:
            self._recording.close()
        finally:
            self.env.close()

    def _ending(self, terminated: Any, truncated: Any, info: Any) -> Ending:
        key = final_observations.key_in(info, self._final_keys)
        if key is None:
            self._needs_reset, self._last_info = not self._resets_in_next_step, info
            return self._recording.ending(0, terminated, truncated)
        final_observations.require_same_form(self._outer_layers)
        return self._recording.ending(0, terminated, truncated, self._lookout.mended(0, info[key]))


def _is_not_same_step_autoreset(layer: Any) -> bool:
    return type(layer).__name__ != "AutoResetWrapper"
