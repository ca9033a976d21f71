"""PPO (Schulman et al., 2017) with Gaussian actions: an actor, a critic, and what they learn from one batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robench.envs.stepper import Array
from robench.learning.advantages import gae, standardised
from robench.learning.moments import RunningMoments
from robench.learning.ppo_networks import lstm_layers, sequence_grid, tanh_layers, trainable
from robench.nn.flat import FlatAdam
from robench.specs.ppo import PPORecipe

REWARD_CLIP = 10.0  # of scaled rewards


class Batch(NamedTuple):
    """Rows run environment after environment. The actor was `shown` its inputs; the critic gets the true `states`."""

    shown: Array
    memories: Array  # the actor's, before each step
    actions: Array  # as drawn, before any clipping
    rewards: Array
    states: Array
    next_states: Array
    terminated: Array
    over: Array  # the episode ended, in a terminal state or at a time limit
    stops: Array  # it is over, or the next row is another environment's


class Sample(NamedTuple):
    """One minibatch: the numbers of its rows, and what PPO's objective needs of them."""

    rows: Array
    actions: Array
    advantages: Array
    old_log_probabilities: Array
    raw_advantages: Array  # of the scaled rewards, before they were standardised


def log_probabilities(actions: Array, means: Array, log_std: Array) -> Array:
    """Of each row, up to a constant."""
    found: Array = -np.square((actions - means) / np.exp(log_std)).sum(1) / 2 - log_std.sum()
    return found


def objective_gradients(sample: Sample, means: Array, log_std: Array, clip: float) -> tuple[Array, Array]:
    """The gradients of mean(min(ratio × A, clipped ratio × A)), at the `means` and at `log_std`."""
    ratios = np.exp(log_probabilities(sample.actions, means, log_std) - sample.old_log_probabilities)
    unclipped = np.where(sample.advantages > 0, ratios < 1 + clip, ratios > 1 - clip)
    at_log_probabilities = np.where(unclipped, ratios * sample.advantages, 0) / len(means)
    std = np.exp(log_std)
    draws = (sample.actions - means) / std
    return at_log_probabilities[:, None] * draws / std, at_log_probabilities @ (draws**2 - 1)


