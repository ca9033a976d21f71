"""A fault of your own. Run it from this folder:

robench run --suite mujoco-faults --agent Hopper-v5/convex --attack own_fault:Backlash
"""

import numpy as np

import robench


class Backlash(robench.Fault):
    """Play in the gears: a motor does not follow until its command has moved by more than the level."""

    unit = "share of the action's half-range"
    levels = (0.05, 0.1, 0.2)
    meaning = "backlash"
    style = "share"

    def begin(self) -> None:
        self.position = np.zeros_like(self.robot.reach)

    def act(self, action: np.ndarray) -> np.ndarray:
        play = self.level * self.robot.reach
        self.position = self.position.clip(action - play, action + play)
        return self.position
