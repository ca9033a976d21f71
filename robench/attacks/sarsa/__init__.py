"""The Robust SARSA attacks and their critics."""

from robench.attacks.sarsa.attack import Sarsa, SarsaAction

__all__ = ["Sarsa", "SarsaAction"]
