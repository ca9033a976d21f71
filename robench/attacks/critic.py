"""The attack that follows the agent's own Q function."""

from typing import Any

import torch
from torch import Tensor

from robench.ascent import Objective
from robench.attacks.base import GradientAttack, Target
from robench.policies import ContinuousPolicy
from robench.rollout import Turn


class _Clip(torch.autograd.Function):
    """A clamp that passes the gradient on wherever an ascent would lead back into the range."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, low: Tensor, high: Tensor) -> Tensor:
        clipped = outputs.clamp(low, high)
        ctx.excess = outputs - clipped
        return clipped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.masked_fill(gradient * ctx.excess > 0, 0), None, None


def reachable_action(policy: ContinuousPolicy, outputs: Tensor) -> Tensor:
    """`policy.action(outputs)`, with a gradient even where clipping would hide it from the attacker."""
    action: Tensor = _Clip.apply(outputs, policy.low, policy.high) if policy.squashing == "clip" else outputs
    return action


class Critic(GradientAttack):
    """Leads the agent to the actions that its own Q function values least in the true state."""

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        policy = target.policy
        has_values = policy.critic is not None if isinstance(policy, ContinuousPolicy) else not policy.stochastic
        return super().obstacle(target) if has_values else "the agent has no Q function"

    def objective(self, turn: Turn) -> Objective:
        policy = self.policy
        if not isinstance(policy, ContinuousPolicy):
            values = policy(turn.box.centre)
            best, worst = values.amax(dim=1, keepdim=True), values.amin(dim=1, keepdim=True)
            spread = (best - worst).clamp(min=1e-12)  # as a temperature, it keeps the softmax from saturating
            return lambda shown: ((policy(shown) / spread).softmax(dim=1) * (best - values)).sum(dim=1)
        critic = policy.critic
        assert critic is not None
        features = critic.encoder(turn.box.centre)
        return lambda shown: -critic(features, policy.to_unit(reachable_action(policy, policy(shown))))
