"""One update of TRPO (Schulman et al., ICML 2015): the policy's step under a KL limit, and the value function's fit."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # which loads its submodules on first use
import torch
from torch import Tensor

from robench.envs.stepper import Array
from robench.learning.advantages import gae, standardised
from robench.learning.distributions import Distribution
from robench.nn.flat import FlatAdam, FlatVector
from robench.nn.natural import Scores, TanhNetwork, conjugate_gradient
from robench.specs.trpo import Screen, TRPORecipe
from robench.training.trpo.evidence import Ceiling, Steps
from robench.training.trpo.screen import Screened, screened
from robench.training.trpo.sever import Filtered, sever, suspicious

SHRINK = 0.7  # of the step, each time that the line search backtracks
ACCEPTED_SHARE = 0.1  # of the gain that the gradient promises


class Batch(NamedTuple):
    """Rows run environment after environment. `barred` is added to the outputs, and shuts out forbidden actions.

    `steps` and `ceiling` are what a screen knows of this batch and of the earlier ones. Without one, `steps` is None.
    """

    states: Tensor
    actions: Tensor
    barred: Tensor
    values: Array
    next_values: Array
    stops: Array
    steps: Steps | None
    ceiling: Ceiling

    @property
    def segments(self) -> Array:
        """Each row's episode, numbered from 0."""
        return np.asarray(np.cumsum(self.stops) - self.stops)


class Defended(NamedTuple):
    """A batch's rewards after the screen, their standardised advantages, and what the filter made of those."""

    rewards: Array
    replaced: Array
    ceiling: Ceiling
    advantages: Tensor
    filtered: Filtered
    huber_failed: bool


class Update:
    """What follows from one batch at the policy's weights `vector`, for any rewards."""

    def __init__(
        self, recipe: TRPORecipe, network: TanhNetwork, distribution: Distribution, vector: Tensor, batch: Batch
    ) -> None:
        self.recipe = recipe
        self.network = network
        self.distribution = distribution
        self.vector = vector
        self.batch = batch
        self.trace = network.forward(vector, batch.states)
        self.outputs = self.trace[-1] + batch.barred
        self.scores = Scores(network, vector, self.trace, distribution.score(self.outputs, batch.actions))

    def advantages(self, rewards: Array, lam: float) -> Array:
        batch = self.batch
        return gae(rewards, batch.values, batch.next_values, batch.stops, self.recipe.gamma, lam)

    def screened(self, rewards: Array) -> Screened:
        """Run the recipe's screen on `rewards`, or the default screen if it has none."""
        assert self.batch.steps is not None
        return screened(self.batch.steps, rewards, self.recipe.screen or Screen(), self.batch.ceiling)

    def defended(self, rewards: Array) -> Defended:
        """The advantages of `rewards`, after the recipe's defences."""
        recipe = self.recipe
        replaced = np.zeros(len(rewards), bool)
        ceiling = self.batch.ceiling
        if recipe.screen:
            found = self.screened(rewards)
            rewards = found.rewards
            replaced = found.replaced
            ceiling = found.ceiling
        raw = self.advantages(rewards, recipe.gae_lambda)
        scaled, huber_failed = standardised(raw, recipe.robust_scaling)
        advantages = torch.from_numpy(scaled).to(self.vector)
        filtered = Filtered(torch.ones_like(advantages, dtype=torch.bool))
        if recipe.sever and suspicious(advantages, recipe.sever):
            segments = torch.from_numpy(self.batch.segments).to(advantages.device)
            filtered = sever(self.scores, advantages, segments, recipe.sever, recipe.damping)
        elif recipe.sever:  # not triggered, so exactly as plain TRPO
            advantages = torch.from_numpy(standardised(raw, robust=False)[0]).to(self.vector)
        return Defended(rewards, replaced, ceiling, advantages, filtered, huber_failed)

    def full_step(self, defended: Defended) -> tuple[Tensor, Tensor]:
        """The gradient on the kept samples, and the natural step that a quadratic model puts at the KL limit."""
        weights = defended.filtered.kept / defended.filtered.kept.sum()

        def fisher(direction: Tensor) -> Tensor:
            change = self.distribution.fisher(self.outputs, self.network.push(self.vector, self.trace, direction))
            product = self.network.pull(self.vector, self.trace, weights[:, None] * change)
            return product + self.recipe.damping * direction

        gradient = self.scores.weighted(weights * defended.advantages)
        direction = conjugate_gradient(fisher, gradient, self.recipe.cg_steps, defended.filtered.direction)
        curvature = direction @ fisher(direction)
        if not curvature > 0:
            return gradient, 0 * gradient
        return gradient, direction * (2 * self.recipe.max_kl / curvature).sqrt()

    @cached_property
    def _log_probabilities(self) -> Tensor:
        return self.distribution.log_probability(self.outputs, self.batch.actions)

    def stepped(self, defended: Defended) -> tuple[Tensor, float] | None:
        """The line search: new weights and their KL divergence over the whole batch, or None if no step will do.

        A step must gain enough, and keep to the KL limit. The `halving` search asks only for the gain.
        """
        recipe = self.recipe
        batch = self.batch
        halving = recipe.line_search == "halving"
        shrink = 0.5 if halving else SHRINK
        kl_limit = torch.inf if halving else recipe.max_kl
        gradient, step = self.full_step(defended)
        for _ in range(recipe.backtracks):
            outputs = self.network.forward(self.vector + step, batch.states)[-1] + batch.barred
            log_ratios = self.distribution.log_probability(outputs, batch.actions) - self._log_probabilities
            gain = (log_ratios.expm1() * defended.advantages)[defended.filtered.kept].mean()
            kl = self.distribution.kl(self.outputs, outputs).mean()
            if kl <= kl_limit and ACCEPTED_SHARE * (gradient @ step).abs() < gain < torch.inf:
                return self.vector + step, float(kl)
            step = shrink * step
        return None


