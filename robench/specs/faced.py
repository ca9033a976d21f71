"""One view of what an agent faced. An eps ball, a poison and a fault are each a named threat, played at levels."""

from typing import NamedTuple

from robench.specs.faults import FaultRecord

COMBINED = "combined"  # the row of the worst case over a threat's adversaries
INCLUDED = "standard/"  # as in standard/search: an attack as the standard budget plays it, within a larger budget
BORROWED = "@"  # as in sarsa@baseline: an attack that was prepared for another agent
SEARCHED_TOGETHER = 10  # a run searches its seeds in batches of this many, which share what they find


class Adversary(NamedTuple):
    """One way to play a threat. It has a row of its own in the leaderboard, called `row`."""

    row: str
    attack: str  # the attack's own name, such as "search" for the row standard/search@baseline
    included: bool  # whether it is played as the smaller, included budget does
    lender: str | None  # whom it was prepared for, if not for this agent

    @classmethod
    def of_row(cls, row: str) -> "Adversary":
        """Read a stored row's name, which is where the files of a run keep these facts."""
        own, _, lender = row.partition(BORROWED)
        return cls(row, own.removeprefix(INCLUDED), own.startswith(INCLUDED), lender or None)


class Threat(NamedTuple):
    """A threat that an agent faced. Its result at each level is the leaderboard's row `name`.

    If `combined`, that row is the worst case over `adversaries`. If not, it holds the threat's own episodes.
    `about` has its levels, its unit and its meaning in words.
    """

    name: str
    about: FaultRecord
    combined: bool = False
    adversaries: tuple[Adversary, ...] = ()

    @property
    def levels(self) -> tuple[float, ...]:
        return self.about.levels

    @property
    def unit(self) -> str:
        return self.about.unit

    @property
    def sources(self) -> list[str]:
        """The rows whose episodes make its result."""
        return [adversary.row for adversary in self.adversaries] if self.combined else [self.name]
