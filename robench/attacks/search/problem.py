"""What a search is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from robench.nn.weights import Tensors
from robench.storage.tracks import Track
from robench.threats import Episode, Threat
from robench.threats.faults import Faults


class Above(NamedTuple):
    """Each seed's worst episode at a higher level."""

    level: float
    tracks: Sequence[Track]


@dataclass(frozen=True)
class Problem:
    """One batch of seeds under one threat, at one level."""

    threat: Threat | Faults
    level: float  # eps, or the level of the faults
    seeds: Sequence[int]
    known: Sequence[Track]  # each seed's worst episode so far, at this level or a lower one. Faults need none
    clean: Sequence[Track]  # of some of the seeds
    prepared: Mapping[str, Tensors]  # by the name of the attack that they were prepared for
    deterministic: bool  # whether all episodes so far followed from their starts and moves alone
    rivals: Sequence[Track] = ()  # another agent's worst episode for each seed, to follow in place of exploring
    below: float | None = None  # the lowest mean return that the search has left at a lower level
    above: Above | None = None
    enough: float | None = None  # a mean return below which the search may stop

    @property
    def episodes(self) -> list[Episode]:
        return [Episode(seed, self.level) for seed in self.seeds]


class Progress(NamedTuple):
    late_gain: float  # how far the mean worst return fell in the second half of the steps
    settled: bool  # whether the search stopped because nothing paid any more, and not for want of steps


class Found(NamedTuple):
    tracks: Sequence[Track]
    progress: Progress | None  # where the search can tell
    drew: bool = False  # whether the episodes are random, so that the adversary had to choose without foresight
    repeatable: bool = True  # if not, nothing could be searched, and the tracks are the known ones