class Values:
    """The value function. Its loss is the mean squared error plus `weight_decay` times the squared weights."""

    def __init__(self, recipe: TRPORecipe, inputs: int, generator: torch.Generator, device: torch.device) -> None:
        self.recipe = recipe
        self.network = TanhNetwork([inputs, *recipe.value_hidden, 1])
        self.flat = FlatVector([self.network.fresh(generator).to(device)])
        self.optimiser = FlatAdam(self.flat)

    def __call__(self, states: Tensor) -> Array:
        return self.network.forward(self.flat.vector, states)[-1].squeeze(1).double().cpu().numpy()

    def loss(self, vector: Tensor, states: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
        """Its value and its gradient."""
        trace = self.network.forward(vector, states)
        decay = self.recipe.weight_decay
        errors = trace[-1] - goals[:, None]
        gradient = self.network.pull(vector, trace, errors * (2 / len(errors))) + 2 * decay * vector
        return errors.square().mean() + decay * (vector @ vector), gradient

    def fit(self, states: Tensor, goals: Tensor, rng: np.random.Generator) -> None:
        recipe = self.recipe
        vector = self.flat.vector
        if recipe.value_solver == "adam":
            minibatches = rng.integers(len(states), size=(recipe.value_steps, recipe.value_batch_size))
            for rows in torch.from_numpy(minibatches):
                self.flat.gradient.copy_(self.loss(vector, states[rows], goals[rows])[1])
                self.optimiser.step(recipe.value_lr)
            return

        def loss(point: Array) -> tuple[float, Array]:
            value, gradient = self.loss(torch.from_numpy(point).to(vector), states, goals)
            return float(value), gradient.double().cpu().numpy()

        start = vector.double().cpu().numpy()
        limit = {"maxiter": recipe.value_steps}
        found = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=limit)
        vector.copy_(torch.from_numpy(found.x))
