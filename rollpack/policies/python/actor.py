"""Runs a policy that is called for one step of one episode at a time.

It is called as `policy(observation, state, rng)`, and returns `(action, state)` or `(action, state, log_prob)`. `rng`
is the episode's own NumPy generator. The first `state` is None, or else what `policy.begin_episode(env)` returns.

With the recipe key `chunk`, the action has a first axis that counts steps, and so may the `log_prob`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from rollpack.common import global_generators, trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import GAVE_UP, Column
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import GaveUp, InputError, LaneError, one_line
from rollpack.policies.acting.chunks import GIVES_ONE_ACTION, SET_CHUNK, Chunks, too_few_actions
from rollpack.policies.acting.distributions import ActionChooser, parameters_of_actions
from rollpack.policies.acting.randomness import EpisodeGenerator, EpisodeRandomNumbers, exploration_seed
from rollpack.policies.base import ActorRequest, NoDistributionError, PolicyActor
from rollpack.policies.python.memory import FunctionMemory

PolicyFunction: TypeAlias = Callable[[Any, Any, np.random.Generator], Any]

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_PURPOSE = "a policy"  # The seeds of the global generators follow from this word.


def actor_of_function(function_for_seed: Callable[[int], PolicyFunction], request: ActorRequest) -> PolicyActor:
    """Makes the actor of a policy that is a function.

    `function_for_seed` is asked for the policy at the start of each episode.
    """
    if request.extras:
        raise InputError(f"This policy has no network, so record.{min(request.extras)} must be off.")
    exploration = request.exploration
    if exploration.deterministic or exploration.temperature != 1:
        error = NoDistributionError if exploration.deterministic else InputError
        raise error(
            "This policy gives its action and no distribution, so it takes neither deterministic nor temperature. It "
            "does take epsilon and noise."
        )
    actor = PythonActor(function_for_seed, request)
    return ExploringActor(actor, request) if exploration.epsilon or exploration.noise else actor


class PythonActor:
    """Calls the policy for one lane at a time, so that its results cannot depend on how many lanes there are."""

    tile = 1

    def __init__(self, function_for_seed: Callable[[int], PolicyFunction], request: ActorRequest) -> None:
        self.columns: dict[str, Column] = {}
        self._function_for_seed = function_for_seed
        self._functions: dict[int, PolicyFunction] = {}
        self._global_states = global_generators.LaneStates()
        self._environment = request.environment
        self._surroundings = request.surroundings
        self._observation_space = request.observation_space
        self._action_specs = spaces.specs_by_path(request.action_space, "actions")
        self._action_keys = spaces.keys_by_path(request.action_space, "actions")
        self._chunk = request.chunk
        self._chunks = Chunks(request.lanes, request.chunk) if request.chunk else None
        self._states: dict[int, Any] = {}
        self._generators: dict[int, np.random.Generator] = {}
        self._is_copied = request.copy_for_each_episode
        self._resumed_from: dict[int, FunctionMemory] = {}

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._functions[lane] = self._function_for_seed(noise_seed)
        self._generators[lane] = EpisodeGenerator.of(noise_seed)
        self._global_states.begin(lane, noise_seed, _PURPOSE)
        self._reset_state(lane)

    def forget(self, lanes: np.ndarray) -> None:
        for lane in lanes.tolist():
            self._reset_state(lane)

    def memories(self, lanes: np.ndarray) -> list[FunctionMemory]:
        return [
            self._resumed_from[lane].followed_by(
                self._states[lane],
                self._chunks.open_chunk(lane) if self._chunks else None,
                self._global_states.states_of(lane),
            )
            for lane in lanes.tolist()
        ]

    def resume(self, lanes: np.ndarray, memories: list[FunctionMemory | None], rng: np.random.Generator) -> None:
        for lane, given in zip(lanes.tolist(), memories, strict=True):
            if given is None:
                seed = _seed_of_new_episode(rng)
                memory = FunctionMemory(self._function_for_seed(seed), seed)
            else:
                memory = given.for_one_step(self._is_copied)
            self._resumed_from[lane] = memory
            self._functions[lane], self._states[lane], self._generators[lane] = memory.function, memory.state, rng
            self._global_states.resume(lane, memory.global_states, memory.seed, _PURPOSE)
            if given is None:
                self._reset_state(lane)
            elif self._chunks:
                self._chunks.resume(lane, memory.chunk)

    def _reset_state(self, lane: int) -> None:
        self._states[lane] = None
        if self._chunks:
            self._chunks.discard(lane)
        begin_episode = getattr(self._functions[lane], "begin_episode", None)
        if begin_episode is None:
            return
        try:
            self._global_states.load(lane)
            with self._surroundings():
                self._states[lane] = begin_episode(self._environment(lane))
            self._global_states.save(lane)
        except Exception as error:
            raise LaneError(lane, f"the policy's begin_episode failed with {one_line(error)}") from error

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        with self._surroundings():
            if self._chunks:
                return self._chunks.next_step(lanes, observations, self._call_policy)
            return self._call_policy(lanes, observations)

    def _call_policy(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        chunk = self._chunk
        shape = (len(lanes), chunk) if chunk else (len(lanes),)
        decision = {path: np.empty((*shape, *spec.shape), spec.dtype) for path, spec in self._action_specs.items()}
        decision["log_probs"] = np.empty(shape)
        readable = {path: _readable(values) for path, values in observations.items()}
        by_row = trees.unzip(spaces.nest(self._observation_space, "observations", readable), len(lanes))
        for row, lane in enumerate(lanes.tolist()):
            try:
                self._global_states.load(lane)
                result = self._functions[lane](by_row[row], self._states[lane], self._generators[lane])
                self._global_states.save(lane)
                action, self._states[lane], log_prob = _unpacked(result)
                for path, keys in self._action_keys.items():
                    value, spec = np.asarray(trees.value_at(action, keys)), self._action_specs[path]
                    decision[path][row] = _checked_chunk(value, spec, chunk) if chunk else _checked_action(value, spec)
                decision["log_probs"][row] = (
                    _log_probs_of_steps(log_prob, len(value))[:chunk] if chunk else _checked_log_prob(log_prob)
                )
            except GaveUp as surrender:
                decision["actions"][row], decision["log_probs"][row] = surrender.idle_action, 0
                decision.setdefault(GAVE_UP, np.zeros(len(lanes), bool))[row] = True
            except Exception as error:
                raise LaneError(lane, f"the policy failed with {one_line(error)}") from error
        return decision


class ExploringActor:
    """Adds epsilon and noise to the actions of a policy whose distribution rollpack cannot see."""

    tile = 1

    def __init__(self, policy: PythonActor, request: ActorRequest) -> None:
        self.columns = policy.columns
        self._policy = policy
        self._action_space = request.action_space
        self._chooser = ActionChooser(request.action_space, replace(request.exploration, deterministic=True))
        self._random_numbers = EpisodeRandomNumbers(
            request.lanes, self._chooser.normal_count, self._chooser.uniform_count
        )

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._policy.begin(lane, episode_id, noise_seed)
        self._random_numbers.begin(lane, exploration_seed(noise_seed))

    def forget(self, lanes: np.ndarray) -> None:
        self._policy.forget(lanes)

    def memories(self, lanes: np.ndarray) -> list[FunctionMemory]:
        return self._policy.memories(lanes)

    def resume(self, lanes: np.ndarray, memories: list[FunctionMemory | None], rng: np.random.Generator) -> None:
        self._policy.resume(lanes, memories, rng)
        self._random_numbers.take_next_from(rng.for_exploration if isinstance(rng, EpisodeGenerator) else rng, lanes)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        own = self._policy.act(lanes, observations)
        explored = self._chooser.choose(
            parameters_of_actions(self._action_space, own), *self._random_numbers.draw(lanes)
        )
        # The chance of an action is known only where the policy has said that its own choice was certain.
        explored["log_probs"] = np.where(own["log_probs"] == 0, explored["log_probs"], np.nan)
        if GAVE_UP in own:  # The step that ends an episode in that way must stay an idle one.
            for path, values in explored.items():
                values[own[GAVE_UP]] = own[path][own[GAVE_UP]]
        return own | explored


def _seed_of_new_episode(rng: np.random.Generator) -> int:
    """A seed that takes no number from `rng`, so that the function still gets all of those."""
    if isinstance(rng, EpisodeGenerator) and not rng.has_begun:
        rng.has_begun = True
        return rng.noise_seed
    return int(rng.spawn(1)[0].integers(2**63))


def _readable(values: np.ndarray) -> Any:
    return spaces.decoded(values).tolist() if values.dtype.kind == "S" else values


def _unpacked(result: Any) -> tuple[Any, Any, Any]:
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise ValueError("it must return (action, state) or (action, state, log_prob)")
    return result[0], result[1], result[2] if len(result) == 3 else np.nan


def _checked_log_prob(log_prob: Any) -> float:
    if np.size(log_prob) != 1:
        raise ValueError("its log_prob is not one number; sum it over the action's dimensions")
    log_prob = np.asarray(log_prob, float).item()
    if abs(log_prob) > _LARGEST_FLOAT32:
        raise ValueError("its log_prob is infinite")
    return log_prob


def _log_probs_of_steps(log_prob: Any, steps: int) -> list[float]:
    if np.size(log_prob) == 1 and steps > 1:
        # The chance of all the actions together gives that of each only where they were certain.
        return [0.0 if _checked_log_prob(log_prob) == 0 else np.nan] * steps
    if np.size(log_prob) != steps:
        raise ValueError(f"its log_prob must have one number for each of its {steps} actions")
    return [_checked_log_prob(number) for number in np.asarray(log_prob, float).ravel()]


def _checked_chunk(actions: np.ndarray, spec: Spec, chunk: int) -> np.ndarray:
    """The first `chunk` of the actions."""
    if actions.shape == spec.shape:
        raise ValueError(f"it {GIVES_ONE_ACTION}")
    if actions.shape[1:] != spec.shape:
        raise ValueError(f"its actions have shape {actions.shape}, not a first axis of steps and then {spec.shape}")
    if len(actions) < chunk:
        raise ValueError(too_few_actions(len(actions), chunk))
    return _checked_values(actions[:chunk], spec)


def _checked_action(action: np.ndarray, spec: Spec) -> np.ndarray:
    if action.shape != spec.shape:
        advice = f". If these are several actions, {SET_CHUNK}" if action.shape[1:] == spec.shape else ""
        raise ValueError(f"its action has shape {action.shape}, not {spec.shape}{advice}")
    return _checked_values(action, spec)


def _checked_values(action: np.ndarray, spec: Spec) -> np.ndarray:
    if not np.isfinite(action).all():
        raise ValueError("its action holds NaN or infinity")
    if not spec.continuous and not (spec.in_bounds(action) and (action == action.astype(spec.dtype)).all()):
        raise ValueError(f"its action {action} is not in the action space")
    return action
