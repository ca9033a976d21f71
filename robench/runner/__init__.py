"""Playing cells as keyed jobs, which are done once, in local processes or on a cluster."""

from robench.runner.cells import Adversary, Cell
from robench.runner.episodes import Episodes
from robench.runner.evaluation import evaluate
from robench.runner.plan import Plan, Workspace, workers_for
from robench.runner.subject import Subject

__all__ = ["Adversary", "Cell", "Episodes", "Plan", "Subject", "Workspace", "evaluate", "workers_for"]
