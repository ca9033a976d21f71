"""Attacks on an agent's observations, by name."""

from robench import plugins
from robench.attacks.base import Attack, GradientAttack, Stage, Target
from robench.attacks.battery import Director, Learned
from robench.attacks.critic import Critic
from robench.attacks.divergence import Action, CrossEntropy, Margin
from robench.attacks.lookahead import Lookahead
from robench.attacks.noise import Random
from robench.attacks.sarsa import Sarsa, SarsaAction
from robench.errors import InputError, unknown
from robench.rollout import Turn

__all__ = ["ATTACKS", "Attack", "GradientAttack", "Stage", "Target", "Turn", "find"]

ATTACKS: dict[str, type[Attack]] = {
    "random": Random,
    "critic": Critic,
    "action": Action,
    "sarsa": Sarsa,
    "sarsa_action": SarsaAction,
    "pgd": CrossEntropy,
    "margin": Margin,
    "director": Director,
    "lookahead": Lookahead,
    "learned": Learned,
}


def find(name: str) -> type[Attack]:
    """The attack called `name` in `ATTACKS`, or a user's own as `package.module:Class`."""
    if name in ATTACKS:
        return ATTACKS[name]
    if not plugins.is_reference(name):
        raise InputError(f"{unknown('attack', name, ATTACKS)}, or give package.module:Class")
    attack = plugins.resolve(name)
    if not (isinstance(attack, type) and issubclass(attack, Attack)):
        raise InputError(f"{name} is no attack; make it a subclass of robench.attacks.Attack")
    return attack
