"""Noticing that MuJoCo has diverged. It then resets itself and goes on, so its steps look like any others."""

import sys
from itertools import islice
from types import ModuleType
from typing import Any

from robench.envs.wrappers import Env

NESTING = 3  # as in self.robots[0].data
MOST_ENTRIES = 16


def simulators(env: Env) -> list[Any]:
    """List the `MjData` that the task holds: under any name, or else inside its own objects, as `self.robot.data`."""
    return _held(env, "MjData")


def model_of(env: Env) -> Any:
    """Find the task's `MjModel` in the same way. Of several, it is the one called `model`, or else None."""
    models = list({id(model): model for model in _held(env, "MjModel")}.values())
    named = [model for model in models if model is vars(env.unwrapped).get("model")]
    return models[0] if len(models) == 1 else next(iter(named), None)


def _held(env: Env, class_name: str) -> list[Any]:
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        return []
    held: list[Any] = [env.unwrapped]
    is_stock = type(env.unwrapped).__module__.startswith(("gymnasium.", "ale_py."))
    for _ in range(1 if is_stock else NESTING):
        held = [value for holder in held for value in _held_by(holder)]
        if found := [value for value in held if isinstance(value, getattr(mujoco, class_name))]:
            return found
    return []


def _held_by(holder: Any) -> list[Any]:
    """List the entries of a short container, or the attributes of an instance."""
    if isinstance(holder, type | ModuleType):
        return []
    if isinstance(holder, list | tuple):
        return list(holder[:MOST_ENTRIES])
    if isinstance(holder, dict):
        return list(islice(holder.values(), MOST_ENTRIES))
    return list(getattr(holder, "__dict__", {}).values())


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
