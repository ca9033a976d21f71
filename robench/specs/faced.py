"""One view of what an agent faced. An eps ball, a poison and a fault are each a named threat, played at levels."""

from typing import NamedTuple

from robench.specs.faults import FaultRecord

COMBINED = "combined"  # the row of the worst case over a threat's adversaries
INCLUDED = "standard/"  # as in standard/search: an attack as the standard budget plays it, within a larger budget
BORROWED = "@"  # as in sarsa@baseline: an attack that was prepared for another agent
BASELINE = "baseline"  # the two agents of a check, as lenders
NEW = "new"
SEARCHED_TOGETHER = 10  # a run searches its seeds in batches of this many, which share what they find


class RowName(NamedTuple):
    """Which adversary a row of the leaderboard belongs to. Only this class reads and writes its `text`."""

    attack: str  # the attack's own name, such as "search" for the row standard/search@baseline
    included: bool = False  # whether it is played as the smaller, included budget does
    lender: str | None = None  # whom it was prepared for, if not for this agent

    @classmethod
    def parse(cls, text: str) -> "RowName":
        own, _, lender = text.partition(BORROWED)
        return cls(own.removeprefix(INCLUDED), own.startswith(INCLUDED), lender or None)

    @property
    def text(self) -> str:
        """The name as files and tables have it."""
        prefix = INCLUDED if self.included else ""
        suffix = BORROWED + self.lender if self.lender else ""
        return prefix + self.attack + suffix

    def lent_by(self, lender: str | None) -> "RowName":
        return self._replace(lender=lender)


class FacedThreat(NamedTuple):
    """A threat that an agent faced. Its result at each level is the leaderboard's row `name`.

    If `combined`, that row is the worst case over `adversaries`. If not, it holds the threat's own episodes.
    `about` has its levels, its unit and its meaning in words.
    """

    name: str
    about: FaultRecord
    combined: bool = False
    adversaries: tuple[RowName, ...] = ()

    @property
    def levels(self) -> tuple[float, ...]:
        return self.about.levels

    @property
    def unit(self) -> str:
        return self.about.unit

    @property
    def witness_name(self) -> str | None:
        """What `run.json` files its witnesses under."""
        return None if self.combined else self.name

    @property
    def sources(self) -> list[str]:
        """The rows whose episodes make its result."""
        return [adversary.text for adversary in self.adversaries] if self.combined else [self.name]
