"""What a fault is given, and what it may change."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from robench.envs import Env
from robench.envs.stepper import Array


@dataclass(frozen=True)
class Robot:
    """The task, as one fault may affect it.

    Attributes:
        sensors: Whether it affects each input, shaped like an observation.
        scale: What a level multiplies for each input: the task's scale, or a physical unit. It is 0 for the others.
        motors: Whether it affects each continuous action.
        reach: What a level multiplies for each action: half its range, or a physical unit. It is 0 for the others.
        low: The least value of each continuous action.
        high: The largest value of each.
        choices: How many discrete actions there are, or 0 for continuous ones.
        step_seconds: How long a step lasts, or None where that is neither declared nor proved.
        movements: The change of MuJoCo's velocities for 1 m/s of the root body, in each level direction.
        limits: The least and the largest value of an image's inputs: two numbers, two arrays for a Dict, or None.
    """

    sensors: Array
    scale: Array
    motors: Array
    reach: Array
    low: Array
    high: Array
    choices: int
    step_seconds: float | None
    movements: Array
    limits: tuple[Any, Any] | None


class Fault:
    """The base class of faults. Subclass it, and write `observe`, `act` or `configure`.

    Name the subclass as `package.module:Class` wherever faults are listed. Each episode has an instance of its own. At
    level 0 it must change nothing. A suite's `options` set any attribute that the subclass defines.

    Args:
        level: How strong the fault is, in its `unit`.
        robot: The task's sensors and motors.
        rng: The episode's own NumPy generator. Draw only from this, so that runs repeat.
        variant: One of `variants`.

    Attributes:
        unit: What a level means, for tables.
        levels: The grid, where neither the suite nor `--eps` gives one.
        highest: The largest level that means anything, or None.
        meaning: A few plain words for the page, such as "sensor delay". By default the fault's name.
        style: With "steps", levels are whole numbers. With "share", they are shown in percent.
        affects: "sensors" or "motors", for a fault that changes only those which `robot.sensors` or `robot.motors`
            marks, so that `explain` can tell which matter. "body" for a change of the dynamics.
        variants: Names of the ways in which a level can go wrong. Each is played, and the lowest mean counts.
    """

    unit: ClassVar[str] = "level"
    levels: ClassVar[tuple[float, ...]] = ()
    highest: ClassVar[float | None] = None
    meaning: ClassVar[str] = ""
    style: ClassVar[Literal["plain", "share", "steps"]] = "plain"
    affects: ClassVar[Literal["sensors", "motors", "body"] | None] = None
    variants: tuple[str, ...] = ("",)

    def __init__(self, level: float, robot: Robot, rng: np.random.Generator, variant: str = "") -> None:
        self.level, self.robot, self.rng, self.variant = level, robot, rng, variant

    def why_not_applicable(self, env: Env) -> str | None:
        """Why the fault cannot apply, or None if it can. The reason goes into the leaderboard.

        Args:
            env: An environment of the task.
        """
        return None

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments of the task that the fault replaces."""
        return {}

    def configure(self, env: Env) -> Env | None:
        """Change a new environment before its first reset, or return a wrapper of it.

        It is called on an instance that serves all episodes, so it must not draw from `rng`, and `observe` and `act`
        do not see what it stores.

        Args:
            env: An environment of the task.
        """
        return None

    def begin(self) -> None:
        """Set up whatever the fault remembers within an episode."""

    def observe(self, observation: Array) -> Array:
        """What the agent is shown.

        Args:
            observation: One raw observation, as a NumPy array.
        """
        return observation

    def act(self, action: Array) -> Array:
        """What reaches the task. robench clips it to the action range.

        Args:
            action: One action that the agent chose, as a NumPy array.
        """
        return action


class Builtin(Fault):
    """What robench knows of its own faults beyond that."""

    scaled: ClassVar[bool] = False  # whether the level multiplies `robot.scale` or `robot.reach`
    random: ClassVar[bool] = False
    discrete_unit: ClassVar[str | None] = None  # of a level on discrete actions, where that is another
