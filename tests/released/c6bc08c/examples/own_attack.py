"""Two attacks of your own: robench run --attack own_attack:Bias --attack own_attack:Freeze"""

from torch import Tensor

from robench.ascent import Objective
from robench.attacks import Attack, GradientAttack, Turn


class Bias(Attack):
    """Every sensor reads as high as it may."""

    def perturb(self, turn: Turn) -> Tensor:
        return turn.box.upper


class Freeze(GradientAttack):
    """Draws the actions towards zero."""

    steps = 20

    def objective(self, turn: Turn) -> Objective:
        return lambda shown: -self.policy(shown).square().sum(dim=1)
