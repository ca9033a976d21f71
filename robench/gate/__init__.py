"""The CI gate: is a run worse than its baseline?"""

from robench.gate.comparable import pair_agents, require_same_behaviour, require_same_task
from robench.gate.compare import check_floors, compare
from robench.gate.verdict import Finding, Tolerances, Verdict

__all__ = [
    "Finding",
    "Tolerances",
    "Verdict",
    "check_floors",
    "compare",
    "pair_agents",
    "require_same_behaviour",
    "require_same_task",
]
