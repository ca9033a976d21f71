"""What the gradient attacks on continuous actions share.

Each gives only the gradient of its harm with respect to the policy's outputs, its `Steer`. The base class carries that
back through the policy to the observations, in NumPy, which is faster than autograd on small batches.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from robench.ascent import Gradient
from robench.attacks.base import GradientAttack
from robench.attacks.gradient import pullbacks
from robench.envs.stepper import Array
from robench.nn.pullbacks import ZERO, Differentiable
from robench.policies import ContinuousPolicy, is_unmodified
from robench.rollout import Turn

# From the policy's outputs (batch, actions) to the gradient of the harm with respect to them.
Steer = Callable[[Array], Array]


class SteeringAttack(GradientAttack):
    """Follows `steer` on a continuous policy, and `objective` on any other."""

    def steer(self, turn: Turn) -> Steer:
        """Which way the attack wants the policy's outputs to move in this turn."""
        raise NotImplementedError

    @property
    def continuous(self) -> ContinuousPolicy:
        """The policy, typed as a continuous one."""
        assert isinstance(self.policy, ContinuousPolicy)
        return self.policy

    @cached_property
    def _differentiable_policy(self) -> Differentiable:
        return pullbacks.of_policy(self.continuous)

    def gradient(self, turn: Turn) -> Gradient:
        if not isinstance(self.policy, ContinuousPolicy):
            return super().gradient(turn)
        steer = self.steer(turn)

        def gradient_at(shown: torch.Tensor) -> torch.Tensor:
            outputs, pullback = self._differentiable_policy(shown.numpy())
            return torch.from_numpy(pullback(steer(outputs)))

        return gradient_at

    def away_from_clean(self, turn: Turn, weights: Array | None = None) -> Steer:
        """Steer up the squared distance between the action and the clean one, both after any clipping.

        `weights` has one for each action coordinate. Without them, the distance is the mean over the coordinates, in
        units of the action scale.
        """
        outputs, _ = self._differentiable_policy(turn.box.centre.numpy())
        clean = self._clipped(outputs)
        factor = self._mean_weights if weights is None else weights
        origin = clean + 1e-4 * np.sign(outputs - clean)  # an action stuck at its limit is drawn gently inwards
        return self._through_clip(lambda actions: (actions - origin) * factor)

    def down(self, values: Differentiable, rows: int) -> Steer:
        """Steer down `values`, a function from a batch of `rows` actions to their values (rows, 1)."""
        minus_ones = np.full((rows, 1), -1, np.float32)

        def downhill(actions: Array) -> Array:
            _, pullback = values(actions)
            return pullback(minus_ones)

        return self._through_clip(downhill)

    @cached_property
    def _mean_weights(self) -> Array:
        assert self.target.action_scale is not None
        return np.asarray(2 / (self.policy.actions * self.target.action_scale.numpy() ** 2))

    @cached_property
    def _clipped(self) -> Callable[[Array], Array]:
        """The function from the policy's outputs to its actions."""
        policy = self.continuous
        if not is_unmodified(policy):
            return lambda outputs: policy.action(torch.from_numpy(outputs)).numpy()
        if policy.squashing == "tanh":
            return lambda outputs: outputs
        low = policy.low.numpy()
        high = policy.high.numpy()
        return lambda outputs: np.minimum(np.maximum(outputs, low), high)

    def _through_clip(self, at_actions: Steer) -> Steer:
        """Turn a gradient at the clipped actions into one at the policy's outputs.

        The true gradient of a clipped action is zero, which would stall the attack. Here it is zero only where it
        points further out of the action's range.
        """
        if self.continuous.squashing == "tanh":
            return at_actions

        def steer(outputs: Array) -> Array:
            actions = self._clipped(outputs)
            gradient, overshoot = at_actions(actions), outputs - actions
            useful: Array = gradient * (gradient * overshoot <= ZERO)
            return useful

        return steer
