"""How robust is a reinforcement-learning agent? Attacks from one side, certificates from the other.

Names are imported on first use, so that importing robench (as every pytest run does) costs nothing. A new public name
gets an entry in `_NAMES`, and an import below it for type checkers. A test holds the two together.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.5.0"

# The public names, by the module that defines them.
_NAMES = {
    "api.agents": ["import_agent", "load_agent", "train"],
    "api.checking": ["check"],
    "api.description": ["Description", "describe"],
    "api.explaining": ["Explanations", "explain"],
    "api.film": ["replay"],
    "api.listing": ["list_agents", "list_attacks", "list_faults", "list_recipes", "list_sensors", "list_suites"],
    "api.measure": ["certify", "run"],
    "api.papers": ["experiment", "rank"],
    "api.results": ["Results", "report"],
    "api.tolerating": ["Tolerances", "tolerance"],
    "api.witnesses": ["Checked", "Verification", "verify", "witness"],
    "attacks": ["Attack", "GradientAttack", "Stage", "Target"],
    "bounds": ["output_bounds"],
    "errors": ["InputError", "NotComparableError", "RobenchError", "RunError", "UnsupportedNetworkError"],
    "gate.verdict": ["Finding", "Verdict"],
    "importers": ["Named"],
    "nn.networks": ["Normalise"],
    "policies": ["ContinuousPolicy", "Critic", "DiscretePolicy", "Policy"],
    "policies.defences": ["Surrogate", "defend"],
    "specs.facts": ["Fact", "PolicyFacts", "TaskFacts"],
    "storage.explanations": ["Explanation"],
    "storage.tolerances": ["Tolerance"],
    "storage.witnesses": ["Witness"],
    "threats": ["Box", "Turn"],
    "threats.faults": ["Chosen", "Fault", "Reach", "Robot"],
}

if TYPE_CHECKING:
    from robench.api.agents import import_agent as import_agent
    from robench.api.agents import load_agent as load_agent
    from robench.api.agents import train as train
    from robench.api.checking import check as check
    from robench.api.description import Description as Description
    from robench.api.description import describe as describe
    from robench.api.explaining import Explanations as Explanations
    from robench.api.explaining import explain as explain
    from robench.api.film import replay as replay
    from robench.api.listing import list_agents as list_agents
    from robench.api.listing import list_attacks as list_attacks
    from robench.api.listing import list_faults as list_faults
    from robench.api.listing import list_recipes as list_recipes
    from robench.api.listing import list_sensors as list_sensors
    from robench.api.listing import list_suites as list_suites
    from robench.api.measure import certify as certify
    from robench.api.measure import run as run
    from robench.api.papers import experiment as experiment
    from robench.api.papers import rank as rank
    from robench.api.results import Results as Results
    from robench.api.results import report as report
    from robench.api.tolerating import Tolerances as Tolerances
    from robench.api.tolerating import tolerance as tolerance
    from robench.api.witnesses import Checked as Checked
    from robench.api.witnesses import Verification as Verification
    from robench.api.witnesses import verify as verify
    from robench.api.witnesses import witness as witness
    from robench.attacks import Attack as Attack
    from robench.attacks import GradientAttack as GradientAttack
    from robench.attacks import Stage as Stage
    from robench.attacks import Target as Target
    from robench.bounds import output_bounds as output_bounds
    from robench.errors import InputError as InputError
    from robench.errors import NotComparableError as NotComparableError
    from robench.errors import RobenchError as RobenchError
    from robench.errors import RunError as RunError
    from robench.errors import UnsupportedNetworkError as UnsupportedNetworkError
    from robench.gate.verdict import Finding as Finding
    from robench.gate.verdict import Verdict as Verdict
    from robench.importers import Named as Named
    from robench.nn.networks import Normalise as Normalise
    from robench.policies import ContinuousPolicy as ContinuousPolicy
    from robench.policies import Critic as Critic
    from robench.policies import DiscretePolicy as DiscretePolicy
    from robench.policies import Policy as Policy
    from robench.policies.defences import Surrogate as Surrogate
    from robench.policies.defences import defend as defend
    from robench.specs.facts import Fact as Fact
    from robench.specs.facts import PolicyFacts as PolicyFacts
    from robench.specs.facts import TaskFacts as TaskFacts
    from robench.storage.explanations import Explanation as Explanation
    from robench.storage.tolerances import Tolerance as Tolerance
    from robench.storage.witnesses import Witness as Witness
    from robench.threats import Box as Box
    from robench.threats import Turn as Turn
    from robench.threats.faults import Chosen as Chosen
    from robench.threats.faults import Fault as Fault
    from robench.threats.faults import Reach as Reach
    from robench.threats.faults import Robot as Robot
else:
    __all__ = sorted(name for names in _NAMES.values() for name in names)

    def __getattr__(name):
        for module, names in _NAMES.items():
            if name in names:
                return getattr(import_module(f"robench.{module}"), name)
        raise AttributeError(f"module 'robench' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
