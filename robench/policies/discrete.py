"""Policies with discrete actions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from robench.policies.base import Policy, Streams


class DiscretePolicy(Policy):
    """The action with the highest output. Outputs are logits when `stochastic`, and Q values otherwise.

    `decoder` is the other half of a state auto-encoder, kept so that training can go on from it.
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
        """The margin of the best other action over the one that `reference` chooses; positive once it changes."""
        chosen = reference.argmax(dim=1, keepdim=True)
        return outputs.scatter(1, chosen, -torch.inf).amax(dim=1) - outputs.gather(1, chosen).squeeze(1)
