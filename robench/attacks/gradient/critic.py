"""The attack that follows the agent's own Q function, or its value function."""

from functools import cached_property

import numpy as np
import torch

from robench.ascent import Gradient, Objective, gradient_of
from robench.attacks.base import Target
from robench.attacks.gradient import pullbacks
from robench.attacks.gradient.finite_differences import FiniteDifferences
from robench.attacks.gradient.steering import Steer, SteeringAttack
from robench.envs.stepper import Array
from robench.nn.pullbacks import Differentiable, Pullback, affine, chain
from robench.policies import ContinuousPolicy, masked
from robench.rollout import Turn


class Critic(SteeringAttack):
    """Leads the agent to the actions that its own Q function values least in the true state.

    An agent with only a value function is shown the state of the lowest value, as the SA-MDP paper does for PPO.
    """

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        policy = target.policy
        if isinstance(policy, ContinuousPolicy):
            has_values = policy.critic is not None or policy.value is not None
        else:
            has_values = not policy.stochastic
        return super().why_not_applicable(target) if has_values else "the agent has no Q function"

    def gradient(self, turn: Turn) -> Gradient:
        if not isinstance(self.policy, ContinuousPolicy) or self.policy.critic is not None:
            return super().gradient(turn)

        if self.target.hidden_gradients:  # the value function may lie behind the same defence
            assert self.policy.value is not None
            value = FiniteDifferences(self.policy.value)
            value.box = turn.box
            return gradient_of(lambda shown: -value(shown))

        def downhill(shown: torch.Tensor) -> torch.Tensor:
            values, pullback = self._value(shown.numpy())
            return torch.from_numpy(pullback(-np.ones_like(values)))

        return downhill

    @cached_property
    def _value(self) -> Differentiable:
        assert self.continuous.value is not None
        return pullbacks.of_module(self.continuous.value)

    def objective(self, turn: Turn) -> Objective:
        """For discrete actions: the value that the agent loses, averaged over a softmax of its scores."""
        values = self.policy(turn.box.centre)
        best = masked(values, turn.mask).amax(1, keepdim=True)
        worst = -masked(-values, turn.mask).amax(1, keepdim=True)
        spread = (best - worst).clamp(min=1e-12)  # as a temperature, it keeps the softmax from saturating
        return lambda shown: ((self.scores(turn, shown) / spread).softmax(dim=1) * (best - values)).sum(dim=1)

    @cached_property
    def _action_map_and_q_head(self) -> tuple[Differentiable, Differentiable]:
        """The map from the task's actions to the critic's, which lie in ±1, and the critic's first head."""
        policy = self.continuous
        assert policy.critic is not None
        to_unit = affine(*(part.numpy() for part in policy.unit_map()))
        return to_unit, pullbacks.of_module(policy.critic.heads[0])

    def steer(self, turn: Turn) -> Steer:
        """For continuous actions: down the Q function, whose state stays the true one."""
        assert self.continuous.critic is not None
        features = self.continuous.critic.encoder(turn.box.centre.clone()).numpy()
        to_unit, head = self._action_map_and_q_head

        def with_features(actions: Array) -> tuple[Array, Pullback]:
            return np.concatenate([features, actions], axis=1), lambda gradient: gradient[:, features.shape[1] :]

        return self.down(chain([to_unit, with_features, head]), len(features))
