"""Noticing that MuJoCo has diverged. It then resets itself and goes on, so its steps look like any others."""

import sys
from typing import Any

from robench.envs.wrappers import Env


def simulators(env: Env) -> list[Any]:
    """List the `MjData` that the task holds, whatever it calls the attribute."""
    mujoco = sys.modules.get("mujoco")
    held = vars(env.unwrapped).values()
    return [value for value in held if mujoco and isinstance(value, mujoco.MjData)]


class Watch:
    """Reads the warnings of some MuJoCo simulators."""

    def __init__(self, simulators: list[Any]) -> None:
        self._simulators = simulators  # the counters are views into them
        self._counters = [data.warning.number[_bad_states()] for data in simulators]

    @classmethod
    def over(cls, env: Env) -> "Watch":
        """Watch every simulator that the task holds."""
        return cls(simulators(env))

    def diverged(self) -> bool:
        """Tell whether a simulator has diverged since the last call."""
        raised = [counters for counters in self._counters if any(counters.tolist())]
        for counters in raised:
            counters[:] = 0
        return bool(raised)


def _bad_states() -> slice:
    """Locate the warnings of a bad position, velocity and acceleration."""
    import mujoco

    return slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)
