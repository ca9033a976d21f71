"""Attacks that push the policy's outputs away from the clean ones, and need no critic."""

from torch.nn import functional as F

from robench.ascent import Objective
from robench.attacks.base import Target
from robench.attacks.steering import Steer, SteeringAttack
from robench.policies import DiscretePolicy
from robench.rollout import Turn


class Action(SteeringAttack):
    """Moves the action as far as it can from the clean one."""

    def steer(self, turn: Turn) -> Steer:
        return self.away_from_clean(turn)

    def objective(self, turn: Turn) -> Objective:
        clean = self.policy(turn.box.centre)
        return lambda shown: self.policy.divergence(self.policy(shown), clean)


class Margin(Action):
    """Discrete actions: PGD on the best other action's margin over the chosen one."""

    steps = 20
    step_size = 0.125  # 2.5 radii in all, so that any corner is in reach from any start
    start_within = 1.0

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        return super().obstacle(target) if isinstance(target.policy, DiscretePolicy) else "needs discrete actions"


class CrossEntropy(Margin):
    """Discrete actions: PGD on the cross-entropy of the chosen action."""

    def objective(self, turn: Turn) -> Objective:
        chosen = self.policy(turn.box.centre).argmax(dim=1)
        # In single precision a confident policy's softmax rounds to 1, and the chosen action's gradient to 0.
        return lambda shown: F.cross_entropy(self.policy(shown).double(), chosen, reduction="none")
