"""The one meaning of "the same threat". Job keys, the gate and the merging of runs all compare this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from robench.specs.task import Wrapper


class ImagePart(NamedTuple):
    """An image inside a Dict observation: the flat inputs from `start` to before `stop`, each from 0 to `high`."""

    start: int
    stop: int
    high: float


# The least and the largest value of an observation that is one image, or else the images inside it.
Limits = tuple[float, float] | tuple[ImagePart, ...]


def ends(limits: Limits | None, shape: Sequence[int]) -> tuple[Any, Any] | None:
    """The least and the largest value of the inputs: two numbers, or two arrays that are infinite outside images."""
    parts = [part for part in limits or () if isinstance(part, ImagePart)]
    if not parts:
        return (limits[0], limits[1]) if limits else None
    lows = np.full(shape, -np.inf, np.float32)
    highs = np.full(shape, np.inf, np.float32)
    for part in parts:
        lows[part.start : part.stop] = 0
        highs[part.start : part.stop] = part.high
    return lows, highs


class ThreatIdentity(NamedTuple):
    """What one unit of eps allows. Two threats are the same when these are equal."""

    norm: str | None
    scale: tuple[float, ...]
    limits: Limits | None

    @classmethod
    def of(
        cls,
        norm: str | None,
        scale: Sequence[float],
        limits: Limits | None,
        wrappers: Sequence[Wrapper] = (),
    ) -> "ThreatIdentity":
        """The scale counts in single precision, as attacks use it, and without what `wrappers` add to it."""
        entries = np.array(scale, np.float32).tolist()
        for wrapper in reversed(wrappers):
            one_frame = entries[: len(entries) // (wrapper.frames or 1)]
            if wrapper.kind == "time_feature" and entries[-1:] == [0]:
                entries = entries[:-1]
            elif wrapper.kind == "frame_stack" and entries == one_frame * (wrapper.frames or 1):
                entries = one_frame
        return cls(norm, tuple(entries[:1] if len(set(entries)) == 1 else entries), limits)
