"""Measuring agents: from a run's settings, through jobs, to records."""

from robench.runner.measuring import Measured, certify, check_measurable, measure, play_episodes, prepare
from robench.runner.plan import Plan
from robench.runner.workspace import Workspace

__all__ = [
    "Measured",
    "Plan",
    "Workspace",
    "certify",
    "check_measurable",
    "measure",
    "play_episodes",
    "prepare",
]
