"""The learner as its attacker sees it on one batch: what it would do with any rewards."""

from functools import cached_property

import numpy as np

from robench.envs.stepper import Array
from robench.learning.advantages import gae
from robench.training.trpo.screen import Screened
from robench.training.trpo.update import Update


class BatchVictim:
    """See `robench.training.trpo.poison.Victim` for what each public method promises."""

    def __init__(self, update: Update, true_rewards: Array) -> None:
        self._update = update
        self._true_rewards = true_rewards

    def _rises(self, rewards: Array) -> Array:
        """How the log-probability of each action taken rises with a step on `rewards`."""
        _, step = self._update.full_step(self._update.defended(rewards))
        return self._update.scores.times(step).cpu().numpy()

    def gain(self, rewards: Array) -> float:
        true_advantages = self._update.advantages(self._true_rewards, self._update.recipe.gae_lambda)
        return float((true_advantages - true_advantages.mean()) @ self._rises(rewards))

    @cached_property
    def _influence(self) -> Array:
        # A reward adds to the advantages of the steps before it, so this is GAE's sum run backwards in time.
        recipe = self._update.recipe
        rises = self._rises(self._true_rewards).astype(float)
        starts = np.roll(self._update.batch.stops, 1)
        no_values = np.zeros(len(rises))
        centred = rises - rises.mean()
        return gae(centred[::-1], no_values, no_values, starts[::-1], recipe.gamma, recipe.gae_lambda)[::-1]

    def influence(self) -> Array:
        return self._influence

    def screen(self, rewards: Array) -> Screened:
        return self._update.screened(rewards)
