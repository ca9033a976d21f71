"""A task: the environment an agent acts in, and the units its threat is measured in."""

from typing import Any, Literal

from robench.specs.base import Count, Positive, Spec, Weight


class Wrapper(Spec):
    """A change to the observations that an agent was trained with; see `robench.envs.wrappers`."""

    kind: Literal["time_feature", "frame_stack", "channels_first", "sb3_atari"]
    frames: Count | None = None


class Task(Spec):
    """A Gymnasium id or a `package.module:factory`, its keyword arguments, and wrappers from the inside out."""

    env: str
    args: dict[str, Any] = {}
    wrappers: tuple[Wrapper, ...] = ()


class Scale(Spec):
    """What eps multiplies for each observation coordinate (or one number for all), and the unit of each action."""

    state: tuple[Weight, ...]
    action: tuple[Positive, ...] | None = None
