"""The attacks by name."""

from robench import plugins
from robench.attacks.base import Attack
from robench.attacks.gradient.critic import Critic
from robench.attacks.gradient.divergence import Action, CrossEntropy, Margin
from robench.attacks.learned.learned_attacks import Director, Learned
from robench.attacks.noise import Random
from robench.attacks.sarsa import Sarsa, SarsaAction
from robench.attacks.search.attack import Search
from robench.attacks.search.lookahead import Lookahead
from robench.errors import InputError, unknown
from robench.specs.faced import RowName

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
    "search": Search,
}


def find(name: str) -> type[Attack]:
    """The class of an attack. `robench.attacks.ATTACKS` maps the built-in names to theirs.

    Args:
        name: A built-in name, or a user's own as `package.module:Class`.
    """
    name = RowName.parse(name).attack
    if name in ATTACKS:
        return ATTACKS[name]
    if not plugins.is_reference(name):
        raise InputError(f"{unknown('attack', name, ATTACKS)}, or give package.module:Class")
    attack = plugins.resolve(name)
    if not (isinstance(attack, type) and issubclass(attack, Attack)):
        raise InputError(f"{name} is no attack; make it a subclass of robench.attacks.Attack")
    return attack
