"""The CI gate: is a run worse than its baseline?"""

from robench.gate.comparable import (
    pair_agents,
    require_same_behaviour,
    require_same_code,
    require_same_task,
    simulator_changes,
)
from robench.gate.compare import compare
from robench.gate.floors import check_floors
from robench.gate.verdict import Effort, Finding, Stop, Tolerances, Verdict

__all__ = [
    "Effort",
    "Finding",
    "Stop",
    "Tolerances",
    "Verdict",
    "check_floors",
    "compare",
    "pair_agents",
    "require_same_behaviour",
    "require_same_code",
    "require_same_task",
    "simulator_changes",
]
