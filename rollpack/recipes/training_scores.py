"""Plays a few episodes, to see that a policy scores about what it did in training."""

import math

import numpy as np

from rollpack.collectors.registry import collector_for
from rollpack.collectors.settings import RecordSettings
from rollpack.common.deadline import START_UP_SECONDS, deadline
from rollpack.common.settings import changed
from rollpack.errors import InputError
from rollpack.policies.base import Policy, ScoresToReach, TrainingEnv
from rollpack.recipes.episode_maker import PolicyEpisodeMaker
from rollpack.recipes.schema import Recipe, Source

_EPISODES = 10
# A shortfall counts only if chance cannot explain it, and if it is also this share of the score in training.
_STANDARD_ERRORS = 3
_SHARE = 0.25


def require_scores(scores: ScoresToReach, policy: Policy, recipe: Recipe, training: TrainingEnv) -> None:
    """The recipe's seed, exploration and time limit play no part, since training did not have them."""
    env = changed(recipe.env, max_episode_steps=scores.longest_episode, stop_on=None)
    with deadline(max(recipe.run.timeout_seconds, START_UP_SECONDS)):
        collector = collector_for(env, RecordSettings.model_construct(), training)
        trial = Recipe.model_construct(env=collector.env, sources={"trial": Source.model_construct()})
        maker = PolicyEpisodeMaker(trial, "trial", collector.layout, collector, policy)
        here = np.array([episode.score for episode in maker.make_here(range(_EPISODES))])
    then = np.array(scores.returns)
    standard_error = math.sqrt(here.var() / len(here) + then.var() / len(then))
    if then.mean() - here.mean() > max(_STANDARD_ERRORS * standard_error, _SHARE * abs(then.mean())):
        raise InputError(
            f"The policy scores {here.mean():,.0f} here, and scored {then.mean():,.0f} at the end of training. "
            f"Unless you have changed the environment, it lacks something. {scores.advice}"
        )
