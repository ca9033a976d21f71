"""SA-DDPG."""

from robench.training.ddpg.trainer import DDPG

__all__ = ["DDPG"]
