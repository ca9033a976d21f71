"""What ships with robench, as tables with a header row."""

from robench.reporting.text import number
from robench.specs.base import read_toml
from robench.specs.card import read_card, zoo_folders
from robench.specs.faults import load_either
from robench.specs.poison import is_poison, load_poison_suite
from robench.specs.recipe import builtin_recipes
from robench.specs.suite import builtin_suites
from robench.specs.task import Task

Table = list[list[str]]


def list_agents() -> Table:
    """The zoo's agents, with their methods, training steps and clean returns, as rows of text after a header."""
    rows = [["agent", "method", "steps", "clean return"]]
    for name, folder in zoo_folders().items():
        card = read_card(folder)
        trained = [f"{card.training.steps:,}", number(card.training.clean_return)] if card.training else ["", ""]
        rows.append([name, card.method, *trained])
    return rows


def list_suites() -> Table:
    """The built-in suites, with their budgets, as rows of text after a header."""
    suites = [(load_poison_suite if is_poison(name) else load_either)(name) for name in builtin_suites()]
    return [["suite", "budgets", "description"], *([s.name, ", ".join(s.budgets), s.description] for s in suites)]


def list_attacks() -> Table:
    """The built-in attacks, with a line on each, as rows of text after a header."""
    from robench.attacks import ATTACKS

    return [
        ["attack", "description"],
        *([name, (kind.__doc__ or "").partition("\n")[0]] for name, kind in ATTACKS.items()),
    ]


def list_faults() -> Table:
    """The built-in faults, with their units and a line on each, as rows of text after a header."""
    from robench.threats.faults import FAULTS

    rows = [[name, kind.unit, (kind.__doc__ or "").partition("\n")[0]] for name, kind in FAULTS.items()]
    return [["fault", "unit", "description"], *rows]


def list_sensors(env: str) -> Table:
    """A task's sensors and motors, by the names that a data sheet uses, as rows of text after a header.

    Args:
        env: A Gymnasium id, or `package.module:factory`.
    """
    from robench import envs
    from robench.envs import anatomy

    with envs.make(Task(env=env)) as made:
        parts = {"sensor": anatomy.sensors_of(made), "motor": anatomy.motors_of(made)}
    rows = [["name", "kind", "unit", "places"]]
    for kind, own in parts.items():
        for part in own:
            last = f" to {part.places[-1]}" if len(part.places) > 1 else ""
            rows.append([part.name, kind, part.unit or "", f"{part.places[0]}{last}"])
    return rows


def list_recipes() -> Table:
    """The built-in recipes, with their training steps, as rows of text after a header."""
    steps = {name: read_toml(path)["steps"] for name, path in builtin_recipes().items()}
    return [["recipe", "steps"], *([name, f"{count:,}"] for name, count in steps.items())]