class Learner:
    """An actor and a critic on normalised inputs. Each batch must go on from the last, in the same environments."""

    def __init__(
        self, recipe: PPORecipe, inputs: int, outputs: int, rng: np.random.Generator, actor: nn.Sequential | None = None
    ) -> None:
        """`actor` takes the place of a fresh one, and is trained in place."""
        self.recipe = recipe
        self.rng = rng
        self.log_std = torch.full([outputs], recipe.log_std)
        fresh = lstm_layers if recipe.lstm else tanh_layers
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(rng.integers(2**31)))
            self.actor = trainable(actor or fresh([inputs, *recipe.hidden, outputs], last_gain=0.01), [self.log_std])
            self.critic = trainable(fresh([inputs, *recipe.hidden, 1], last_gain=1.0))
        self._log_std = self.log_std.detach().numpy()
        self._log_std_gradient = self.actor.flat.gradient[-outputs:].numpy()
        self._actor_adam = FlatAdam(self.actor.flat, recipe.adam_eps)
        self._critic_adam = FlatAdam(self.critic.flat, recipe.adam_eps)
        self._critic_memory = np.zeros((recipe.envs, self.critic.memory_size), np.float32)
        self._discounted = np.zeros(recipe.envs)
        self._returns = RunningMoments(())

    def act(self, shown: Array, memory: Array) -> tuple[Array, Array]:
        """Sampled actions, and the actor's memory after `shown`."""
        means, memory = self.actor.step(shown, memory)
        return means + np.exp(self._log_std) * self.rng.standard_normal(means.shape, dtype=np.float32), memory

    def learn(
        self, batch: Batch, rate: float, regularise: Callable[[Sample], None] | None = None, critic_only: bool = False
    ) -> dict[str, float]:
        """Several epochs on `batch`, at `rate` times the learning rates. Returns a few metrics.

        `regularise` may add to the gradients of the actor and of `log_std`, before each step.
        """
        recipe = self.recipe
        values, next_values, critic_memories = self._values(batch)
        rewards = self._scaled_rewards(batch)
        advantages = gae(rewards, values, next_values * ~batch.terminated, batch.stops, recipe.gamma, recipe.gae_lambda)
        if recipe.robust and (pessimism := recipe.robust.pessimism):
            advantages = advantages - pessimism * np.abs(advantages)
        goals = (values + advantages).astype(np.float32)[:, None]
        raw_advantages = advantages.astype(np.float32)
        advantages = standardised(advantages, robust=False)[0].astype(np.float32)
        whole = sequence_grid(batch.stops, recipe.memory_steps if recipe.lstm else 1)
        old = self._log_probabilities(batch, whole)

        for _ in range(recipe.epochs):
            shuffled = whole[:, self.rng.permutation(whole.shape[1])]
            for grid in np.array_split(shuffled, min(recipe.minibatches, whole.shape[1]), axis=1):
                rows = grid[grid >= 0]
                if not critic_only:
                    sample = Sample(rows, batch.actions[rows], advantages[rows], old[rows], raw_advantages[rows])
                    self._set_actors_gradients(batch, grid, sample)
                    if regularise:
                        regularise(sample)
                    self._actor_adam.step(rate * recipe.lr)

                estimates, backward = self.critic.forward(batch.states, critic_memories, grid)
                backward(2 * (estimates - goals[rows]) / len(rows))
                self._critic_adam.step(rate * recipe.value_lr)

        log_ratios = self._log_probabilities(batch, whole) - old
        return {
            "kl": float(np.mean(np.expm1(log_ratios) - log_ratios)),
            "std": float(np.exp(self._log_std).mean()),
            "value_error": float(np.abs(goals[:, 0] - values).mean()),
        }

    def _set_actors_gradients(self, batch: Batch, grid: Array, sample: Sample) -> None:
        means, backward = self.actor.forward(batch.shown, batch.memories, grid)
        at_means, at_log_std = objective_gradients(sample, means, self._log_std, self.recipe.clip)
        backward(-at_means)
        self._log_std_gradient[:] = -at_log_std - self.recipe.entropy  # the entropy is log_std's sum, and a constant

    def _log_probabilities(self, batch: Batch, whole: Array) -> Array:
        rows = whole[whole >= 0]
        means, _ = self.actor.forward(batch.shown, batch.memories, whole)
        return log_probabilities(batch.actions, means[rows.argsort()], self._log_std)

    def _values(self, batch: Batch) -> tuple[Array, Array, Array]:
        """The values of the states and of the next ones, and the critic's memory before each state."""
        memories = np.zeros((len(batch.states), self.critic.memory_size), np.float32)
        if self.critic.memory_size:
            for rows in self._rounds(batch):
                memories[rows] = self._critic_memory
                self._critic_memory[:] = self.critic.step(batch.states[rows], memories[rows])[1]
                self._critic_memory[batch.over[rows]] = 0
        values, memories_after = self.critic.step(batch.states, memories)
        return values[:, 0], self.critic.step(batch.next_states, memories_after)[0][:, 0], memories

    def _scaled_rewards(self, batch: Batch) -> Array:
        """The rewards over the running standard deviation of the discounted return so far."""
        returns = np.zeros(len(batch.rewards))
        for rows in self._rounds(batch):
            returns[rows] = self.recipe.gamma * self._discounted + batch.rewards[rows]
            self._discounted[:] = returns[rows] * ~batch.over[rows]
        self._returns.add(returns)
        scaled: Array = (batch.rewards / self._returns.std).clip(-REWARD_CLIP, REWARD_CLIP)
        return scaled

    def _rounds(self, batch: Batch) -> Array:
        """For each time in turn, every environment's row."""
        return np.arange(len(batch.states)).reshape(self.recipe.envs, -1).T

    def tensors(self) -> dict[str, Tensor]:
        """Everything that learning changes, sharing its memory."""
        arrays = {"critic_memory": self._critic_memory, "discounted": self._discounted}
        arrays |= {f"returns_{name}": array for name, array in self._returns.arrays().items()}
        return {
            "actor": self.actor.flat.vector,
            "critic": self.critic.flat.vector,
            **{f"actor_adam_{name}": tensor for name, tensor in self._actor_adam.state.items()},
            **{f"critic_adam_{name}": tensor for name, tensor in self._critic_adam.state.items()},
            **{name: torch.from_numpy(array) for name, array in arrays.items()},
        }
