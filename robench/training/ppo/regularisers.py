"""The regularisers of SA-PPO and RADIAL. Actions have the shape (batch, actions)."""

import numpy as np
import torch
from torch import Tensor

from robench.ascent import ascend, gradient_of
from robench.bounds import mixed_bounds, to_layers
from robench.training.ppo.parts import Minibatch, Regulariser

SGLD_TEMPERATURE = 1e-5  # small, because the gradients it competes with are


def _squared_length(changes: Tensor, log_std: Tensor) -> Tensor:
    """Of each row, in standard deviations. For a change of the mean, that is twice the KL divergence."""
    return (changes / log_std.exp()).square().sum(1)


class Convex(Regulariser):
    """SA-PPO (Zhang, Chen et al., NeurIPS 2020): an upper bound on how far any state in the box moves the action."""

    def __init__(self, kappa: float) -> None:
        self.kappa = kappa
        self.beta = 1.0  # the share of CROWN-IBP in the bounds, which the trainer lowers as eps rises

    def penalty(self, batch: Minibatch) -> Tensor:
        means = batch.actor(batch.box.centre)
        lower, upper = mixed_bounds(to_layers(batch.actor), batch.box.lower, batch.box.upper, self.beta)
        return self.kappa * _squared_length(torch.maximum(upper - means, means - lower), batch.log_std).mean()


class Sgld(Regulariser):
    """SA-PPO at a state that Langevin dynamics finds: a lower bound, where `Convex` gives an upper."""

    def __init__(self, kappa: float, steps: int) -> None:
        self.kappa = kappa
        self.steps = steps

    def penalty(self, batch: Minibatch) -> Tensor:
        box = batch.box
        means = batch.actor(batch.box.centre).detach()

        def distances(states: Tensor) -> Tensor:
            return _squared_length(batch.actor(states) - means, batch.log_std) / len(states)

        def normal() -> Tensor:
            return torch.from_numpy(batch.rng.standard_normal(box.centre.shape, dtype=np.float32))

        spread = (2 * SGLD_TEMPERATURE * box.radius / self.steps).sqrt()
        found = ascend(
            gradient_of(distances),
            box,
            start=box.step(box.centre, normal(), 1 / self.steps),  # the gradient at the clean state is zero
            steps=self.steps,
            step_size=1 / self.steps,
            jitter=lambda step: normal() * spread / (step + 2),
        )
        return self.kappa * distances(found).sum()


class Radial(Regulariser):
    """RADIAL-PPO (Oikarinen et al., NeurIPS 2021): how much of PPO's objective any states in the boxes can take away.

    With this penalty, `share` of the objective becomes its worst case under IBP's bounds on the mean action.

    With `raw`, the worst case weighs the advantages as they were before standardising, as the authors' code does.
    Those are about a tenth as large. At full size, the gradient of IBP's loose bounds drowns that of the return.
    """

    def __init__(self, share: float, clip: float, raw: bool) -> None:
        self.share = share
        self.clip = clip
        self.raw = raw

    def penalty(self, batch: Minibatch) -> Tensor:
        def objective(means: Tensor, advantages: Tensor) -> Tensor:
            log_probabilities = -_squared_length(batch.actions - means, batch.log_std) / 2 - batch.log_std.sum()
            ratios = (log_probabilities - batch.old_log_probabilities).exp()
            clipped = ratios.clamp(1 - self.clip, 1 + self.clip)
            return torch.minimum(ratios * advantages, clipped * advantages)

        lower, upper = mixed_bounds(to_layers(batch.actor), batch.box.lower, batch.box.upper, beta=0)
        nearest = batch.actions.clamp(lower, upper)
        farthest = torch.where(batch.actions > (lower + upper) / 2, lower, upper)
        advantages = batch.raw_advantages if self.raw else batch.advantages
        worst = torch.minimum(objective(nearest, advantages), objective(farthest, advantages))
        clean = objective(batch.actor(batch.box.centre), batch.advantages)
        return self.share * (clean - worst).clamp(min=0).mean()
