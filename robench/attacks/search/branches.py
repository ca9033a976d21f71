"""The copies of the simulator that a sweep has under way."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from torch import Tensor

from robench.envs.stepper import Array


class Lead(IntEnum):
    """What a branch pushes the action along, beside its own random deviation. Higher values number the directors."""

    NOTHING = 0
    GUIDE = 1  # the guiding episode's push, in its nearest state
    OWN_WORST = 2  # the push of its seed's worst episode, at this time
    EXACT = 3  # no push: it repeats its seed's worst episode bit for bit
    RANDOM_POINT = 4  # no push: it holds a random perturbation, which needs no gradient
    REST = 5  # no push, so that a budget of moves is saved for later
    DIRECTOR = 6


@dataclass
class Branches:
    """Every field has one entry for each branch."""

    rows: Array  # of the stepper
    seeds: Array  # places in the search's list of seeds
    nodes: Array  # places in the tree's latest level
    totals: Array
    observations: Array
    leads: Array
    deviations: Array
    strengths: Array  # the share of eps that is used
    points: Array  # for RANDOM_POINT, in ±1
    masks: Tensor | None
    memory: Tensor | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Array) -> "Branches":
        """Copies of some branches."""
        fields: dict[str, Any] = {name: None if value is None else value[chosen] for name, value in vars(self).items()}
        return Branches(**fields)

    def flat_observations(self) -> Array:
        return np.reshape(self.observations, (len(self), -1))
