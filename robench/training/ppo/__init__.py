"""PPO, with SA-PPO, ATLA, RADIAL and robench's own defences as parts, and the base classes for parts of your own."""

from robench.training.ppo.parts import Adversary, Minibatch, Regulariser, View
from robench.training.ppo.trainer import PPO

__all__ = ["PPO", "Adversary", "Minibatch", "Regulariser", "View"]
