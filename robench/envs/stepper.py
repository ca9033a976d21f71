"""Stepping many episodes of one task side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rows = Sequence[int] | NDArray[np.intp]


class Transition(NamedTuple):
    """What a step or a reset gave, with one entry for each of its rows."""

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[dict[str, Any]]
    unstable: Array  # whether the simulation diverged. That terminates the episode, whose return means nothing

    @classmethod
    def at_reset(cls, observations: Array, infos: list[dict[str, Any]]) -> "Transition":
        count = len(observations)
        terminated, truncated, unstable = np.zeros((3, count), bool)
        return cls(observations, np.zeros(count), terminated, truncated, infos, unstable)

    @property
    def ended(self) -> Array:
        return np.logical_or(self.terminated, self.truncated)


class Stepper(Protocol):
    """Numbered rows, each holding one episode. No row resets itself."""

    def reset(self, rows: Rows, seeds: Sequence[int]) -> Transition:
        """Begin an episode in each of `rows`."""

    def step(self, rows: Rows, actions: Array) -> Transition:
        """Take one action in each of `rows`."""

    def kick(self, row: int, change: Array) -> None:
        """Add to the velocities of a row's MuJoCo simulator."""

    def fork(self, sources: Rows, copies: Rows) -> None:
        """Put each row of `copies` into the state of its row of `sources`. No row may be in both."""

    def snapshot(self, row: int) -> bytes:
        """The state of a row, for `restore` or `robench.envs.snapshots.restore`."""

    def restore(self, row: int, snapshot: bytes) -> None:
        """Put a row into the state of a snapshot."""

    def steps_left(self, row: int) -> float:
        """How many more steps the time limit allows, or infinity."""

    def drew(self, row: int) -> bool:
        """Whether the task has drawn at random since the row's reset. A global draw counts for every row."""

    def physical_state(self, row: int) -> Array:
        """A few numbers that pin the simulator's state on any CPU; none for a simulator that robench does not know."""

    def close(self) -> None: ...
