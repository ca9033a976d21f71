"""Attacks on an agent's observations. Subclass `Attack` or `GradientAttack` to write your own."""

from robench.attacks.base import Attack, GradientAttack, Stage, Target
from robench.attacks.gradient.critic import Critic
from robench.attacks.gradient.divergence import Action, CrossEntropy, Margin
from robench.attacks.learned.learned_attacks import Director, Learned
from robench.attacks.noise import Random
from robench.attacks.registry import ATTACKS, find
from robench.attacks.sarsa import Sarsa, SarsaAction
from robench.attacks.search.attack import Search
from robench.attacks.search.lookahead import Lookahead
from robench.threats import Turn

__all__ = [
    "ATTACKS",
    "Action",
    "Attack",
    "Critic",
    "CrossEntropy",
    "Director",
    "GradientAttack",
    "Learned",
    "Lookahead",
    "Margin",
    "Random",
    "Sarsa",
    "SarsaAction",
    "Search",
    "Stage",
    "Target",
    "Turn",
    "find",
]
