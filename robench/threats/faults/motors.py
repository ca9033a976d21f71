"""Faults of motors that no adversary steers."""

from collections import deque

import numpy as np

from robench.envs import Env
from robench.envs.stepper import Array
from robench.threats.faults.base import Fault
from robench.threats.faults.sensors import MAX_DELAY

HALF_RANGE = "share of the action's half-range"


class ActionNoise(Fault):
    """Gaussian noise on each action. A discrete action is replaced by a random one, with the level as its chance."""

    unit, levels, meaning, style = HALF_RANGE, (0.05, 0.1, 0.2), "motor noise", "share"
    affects, scaled, random, discrete_unit = "motors", True, True, "probability"

    def act(self, action: Array) -> Array:
        if self.robot.choices:
            replaced, other = self.rng.random() < self.level, self.rng.integers(self.robot.choices)
            return np.asarray(other if replaced else action)
        noise = self.rng.standard_normal(action.shape, dtype=np.float32)
        return np.asarray(action + self.level * self.robot.reach * noise)


class ActionDelay(Fault):
    """Actions arrive that many steps late. Until then, the middle of the action range is sent."""

    unit, levels, meaning, style, highest = "steps", (1, 2, 4), "motor delay", "steps", MAX_DELAY
    affects = "motors"

    def begin(self) -> None:
        robot = self.robot
        if robot.choices:
            middle = np.asarray((robot.choices - 1) // 2)
        else:
            bounded = np.isfinite(robot.low) & np.isfinite(robot.high)
            middle = (np.where(bounded, robot.low, 0) + np.where(bounded, robot.high, 0)) / 2
        self._on_the_way = deque([middle] * round(self.level))

    def act(self, action: Array) -> Array:
        self._on_the_way.append(action)
        late = self._on_the_way.popleft()
        return late if self.robot.choices else np.where(self.robot.motors, late, action)


class WeakMotors(Fault):
    """Each action loses this share of its size."""

    unit, levels, meaning, style, highest = "share lost", (0.1, 0.2, 0.4), "motor strength lost", "share", 1
    affects = "motors"

    def why_not_applicable(self, env: Env) -> str | None:
        return "a discrete action has no strength to lose" if self.robot.choices else None

    def act(self, action: Array) -> Array:
        return np.where(self.robot.motors, action * (1 - self.level), action)
