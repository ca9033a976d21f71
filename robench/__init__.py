"""How robust is a reinforcement-learning agent? Attacks from one side, certificates from the other.

Names are imported on first use, so that importing robench (as every pytest run does) costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robench.moved import keep_old_paths

__version__ = "0.2.0"
keep_old_paths()

if TYPE_CHECKING:
    from robench.api.agents import import_agent, load_agent, train
    from robench.api.checking import check
    from robench.api.explaining import explain
    from robench.api.film import replay
    from robench.api.listing import list_agents, list_attacks, list_faults, list_recipes, list_sensors, list_suites
    from robench.api.measure import certify, run
    from robench.api.results import Results, report
    from robench.api.tolerating import tolerance
    from robench.api.witnesses import verify, witness
    from robench.bounds import output_bounds
    from robench.errors import InputError, NotComparableError, RobenchError, RunError, UnsupportedNetworkError
    from robench.gate import Verdict
    from robench.importers import Named
    from robench.policies import ContinuousPolicy, Critic, DiscretePolicy, Policy
    from robench.threats.faults import Fault

_HOMES = {
    "api.agents": ["import_agent", "load_agent", "train"],
    "api.checking": ["check"],
    "api.film": ["replay"],
    "api.listing": ["list_agents", "list_attacks", "list_faults", "list_recipes", "list_sensors", "list_suites"],
    "api.explaining": ["explain"],
    "api.tolerating": ["tolerance"],
    "threats.faults": ["Fault"],
    "api.measure": ["certify", "run"],
    "api.results": ["Results", "report"],
    "api.witnesses": ["verify", "witness"],
    "bounds": ["output_bounds"],
    "errors": ["InputError", "NotComparableError", "RobenchError", "RunError", "UnsupportedNetworkError"],
    "gate": ["Verdict"],
    "importers": ["Named"],
    "policies": ["ContinuousPolicy", "Critic", "DiscretePolicy", "Policy"],
}
__all__ = [
    "ContinuousPolicy", "Critic", "DiscretePolicy", "Fault", "InputError", "Named", "NotComparableError", "Policy",
    "Results", "RobenchError", "RunError", "UnsupportedNetworkError", "Verdict", "certify", "check", "explain",
    "import_agent", "list_agents", "list_attacks", "list_faults", "list_recipes", "list_sensors", "list_suites",
    "load_agent", "output_bounds", "replay", "report", "run", "tolerance", "train", "verify", "witness",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"robench.{home}"), name)
    raise AttributeError(f"module 'robench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
