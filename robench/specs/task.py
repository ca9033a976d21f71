"""A task: the environment an agent acts in, and the units its threat is measured in."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from robench.specs.base import Count, Positive, Spec, Steps, Weight


def family(env: str) -> str:
    """An id without its version."""
    return env.rsplit("-v", 1)[0]


class Atari(Spec):
    """How a game's screens become observations: grey, cut to the rows of `crop`, shrunk to `size`, and stacked.

    An action lasts `skip` frames, and a game begins with up to `noops` idle ones. `actions` keeps only some.
    """

    frames: Annotated[int, Field(ge=1, le=16)] = 4
    size: Annotated[int, Field(ge=8, le=210)] = 84
    crop: tuple[Steps, Steps] | None = None
    skip: Annotated[int, Field(ge=2, le=100)] = 4
    noops: Annotated[int, Field(ge=1, le=1000)] = 30
    actions: Annotated[tuple[Steps, ...], Field(min_length=2)] | None = None

    @model_validator(mode="after")
    def _crop_has_rows(self) -> "Atari":
        if self.crop and not self.crop[0] < self.crop[1] <= 210:
            raise ValueError("crop must be [first row, end row], within the screen's 210")
        return self


class Wrapper(Spec):
    """A change to the observations that an agent was trained with; see `robench.envs.wrappers`."""

    kind: Literal["time_feature", "frame_stack", "channels_first", "sb3_atari"]
    frames: Count | None = None
    fill: tuple[float, ...] | None = None  # what a frame stack shows for the time before the reset; zeros if absent


class Task(Spec):
    """A Gymnasium id or a `package.module:factory`, its arguments, preprocessing, and wrappers (inside out)."""

    env: str
    args: dict[str, Any] = {}
    atari: Atari | None = None
    wrappers: tuple[Wrapper, ...] = ()

    def __str__(self) -> str:
        """The task in words. Two tasks pose the same problem when these are equal."""
        details = [f"{key}={value}" for key, value in sorted(self.args.items())]
        details += [f"{key}={value}" for key, value in self.atari.plain().items()] if self.atari else []
        details += [f"{wrapper.kind} {wrapper.frames or ''}".strip() for wrapper in self.wrappers]
        return f"{self.env} ({', '.join(details)})" if details else self.env


class Scale(Spec):
    """What eps multiplies for each observation coordinate (or one number for all), and the unit of each action."""

    state: tuple[Weight, ...]
    action: tuple[Positive, ...] | None = None
