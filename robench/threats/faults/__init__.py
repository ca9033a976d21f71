"""Faults of real hardware: in sensors, in motors and in dynamics."""

from robench.threats.faults.base import Fault, Robot
from robench.threats.faults.chosen import Chosen, Reach
from robench.threats.faults.model import Faults, Mover
from robench.threats.faults.registry import FAULTS, find_fault
from robench.threats.faults.stack import Installed, Stack

__all__ = ["FAULTS", "Chosen", "Fault", "Faults", "Installed", "Mover", "Reach", "Robot", "Stack", "find_fault"]
