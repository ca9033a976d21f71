"""The attack that follows the agent's own Q function."""

from functools import cached_property

import numpy as np

from robench.ascent import Objective
from robench.attacks.base import Target
from robench.attacks.gradient import pullbacks
from robench.attacks.gradient.pullbacks import Array, Differentiable, Pullback
from robench.attacks.gradient.steering import Steer, SteeringAttack
from robench.policies import ContinuousPolicy, masked
from robench.rollout import Turn


class Critic(SteeringAttack):
    """Leads the agent to the actions that its own Q function values least in the true state."""

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        policy = target.policy
        has_values = policy.critic is not None if isinstance(policy, ContinuousPolicy) else not policy.stochastic
        return super().why_not_applicable(target) if has_values else "the agent has no Q function"

    def objective(self, turn: Turn) -> Objective:
        values = self.policy(turn.box.centre)
        best, worst = masked(values, turn.mask).amax(1, keepdim=True), -masked(-values, turn.mask).amax(1, keepdim=True)
        spread = (best - worst).clamp(min=1e-12)  # as a temperature, it keeps the softmax from saturating
        return lambda shown: ((self.scores(turn, shown) / spread).softmax(dim=1) * (best - values)).sum(dim=1)

    @cached_property
    def _parts(self) -> tuple[Differentiable, Differentiable]:
        policy = self.continuous
        assert policy.critic is not None
        to_unit = pullbacks.affine(*(part.numpy() for part in policy.unit_map()))
        return to_unit, pullbacks.of_module(policy.critic.heads[0])

    def steer(self, turn: Turn) -> Steer:
        assert self.continuous.critic is not None
        features, (to_unit, head) = self.continuous.critic.encoder(turn.box.centre.clone()).numpy(), self._parts

        def join(actions: Array) -> tuple[Array, Pullback]:
            return np.concatenate([features, actions], axis=1), lambda g: g[:, features.shape[1] :]

        return self.down(pullbacks.chain([to_unit, join, head]), len(features))
