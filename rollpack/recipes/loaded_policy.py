"""A plan's policy as a plain function, which `rollpack.load_policy` returns.

It runs the very actor that a collection would. Before each step, the actor's lanes are given the caller's states.
"""

import copy
import hashlib
import json
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollpack.collectors.atari import AtariCollector
from rollpack.collectors.seeds import Seeds
from rollpack.common import global_generators, trees
from rollpack.common.user_modules import import_modules
from rollpack.dataset.reading.episode import Episode
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import InputError, LaneError, require
from rollpack.policies.acting.randomness import EpisodeGenerator
from rollpack.policies.base import Actor, PolicyActor
from rollpack.policies.python.actor import ExploringActor, PythonActor
from rollpack.policies.python.policy import PythonPolicy, StandsForPolicy
from rollpack.recipes.plan import PolicyPlan, actor_request

_LANES = 512  # A larger batch is run in pieces.


@dataclass(frozen=True, eq=False, repr=False)
class PolicyState:
    """What a loaded policy knows of one episode. Each step gives a new one."""

    owner: str  # This is the policy's `version`.
    memory: Any = None
    env: Any = None
    game: Actor | None = None  # In Atari, this watches the game's lives.


class LoadedPolicy(StandsForPolicy):
    """A policy as a plain function: `action, state = policy(observation, state, rng)`. See docs/evaluating.md.

    Attributes:
        version: A hash of all that decides its actions.
    """

    def __init__(self, plan: PolicyPlan) -> None:
        self._plan = plan
        self._original = plan.policies[0].policy
        identity = [plan.source.policy_identity(plan.recipe.paths), plan.recipe.env.clip_actions]
        identity += [spaces.to_json(plan.layout.observation_space), spaces.to_json(plan.layout.action_space)]
        self.version = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
        self._observation_specs = plan.layout.observation_specs
        self._observation_keys = spaces.keys_by_path(plan.layout.observation_space, "observations")
        self._lock = threading.Lock()
        self._envs: list[Any] = []  # There is an entry for each lane of the present step.
        self._is_atari = isinstance(plan.collector, AtariCollector)
        self._runs_torch = isinstance(self._original, PythonPolicy) or "torch" in self._original.libraries("cpu")
        self._actor = self._make_actor()
        self._is_function = isinstance(self._actor, PythonActor | ExploringActor)
        # A game's actor needs that very game, so it is made by `begin_episode`. No other task's looks at a simulator.
        self._task_actor = self._actor if self._is_atari else plan.collector.actor(self._actor, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the running network out of a pickle."""
        return LoadedPolicy, (self._plan,)

    def __repr__(self) -> str:
        return f"<LoadedPolicy {self._plan.source.policy} for {self._plan.recipe.env.id}>"

    def __call__(self, observation: Any, state: Any = None, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        """Returns the action for one observation, and the state for the next call.

        Args:
            observation: One observation, as `make_env` gives it and a dataset stores it.
            state: What the last call gave. At the start of an episode it is None, or what `begin_episode` gives.
            rng: Where sampling and exploration get their random numbers. By default those are unseeded.
        """
        decision, states = self._step(self._as_arrays(observation, is_batch=False), [state], rng)

        def action_of(path: str, spec: Spec) -> Any:
            return decision[path].item() if spec.kind == "Discrete" else np.array(decision[path][0])

        return spaces.map_columns(self._plan.layout.action_space, "actions", action_of), states[0]

    def batch(
        self, observations: Any, states: Sequence[Any] | None = None, rng: np.random.Generator | None = None
    ) -> tuple[dict[str, Any], list[Any]]:
        """Takes one step for each of many observations, which is much faster for a network.

        Args:
            observations: Observations along a first axis, as in a sampler's batch.
            states: A state for each of them. A network without memory needs none.
            rng: Where sampling and exploration get their random numbers. By default those are unseeded.

        Returns:
            The columns that a collection would store, and a list of the next states. The columns are `actions`,
            `log_probs` and `infos`, which has `distribution` and `values` if the settings ask to record those.
        """
        arrays = self._as_arrays(observations, is_batch=True)
        rows = len(next(iter(arrays.values())))
        require(
            rows and all(len(array) == rows for array in arrays.values()), "A batch needs rows, as many of each key"
        )
        given = [None] * rows if states is None else states
        require(
            isinstance(given, Sequence) and len(given) == rows, f"states must be a list of {rows}, one for each row"
        )
        follows_games = any(self._checked(state).game for state in given if state is not None)
        size = 1 if follows_games else _LANES
        decisions, next_states = [], []
        for start in range(0, rows, size):
            piece = slice(start, start + size)
            decision, its_states = self._step({path: array[piece] for path, array in arrays.items()}, given[piece], rng)
            require(
                states is not None or not any(its_states),
                "This policy may have memory, so each row needs the state of its episode. For rows that each begin an "
                f"episode, pass states=[None] * {rows}",
            )
            decisions.append(decision)
            next_states += its_states
        return self._as_columns(decisions), next_states

    def begin_episode(self, env: Any) -> PolicyState:
        """Returns the first state of an episode, for a policy that looks at its environment. Call it after a reset.

        Args:
            env: An environment from `make_env`.
        """
        simulator = getattr(getattr(env, "unwrapped", None), "simulator", None) if self._is_atari else None
        if simulator is None:
            return PolicyState(self.version, env=env)
        game = self._plan.collector.actor(self._actor, simulator)
        return PolicyState(self.version, env=simulator.environment(0), game=game)

    def make_env(self, render_mode: str | None = None) -> Any:
        """Returns the Gymnasium environment that a collection would run the policy in.

        Args:
            render_mode: As Gymnasium takes it. Any other setting of the environment goes to `load_policy`.
        """
        collector = self._plan.collector
        return collector.make_env(render_mode=render_mode) if render_mode else collector.make_env()

    def rng_of(self, episode: Episode) -> np.random.Generator:
        """Returns a generator with which the policy draws the random numbers of a stored episode again.

        Args:
            episode: An episode that was collected with the `seed` that the policy was loaded with.
        """
        require(isinstance(episode, Episode), f"episode must be an Episode, such as data[0], not {episode!r:.80}")
        require(episode.seed is not None, f"{episode} has no seed, so its random numbers cannot be drawn again")
        seed = self._plan.recipe.seed
        # A join may have put a folder's name in front of the source's.
        start = Seeds(seed, episode.source.rpartition("/")[2]).start_of(episode.id)
        require(
            start.env_seed == episode.seed,
            f"{episode} was not collected with seed={seed}. Load the policy with its dataset's seed or recipe.toml",
        )
        return EpisodeGenerator.of(start.noise_seed)

    def _make_actor(self) -> PolicyActor:
        plan = self._plan
        import_modules(plan.recipe.imports)
        request = replace(
            actor_request(plan.source, plan.recipe.record, plan.collector),
            lanes=_LANES,
            copy_for_each_episode=plan.copy_policy,
            environment=self._environment,
        )
        with _as_in_a_worker(self._runs_torch, keeps_global_generators=True):
            return self._original.actor(request)

    def _environment(self, lane: int) -> Any:
        env = self._envs[lane]
        require(env is not None, "The policy looks at its environment. Begin with state = policy.begin_episode(env)")
        return env

    def _step(self, observations: Arrays, states: Sequence[Any], rng: Any) -> tuple[Arrays, list[Any]]:
        if rng is not None and not isinstance(rng, np.random.Generator):
            raise InputError(f"rng must be a generator, such as np.random.default_rng(0), not {rng!r:.80}.")
        blank = PolicyState(self.version)
        states = [blank if state is None else self._checked(state) for state in states]
        lanes = np.arange(len(states))
        game = copy.copy(states[0].game)  # A step changes it. A state that has one is always alone.
        with self._lock, _as_in_a_worker(self._runs_torch, keeps_global_generators=self._is_function):
            self._envs = [state.env for state in states]
            try:
                self._actor.resume(lanes, [state.memory for state in states], rng or np.random.default_rng())
                decision = (game or self._task_actor).act(lanes, observations)
            except LaneError as error:
                if isinstance(error.__cause__, InputError):
                    raise error.__cause__ from None
                raise InputError(f"{self._plan.source.policy}: {error}") from error
            memories = self._actor.memories(lanes)
        return decision, [
            None if memory is None and state.env is None else PolicyState(self.version, memory, state.env, game)
            for state, memory in zip(states, memories, strict=True)
        ]

    def _checked(self, state: Any) -> PolicyState:
        if not isinstance(state, PolicyState) or state.owner != self.version:
            raise InputError(f"The state must be None, or one that this policy has given, not {state!r:.80}.")
        return state

    def _as_arrays(self, observation: Any, is_batch: bool) -> Arrays:
        """Copies of an observation's arrays, with a first axis of rows, in the dtypes that a collection has."""
        arrays = {}
        for path, spec in self._observation_specs.items():
            try:
                value = np.asarray(trees.value_at(observation, self._observation_keys[path]))
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"The observation has no array for {path}. {self._expected()}") from error
            rows = value if is_batch else value[None]
            if not rows.ndim or rows.shape[1:] != spec.shape:
                raise InputError(f"{path} has shape {value.shape}. {self._expected()}")
            arrays[path] = _in_dtype(rows, spec, path)
        return arrays

    def _expected(self) -> str:
        space = spaces.describe(self._plan.layout.observation_space)
        return f"The policy takes one {space}, as make_env gives it. policy.batch takes many, along a first axis."

    def _as_columns(self, decisions: list[Arrays]) -> dict[str, Any]:
        """The decisions as one batch, nested as an episode is."""
        layout = self._plan.layout
        by_path = {}
        for path in dict.fromkeys(path for decision in decisions for path in decision):
            column = layout.columns[path]
            # A flag such as `gave_up` is given only at the steps where it is true.
            parts = [each[path] if path in each else column.nulls(len(each["log_probs"])) for each in decisions]
            by_path[path] = np.concatenate(parts).astype(column.dtype)
        infos = trees.nested({spaces.column_keys(path): values for path, values in by_path.items()}).get("infos", {})
        actions = spaces.nest(layout.action_space, "actions", by_path)
        return {"actions": actions, "log_probs": by_path["log_probs"], "infos": infos}


def _in_dtype(values: np.ndarray, spec: Spec, path: str) -> np.ndarray:
    if spec.kind == "Text":
        require(values.dtype.kind == "U", f"{path} must be text")
        return np.char.encode(values, "utf-8")
    if values.dtype == spec.dtype:
        return values.copy()  # A policy may change what it is given.
    require(values.dtype.kind in "biuf", f"{path} must be numbers, not {values.dtype}")
    with np.errstate(invalid="ignore"):
        converted = values.astype(spec.dtype)
    require(spec.continuous or (converted == values).all(), f"{path} has values that {spec.dtype} cannot hold")
    return converted


@contextmanager
def _as_in_a_worker(runs_torch: bool, keeps_global_generators: bool) -> Iterator[None]:
    """Gives torch one thread, since more can change the last bits, and shields the caller's global generators."""
    with ExitStack() as undo:
        torch = sys.modules.get("torch") if runs_torch else None
        if torch and torch.get_num_threads() > 1:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if keeps_global_generators:
            undo.enter_context(global_generators.seeded(0))
        yield
