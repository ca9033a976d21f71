"""What the attacks on continuous actions share: each says which way it wants the outputs to move."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from robench.ascent import Gradient
from robench.attacks.base import GradientAttack
from robench.attacks.gradient import pullbacks
from robench.attacks.gradient.pullbacks import Array, Differentiable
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

    def away_from_clean(self, turn: Turn, weights: Array | None = None) -> Steer:
        """The gradient of the squared distance between the action and the clean one, both after any clipping.

        Without `weights` for its coordinates, it is their mean, in units of the action scale.
        """
        assert self.target.action_scale is not None
        outputs, _ = self._outputs(turn.box.centre.numpy())
        clean = self._clipped(outputs)
        factor = 2 / (self.policy.actions * self.target.action_scale.numpy() ** 2) if weights is None else weights
        origin = clean + 1e-4 * np.sign(outputs - clean)  # an action stuck at its limit is drawn gently inwards
        return self._through_clip(lambda actions: (actions - origin) * factor)

    def down(self, values: Differentiable, rows: int) -> Steer:
        """The gradient of minus `values`, a function from actions to (batch, 1)."""
        minus = np.full((rows, 1), -1, np.float32)
        return self._through_clip(lambda actions: values(actions)[1](minus))

    def _clipped(self, outputs: Array) -> Array:
        return self.continuous.action(torch.from_numpy(outputs)).numpy()

    def _through_clip(self, at_actions: Steer) -> Steer:
        """Clipping would hide the gradient of an action at its limit, so it passes wherever it leads back inside."""
        if self.continuous.squashing == "tanh":
            return at_actions

        def steer(outputs: Array) -> Array:
            gradient = at_actions(actions := self._clipped(outputs))
            useful: Array = gradient * (gradient * (outputs - actions) <= 0)
            return useful

        return steer
