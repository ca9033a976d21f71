"""What the search for a certified return has learned of an episode, in a form that an attack can follow."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robench.specs.choices import Action

MapFiles = dict[tuple[float, int], Path]  # by eps and seed
OFF_THE_MAP = -1  # in place of a state that was not explored, or of the episode's end
EXCLUDED = -2  # in place of the state after an action that no attack can bring about


class ReturnMap(NamedTuple):
    """Explored states, of which the first is the start. Each array has a row for each, and a column for each action.

    Attributes:
        successors: The state that follows.
        lowest_returns: The lowest return from there on, this action's reward included, of the episodes that were
            played to their end. Infinity if none was.
        least_returns: A true lower bound on that return.
    """

    successors: NDArray[np.int32]
    lowest_returns: NDArray[np.float64]
    least_returns: NDArray[np.float64]

    @classmethod
    def empty(cls) -> "ReturnMap":
        return cls(np.zeros((0, 1), np.int32), np.zeros((0, 1)), np.zeros((0, 1)))

    @classmethod
    def along(cls, path: NDArray[Any], actions: int) -> "ReturnMap":
        """Make a map that excludes nothing, and calls one sequence of actions the best."""
        successors = np.full((len(path), actions), OFF_THE_MAP, np.int32)
        lowest = np.full(successors.shape, np.inf)
        times = np.arange(len(path))
        successors[times[:-1], path[:-1]] = times[1:]
        lowest[times, path] = -np.inf
        return cls(successors, lowest, np.full(successors.shape, -np.inf))

    @property
    def start(self) -> int:
        return 0 if len(self.successors) else OFF_THE_MAP

    def possible(self, state: int) -> NDArray[np.bool_]:
        """Tell for each action whether the bounds leave it open."""
        return np.ones(1, bool) if state == OFF_THE_MAP else np.asarray(self.successors[state] != EXCLUDED)

    def after(self, state: int, action: Action) -> int:
        return OFF_THE_MAP if state == OFF_THE_MAP else max(OFF_THE_MAP, int(self.successors[state, action]))

    def lowest_after(self, state: int, action: Action) -> float:
        return math.inf if state == OFF_THE_MAP else float(self.lowest_returns[state, action])

    def lowest(self, state: int) -> float:
        return math.inf if state == OFF_THE_MAP else float(self.lowest_returns[state].min())

    def least(self, state: int) -> float:
        return -math.inf if state == OFF_THE_MAP else float(self.least_returns[state].min())


def pack(maps: Mapping[int, ReturnMap]) -> bytes:
    """Make an .npz file's content from each seed's map."""
    arrays: dict[str, Any] = {}
    for seed, found in maps.items():
        arrays |= {f"{seed}.{name}": array for name, array in found._asdict().items()}
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def read(path: Path, seed: int) -> ReturnMap:
    """Read a seed's map from such a file. It is empty if the file has none."""
    names = [f"{seed}.{name}" for name in ReturnMap._fields]
    with np.load(path) as arrays:
        return ReturnMap(*(arrays[name] for name in names)) if names[0] in arrays else ReturnMap.empty()
