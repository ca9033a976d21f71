"""The CI gate: is a run worse than its baseline?"""

from robench.gate.compare import compare
from robench.gate.verdict import Stop, Tolerances, Verdict

__all__ = ["Stop", "Tolerances", "Verdict", "compare"]
