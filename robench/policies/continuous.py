"""Policies with continuous actions, and their Q functions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from robench.policies.base import Policy, Streams
from robench.specs.card import Squash


class Critic(nn.Module):
    """An agent's own Q function, for the attack `critic`. It takes actions scaled to ±1.

    Args:
        encoder: A module from raw observations to features. An empty `nn.Sequential()` passes them on.
        heads: Modules from the features, followed by the action, to one value. Attacks use the first.
    """

    def __init__(self, encoder: nn.Module, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(heads)

    def forward(self, features: Tensor, unit_actions: Tensor) -> Tensor:
        """The first head's values (batch,).

        Args:
            features: What `encoder` gave for the observations.
            unit_actions: The actions, scaled to ±1.
        """
        values: Tensor = self.heads[0](torch.cat([features, unit_actions], dim=1))
        return values.squeeze(1)


class ContinuousPolicy(Policy):
    """A policy whose actions lie in a box.

    Args:
        net: A module from a batch of raw observations to one output for each action, with any normaliser inside it.
        observation_shape: The shape of one observation.
        low: The least value of each action coordinate.
        high: The largest value of each.
        squash: With "tanh", the outputs are the network's, through tanh and stretched over the box. With "clip", they
            are the network's own, and only the action is cut to the box.
        critic: The agent's Q function, if it has one.
        std: A standard deviation for each action coordinate, which makes a clipping policy Gaussian.
        value: A module from raw observations to their values (batch, 1), for `critic` where there is no Q function.
    """

    low: Tensor
    high: Tensor
    std: Tensor | None

    def __init__(
        self,
        net: nn.Module,
        observation_shape: Sequence[int],
        low: Tensor,
        high: Tensor,
        squash: Squash,
        critic: Critic | None = None,
        std: Tensor | None = None,
        value: nn.Module | None = None,
    ) -> None:
        super().__init__(net, observation_shape, len(low))
        self.squashing = squash
        self.critic, self.value = critic, value
        self.register_buffer("low", low.float())
        self.register_buffer("high", high.float())
        self.register_buffer("std", std)

    @property
    def stochastic(self) -> bool:
        return self.std is not None

    def from_unit(self, unit_actions: Tensor) -> Tensor:
        """Actions stretched over the action box.

        Args:
            unit_actions: Actions in ±1.
        """
        return torch.addcmul((self.high + self.low) / 2, unit_actions, (self.high - self.low) / 2)

    def unit_map(self) -> tuple[Tensor, Tensor]:
        """The shift and factor that undo `from_unit`. An action whose range is empty or endless stays as it is."""
        width = self.high - self.low
        usual = width.isfinite() & (width > 0)
        return ((self.high + self.low) / 2).where(usual, 0), (2 / width).where(usual, 1)

    def to_unit(self, actions: Tensor) -> Tensor:
        """The inverse of `from_unit`.

        Args:
            actions: Actions in the action box.
        """
        shift, factor = self.unit_map()
        return (actions - shift) * factor

    def squash(self, head: Tensor) -> Tensor:
        return self.from_unit(head.tanh()) if self.squashing == "tanh" else head

    def action(self, outputs: Tensor) -> Tensor:
        return outputs if self.squashing == "tanh" else outputs.clamp(self.low, self.high)

    def sample(self, outputs: Tensor, streams: Streams) -> Tensor:
        assert self.std is not None
        noise = np.stack([stream.standard_normal(self.actions, dtype=np.float32) for stream in streams])
        return self.action(outputs + self.std * torch.from_numpy(noise))

    def divergence(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """The KL divergence of a Gaussian policy, and otherwise the mean squared difference.

        Args:
            outputs: The outputs under attack.
            reference: The clean outputs.
        """
        difference = outputs - reference
        return difference.square().mean(dim=1) if self.std is None else (difference / self.std).square().sum(dim=1) / 2
