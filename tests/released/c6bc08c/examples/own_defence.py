"""A regulariser and a training adversary of your own, for the trainer `ppo`. own_defence.toml names them."""

import numpy as np
import torch

from robench.training.ppo import Adversary, Minibatch, Regulariser, View


class Smoothness(Regulariser):
    """Keeps the action at a random corner of each box near the action at its centre."""

    def __init__(self, weight: float = 1.0) -> None:
        self.weight = weight

    def penalty(self, batch: Minibatch) -> torch.Tensor:
        box = batch.box
        corners = torch.where(torch.from_numpy(batch.rng.random(box.centre.shape) < 0.5), box.lower, box.upper)
        return self.weight * torch.nn.functional.mse_loss(batch.actor(corners), batch.actor(box.centre))


class RandomDirection(Adversary):
    """Pushes each action as far as it can in a random direction, by the sign of one gradient."""

    def push(self, view: View) -> torch.Tensor:
        states = view.box.centre.requires_grad_()
        actions = view.actor(states)
        directions = torch.from_numpy(view.rng.standard_normal(actions.shape, dtype=np.float32))
        return torch.autograd.grad((actions * directions).sum(), states)[0].sign()
