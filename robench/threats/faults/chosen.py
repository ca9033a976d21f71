"""Faults in which an adversary chooses a move at each step. Each holds the moves to its budget.

A move is the change itself, in raw units, so that one which is allowed at a level is allowed at every higher one.
"""

import math
from enum import Enum, auto
from typing import ClassVar

import numpy as np

from robench.envs import Env
from robench.envs.stepper import Array
from robench.specs.faults import TASK_SCALE
from robench.threats.faults.base import Builtin, Fault
from robench.threats.faults.dynamics import NO_MUJOCO
from robench.threats.faults.motors import HALF_RANGE

MAX_SEARCHED_INPUTS = 4096
ROUNDING = 1e-9


class Reach(Enum):
    """What a move changes."""

    SENSORS = auto()
    OFFSET = auto()  # the sensors too, but the first step's move holds for the whole episode
    MOTORS = auto()
    BODY = auto()


class Chosen(Builtin):
    reaches: ClassVar[Reach]
    at_random = False  # whether the moves are random ones of full size, in place of the search's

    def begin(self) -> None:
        self.limits = self._limits().astype(np.float32).ravel()  # of each entry of a move
        self.move = np.zeros_like(self.limits)
        self._steps = self._moves = 0

    def _limits(self) -> Array:
        raise NotImplementedError

    def why_not_applicable(self, env: Env) -> str | None:
        if self.robot.sensors.size > MAX_SEARCHED_INPUTS:
            return f"the search needs observations of at most {MAX_SEARCHED_INPUTS} values"
        return None

    @property
    def savings(self) -> float:
        """How many moves it may make now, one after the other."""
        return math.inf

    def _share_of_steps(self) -> float:
        """The savings if no more than `level` of the steps so far may have a move."""
        return self.level * (self._steps + 1) - self._moves + ROUNDING

    def _random_move(self) -> Array:
        raise NotImplementedError

    def _within_budget(self, move: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(move, -self.limits), self.limits))

    def choose(self, move: Array) -> Array:
        """Take this step's move, and return as much of it as the budget allows."""
        if self.at_random:
            move = self._random_move()
        self.move = self._within_budget(move) if self.savings >= 1 else np.zeros_like(move)
        self._steps, self._moves = self._steps + 1, self._moves + bool(self.move.any())
        return self.move


class Error(Chosen):
    """The worst error within the level on each sensor, anew at every step: the observation attack."""

    unit, levels, meaning = TASK_SCALE, (0.025, 0.05, 0.1), "worst sensor error"
    affects, scaled, reaches = "sensors", True, Reach.SENSORS

    def _limits(self) -> Array:
        return np.asarray(self.level * self.robot.scale)

    def observe(self, observation: Array) -> Array:
        return np.asarray(observation + self.move.reshape(observation.shape))


class Bias(Error):
    """The worst offset of the sensors that is constant over the episode."""

    meaning, reaches = "worst sensor offset", Reach.OFFSET

    def _within_budget(self, move: Array) -> Array:
        return self.move if self._steps else super()._within_budget(move)


class Sparse(Error):
    """The observation attack, on at most this share of the steps so far. Its `size` is by default the task's eps."""

    unit, levels, meaning, style, highest = "share of steps", (0.05, 0.2, 0.5), "steps under attack", "share", 1
    scaled = False
    size = 0.0

    def _limits(self) -> Array:
        return np.asarray(self.size * self.robot.scale)

    @property
    def savings(self) -> float:
        return self._share_of_steps()


class ActionAttack(Chosen):
    """The worst error within the level on each action. A discrete action is replaced, on that share of the steps."""

    unit, levels, meaning, style = HALF_RANGE, (0.05, 0.1, 0.2), "worst motor error", "share"
    affects, scaled, reaches, discrete_unit = "motors", True, Reach.MOTORS, "share of steps"

    def _limits(self) -> Array:
        return np.ones(self.robot.choices) if self.robot.choices else np.asarray(self.level * self.robot.reach)

    @property
    def savings(self) -> float:
        return self._share_of_steps() if self.robot.choices else math.inf

    def act(self, action: Array) -> Array:
        if self.robot.choices:
            return np.asarray(self.move.argmax()) if self.move.any() else action
        return np.asarray(action + self.move)


class Push(Chosen):
    """Level kicks to the root body, at least `pause` seconds apart, at the worst times and in the worst directions."""

    unit, levels, meaning = "m/s", (0.1, 0.3, 1), "worst push"
    affects, reaches = "body", Reach.BODY
    pause = 2.0

    def begin(self) -> None:
        super().begin()
        self._pause_steps = max(1, round(self.pause / (self.robot.step_seconds or 1)))
        self._next_kick = 0

    def _limits(self) -> Array:
        return np.full(len(self.robot.movements), self.level)

    def why_not_applicable(self, env: Env) -> str | None:
        if not self.robot.movements.shape[1]:
            return NO_MUJOCO
        if not len(self.robot.movements):
            return "the root body cannot move"
        return super().why_not_applicable(env) if self.robot.step_seconds else "the task has no dt to time kicks by"

    @property
    def savings(self) -> float:
        return 1 - max(0, self._next_kick - self._steps) / self._pause_steps

    def _within_budget(self, move: Array) -> Array:
        if move.any():
            self._next_kick = self._steps + self._pause_steps
        speed = math.hypot(*move.tolist())
        return move if speed <= self.level else move * np.float32((1 - 1e-6) * self.level / speed)


class RandomPush(Push):
    """The counterpart of `push`: kicks of full size, at random times and in random directions."""

    meaning, at_random, random = "random pushes", True, True

    def _random_move(self) -> Array:
        """Once a kick is allowed, it comes after a quarter of the pause on average."""
        direction, now = self.rng.standard_normal(len(self.limits)), self.rng.random() < 4 / self._pause_steps
        return np.asarray(now * self.limits * direction / np.linalg.norm(direction), np.float32)


class RandomSparse(Sparse):
    """The counterpart of `sparse`: errors of full size and random signs, on random steps."""

    meaning, at_random, random = "steps with random errors", True, True

    def _random_move(self) -> Array:
        signs, now = self.rng.choice([-1, 1], len(self.limits)), self.rng.random() < 2 * self.level
        return np.asarray(now * self.limits * signs, np.float32)


COUNTERPARTS: dict[type[Fault], type[Fault]] = {Push: RandomPush, Sparse: RandomSparse}


def is_searched(kind: type[Fault]) -> bool:
    return issubclass(kind, Chosen) and not kind.at_random
