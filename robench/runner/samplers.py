"""Samplers decide which episodes to play next, given those that have been played."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from robench.storage.records import EpisodeRow


class Cell(NamedTuple):
    """One agent's episodes under one attack, at one eps."""

    eps: float
    seeds: Sequence[int]


class Sampler(Protocol):
    def next(self, done: Sequence[EpisodeRow]) -> Sequence[Cell]:
        """The cells to play next, which share batches; none once there is enough."""


@dataclass(frozen=True)
class Grid:
    """Every seed at every eps, once."""

    eps: Sequence[float]
    seeds: Sequence[int]

    def next(self, done: Sequence[EpisodeRow]) -> Sequence[Cell]:
        return [] if done else [Cell(eps, self.seeds) for eps in self.eps]
