"""What has been played: cells with their episodes, and the worst case over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from robench.attacks.search.problem import Progress
from robench.errors import RunError
from robench.runner import track_store
from robench.runner.cells import Cell
from robench.runner.execution.jobs import Job, Reading
from robench.runner.subject import Subject
from robench.storage import tracks, worst_case
from robench.storage.records import EpisodeRow
from robench.storage.tracks import Outcome, Track
from robench.threats import PlayableThreat


class StoredEpisode(NamedTuple):
    """One episode. Its track stays in the attachment of a finished `job`, at `place`, until it is needed."""

    seed: int
    outcome: Outcome
    job: Job
    place: int

    @property
    def file(self) -> Path:
        assert self.job.attachment is not None
        return self.job.attachment

    @property
    def key(self) -> str:
        """It holds the return, since a job that is done again on another CPU may give another episode."""
        return f"{self.file.stem}/{self.place}/{self.outcome.total_reward}"

    def track(self) -> Track:
        """Read the track. Where tracks are dropped, only the arguments of `reading` may call this."""
        if self.file.exists():
            with np.load(self.file) as arrays:
                return tracks.from_arrays(arrays, str(self.place))
        if (track := self._witnessed()) is None:
            raise RunError(f"{self.file}: was removed during the run; run the same command again")
        return track

    def is_at_hand(self) -> bool:
        return self.file.exists() or self._witnessed() is not None

    def _witnessed(self) -> Track | None:
        return track_store.witnessed(self.file.parents[1], self.key, self.seed)

    def row(self, subject: Subject, name: str, level: float) -> EpisodeRow:
        """Make its line of episodes.csv."""
        cell = (*subject.names, subject.agent.card.known_train_seed, name, level)
        return EpisodeRow(*cell, self.seed, *self.outcome)


def reading(job: Job, episodes: Iterable[StoredEpisode], arguments: Callable[[], Sequence[Any]]) -> Job:
    """Give a job's work its last `arguments`, which read the tracks of `episodes` only if the job has to be done."""
    needed = list(episodes)
    return replace(job, reading=Reading(arguments, lambda: [each.job for each in needed if not each.is_at_hand()]))


@dataclass(frozen=True)
class Played:
    """One cell's episodes, in the order of its seeds.

    Attributes:
        drew: Whether the task or the threat drew at random after a reset.
        simulated: The steps that the adversary took beside the episodes' own.
        progress: For each episode, how its search ended. None where the search could not foresee the episode.
        repeatable: False if a search found that the task does not repeat its episodes.
        remark: The way in which the threat was played, if it has several.
    """

    cell: Cell
    episodes: Sequence[StoredEpisode]
    drew: bool = False
    simulated: int = 0
    progress: Sequence[Progress | None] = ()
    repeatable: bool = True
    remark: str = ""

    @property
    def name(self) -> str:
        """Its row's name in the leaderboard."""
        return self.cell.adversary.row.text

    @property
    def returns(self) -> list[float]:
        return [episode.outcome.total_reward for episode in self.episodes]

    @property
    def mean(self) -> float:
        return fmean(self.returns)


@dataclass(frozen=True)
class Episodes:
    """Played cells of one agent, all on the same seeds."""

    played: tuple[Played, ...] = ()

    def __iter__(self) -> Iterator[Played]:
        return iter(self.played)

    def __bool__(self) -> bool:
        return bool(self.played)

    def __add__(self, other: "Episodes") -> "Episodes":
        return Episodes(self.played + other.played)

    @property
    def drew(self) -> bool:
        return any(played.drew for played in self)

    @property
    def repeatable(self) -> bool:
        return all(played.repeatable for played in self)

    def where(self, keep: Callable[[Played], bool]) -> "Episodes":
        return Episodes(tuple(filter(keep, self)))

    def under(self, threat: PlayableThreat) -> "Episodes":
        """Select the cells of one threat."""
        return self.where(lambda played: played.cell.threat.key == threat.key)

    def of_row(self, name: str) -> "Episodes":
        """Select the cells of the adversary whose row has this name."""
        return self.where(lambda played: played.name == name)

    def of_cell(self, name: str, level: float) -> Played:
        return next(played for played in self.of_row(name) if played.cell.level == level)

    def in_table_order(self) -> "Episodes":
        """Sort the cells as a stored run does, so that both choose the same of two equally low episodes."""
        return Episodes(tuple(sorted(self, key=lambda played: (played.name, played.cell.level))))

    def rows(self, subject: Subject) -> list[EpisodeRow]:
        """Make their lines of episodes.csv."""
        return [episode.row(subject, played.name, played.cell.level) for played in self for episode in played.episodes]

    def worst_case(self, level: float, per_seed: bool) -> list[StoredEpisode]:
        """Give each seed's worst episode. An adversary may use less than `level`, so all cells up to it count."""
        cells = [played for played in self if played.cell.level <= level]
        if not cells:
            return []
        chosen = worst_case.lowest([played.returns for played in cells], per_seed)
        return [cells[index].episodes[place] for place, index in enumerate(chosen)]
