"""What the attacks on continuous actions share: each says which way it wants the outputs to move."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from robench.ascent import Gradient
from robench.attacks import pullbacks
from robench.attacks.base import GradientAttack
from robench.attacks.pullbacks import Array, Differentiable
from robench.policies import ContinuousPolicy
from robench.rollout import Turn

# From the policy's outputs (batch, actions) to the gradient of the harm there.
Steer = Callable[[Array], Array]


class SteeringAttack(GradientAttack):
    """Follows `steer` on a continuous policy, and `objective` on any other."""

    def steer(self, turn: Turn) -> Steer:
        raise NotImplementedError

    @property
    def continuous(self) -> ContinuousPolicy:
        assert isinstance(self.policy, ContinuousPolicy)
        return self.policy

    @cached_property
    def _outputs(self) -> Differentiable:
        return pullbacks.of_policy(self.continuous)

    def gradient(self, turn: Turn) -> Gradient:
        if not isinstance(self.policy, ContinuousPolicy):
            return super().gradient(turn)
        steer = self.steer(turn)

        def at(shown: torch.Tensor) -> torch.Tensor:
            outputs, pullback = self._outputs(shown.numpy())
            return torch.from_numpy(pullback(steer(outputs)))

        return at

    def away_from_clean(self, turn: Turn) -> Steer:
        """The gradient of `Policy.divergence` from the clean outputs."""
        assert self.target.action_scale is not None
        clean, _ = self._outputs(turn.box.centre.numpy())
        factor = 2 / (self.policy.actions * self.target.action_scale.numpy() ** 2)
        return lambda outputs: (outputs - clean) * factor

    def down(self, values: Differentiable, rows: int) -> Steer:
        """The gradient of minus `values`, a function from actions to (batch, 1).

        Clipping would hide the gradient of an action at its limit, so it passes wherever it leads back inside.
        """
        policy, minus = self.continuous, np.full((rows, 1), -1, np.float32)
        if policy.squashing == "tanh":
            return lambda outputs: values(outputs)[1](minus)
        low, high = policy.low.numpy(), policy.high.numpy()

        def steer(outputs: Array) -> Array:
            actions = np.minimum(np.maximum(outputs, low), high)
            gradient = values(actions)[1](minus)
            useful: Array = gradient * (gradient * (outputs - actions) <= 0)
            return useful

        return steer
