"""Policies: from raw observations to differentiable outputs, and from outputs to actions."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from robench.specs.card import Squash

Streams = Sequence[np.random.Generator]


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`scores` with minus infinity for the actions that `mask` forbids."""
    return scores if mask is None else scores.masked_fill(~mask, -torch.inf)


class Critic(nn.Module):
    """Q(s, a) as `head(encoder(s), a)`, for actions in ±1. Attacks use the first head."""

    def __init__(self, encoder: nn.Module, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(heads)

    def forward(self, features: Tensor, unit_actions: Tensor) -> Tensor:
        """Values (batch,) from the encoder's `features`."""
        values: Tensor = self.heads[0](torch.cat([features, unit_actions], dim=1))
        return values.squeeze(1)


class Policy(nn.Module):
    """A frozen agent. `net` takes raw observations, so it holds any normaliser, and ends before any squashing."""

    def __init__(self, net: nn.Module, observation_shape: Sequence[int], actions: int) -> None:
        super().__init__()
        self.net = net
        self.observation_shape = tuple(observation_shape)
        self.actions = actions

    @property
    def stochastic(self) -> bool:
        """Whether the policy knows a distribution to `sample` from."""
        raise NotImplementedError

    def squash(self, head: Tensor) -> Tensor:
        """Outputs from what `net` gives; never decreasing in any coordinate."""
        return head

    def forward(self, observations: Tensor) -> Tensor:
        """Differentiable outputs (batch, actions)."""
        return self.squash(self.net(observations.clone()))  # a user's forward may work in place

    def with_forward(self, forward: Callable[[Tensor], Tensor]) -> Self:
        """The same policy, with its outputs computed by `forward`."""
        twin = copy.copy(self)
        vars(twin)["forward"] = forward
        return twin

    def action(self, outputs: Tensor) -> Tensor:
        """The deterministic actions for `outputs`, as the environment takes them."""
        raise NotImplementedError

    def sample(self, outputs: Tensor, streams: Streams) -> Tensor:
        """Random actions for `outputs`, each row drawn from its own stream."""
        raise NotImplementedError

    def divergence(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """How far each row of `outputs` is from `reference`."""
        raise NotImplementedError

    def act(self, observations: Any) -> Any:
        """Deterministic actions, as a NumPy array, for one observation or a batch."""
        batch = torch.as_tensor(np.asarray(observations), dtype=torch.float32)
        single = batch.shape == self.observation_shape
        with torch.no_grad():
            actions = self.action(self(batch[None] if single else batch)).numpy()
        return actions[0] if single else actions


class ContinuousPolicy(Policy):
    """Actions in the box from `low` to `high`.

    With `squash="tanh"` the outputs are the network's, through tanh and stretched over the box. With "clip"
    they are the network's own, and only the action is cut to the box. `std` makes a clipping policy Gaussian.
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
    ) -> None:
        super().__init__(net, observation_shape, len(low))
        self.squashing = squash
        self.critic = critic
        self.register_buffer("low", low.float())
        self.register_buffer("high", high.float())
        self.register_buffer("std", std)

    @property
    def stochastic(self) -> bool:
        return self.std is not None

    def from_unit(self, unit_actions: Tensor) -> Tensor:
        """Actions in ±1 stretched over the action box."""
        return torch.addcmul((self.high + self.low) / 2, unit_actions, (self.high - self.low) / 2)

    def unit_map(self) -> tuple[Tensor, Tensor]:
        """The shift and factor that undo `from_unit`. An action whose range is empty or endless stays as it is."""
        width = self.high - self.low
        usual = width.isfinite() & (width > 0)
        return ((self.high + self.low) / 2).where(usual, 0), (2 / width).where(usual, 1)

    def to_unit(self, actions: Tensor) -> Tensor:
        """The inverse of `from_unit`."""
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
        """The KL divergence of a Gaussian policy, and otherwise the mean squared difference."""
        difference = outputs - reference
        return difference.square().mean(dim=1) if self.std is None else (difference / self.std).square().sum(dim=1) / 2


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


def is_stock(policy: Policy) -> bool:
    """Whether the actions follow from `policy.net` just as this file says: no subclass, hook or replaced method."""
    altered = policy._forward_hooks or policy._forward_pre_hooks or any(map(callable, vars(policy).values()))
    return type(policy) in (ContinuousPolicy, DiscretePolicy) and not altered
