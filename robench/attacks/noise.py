"""The baseline that any real attack should beat."""

from torch import Tensor

from robench.attacks.base import Attack
from robench.rollout import Turn


class Random(Attack):
    """Uniform noise over the whole box."""

    def perturb(self, turn: Turn) -> Tensor:
        return turn.box.sample(turn.noise())
