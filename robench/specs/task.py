"""A task: the environment an agent acts in, and the units its threat is measured in."""

from typing import Any, Literal

from robench.specs.base import Count, Positive, Spec, Weight


class Wrapper(Spec):
    """A change to the observations that an agent was trained with; see `robench.envs.wrappers`."""

    kind: Literal["time_feature", "frame_stack", "channels_first", "sb3_atari"]
    frames: Count | None = None
    fill: tuple[float, ...] | None = None  # what a frame stack shows for the time before the reset; zeros if absent


class Task(Spec):
    """A Gymnasium id or a `package.module:factory`, its keyword arguments, and wrappers from the inside out."""

    env: str
    args: dict[str, Any] = {}
    wrappers: tuple[Wrapper, ...] = ()

    def __str__(self) -> str:
        """The task in words. Two tasks pose the same problem when these are equal."""
        details = [f"{key}={value}" for key, value in sorted(self.args.items())]
        details += [f"{wrapper.kind} {wrapper.frames or ''}".strip() for wrapper in self.wrappers]
        return f"{self.env} ({', '.join(details)})" if details else self.env


class Scale(Spec):
    """What eps multiplies for each observation coordinate (or one number for all), and the unit of each action."""

    state: tuple[Weight, ...]
    action: tuple[Positive, ...] | None = None
