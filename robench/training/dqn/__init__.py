"""SA-DQN."""

from robench.training.dqn.trainer import DQN

__all__ = ["DQN"]
