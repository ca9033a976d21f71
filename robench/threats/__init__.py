"""What may be done to an agent. Attacks and certificates get the very same threat."""

from robench.threats.model import Disturbance, Episode, PlayableThreat, Situation, ThreatModel, Way
from robench.threats.observation import Perturber, Threat, Turn
from robench.threats.sets import Ball, Box, per_row

__all__ = [
    "Ball",
    "Box",
    "Disturbance",
    "Episode",
    "Perturber",
    "PlayableThreat",
    "Situation",
    "Threat",
    "ThreatModel",
    "Turn",
    "Way",
    "per_row",
]
