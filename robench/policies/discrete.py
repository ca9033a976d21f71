"""Policies with discrete actions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from robench.policies.base import Policy, Streams


class DiscretePolicy(Policy):
    """A policy that takes the action with the highest output.

    Args:
        net: A module from a batch of raw observations to one output for each action, with any normaliser inside it.
        observation_shape: The shape of one observation.
        actions: How many actions there are.
        stochastic: True if the outputs are logits. False if they are Q values, which the attack `critic` can use.
        decoder: The other half of a state auto-encoder, kept so that training can go on from it.
    """

    def __init__(
        self,
        net: nn.Module,
        observation_shape: Sequence[int],
        actions: int,
        stochastic: bool,
        decoder: nn.Module | None = None,
    ) -> None:
        super().__init__(net, observation_shape, actions)
        self.decoder = decoder
        self._stochastic = stochastic

    @property
    def stochastic(self) -> bool:
        return self._stochastic

    def action(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=1)

    def sample(self, outputs: Tensor, streams: Streams) -> Tensor:
        return self.action(outputs + torch.from_numpy(np.stack([s.gumbel(size=self.actions) for s in streams])))

    def divergence(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """The margin of the best other action over the one that `reference` chooses; positive once it changes.

        Args:
            outputs: The outputs under attack.
            reference: The clean outputs.
        """
        chosen = reference.argmax(dim=1, keepdim=True)
        return outputs.scatter(1, chosen, -torch.inf).amax(dim=1) - outputs.gather(1, chosen).squeeze(1)
