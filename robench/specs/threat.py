"""The one meaning of "the same threat". Job keys, the gate and the merging of runs all compare this."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robench.specs.task import Wrapper


class ThreatIdentity(NamedTuple):
    """What one unit of eps allows. Two threats are the same when these are equal."""

    norm: str | None
    scale: tuple[float, ...]
    limits: tuple[float, float] | None

    @classmethod
    def of(
        cls,
        norm: str | None,
        scale: Sequence[float],
        limits: tuple[float, float] | None,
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
