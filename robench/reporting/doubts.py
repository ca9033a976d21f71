"""What makes an agent's figures doubtful, sorted by the figure beside which the page marks it."""

from collections.abc import Iterable
from typing import NamedTuple

from robench.reporting import audit, captions
from robench.specs.faced import COMBINED
from robench.specs.manifest import AgentRecord

UNCONVERGED = f"{audit.GAINING} when it stopped, so more steps would probably find a lower return"


class Doubt(NamedTuple):
    sign: str
    words: str
    threat: str | None = None  # None if it concerns all of the agent's figures
    level: float = 0


class Doubts(list[Doubt]):
    @classmethod
    def of(cls, entry: AgentRecord, flags: Iterable[audit.Flag]) -> "Doubts":
        found = cls([Doubt("!", f"it has {weakness}")] if (weakness := captions.weakness(entry)) else [])
        for name, fault in entry.faults.items():
            found += [Doubt("↓", UNCONVERGED, name, level) for level in fault.unconverged or ()]
        for flag in (flag for flag in flags if (flag.env, flag.agent) == entry.key):
            threat = COMBINED if flag.eps in entry.curve_eps else None
            if flag.flag != "search-not-converged":
                found.append(Doubt("!", flag.detail, threat, flag.eps or 0))
            elif flag.eps:
                found.append(Doubt("↓", UNCONVERGED, threat, flag.eps))
        return found

    def at(self, threat: str, level: float) -> list[Doubt]:
        """List those about the return at one level."""
        return [each for each in self if each.threat is None or (each.threat, each.level) == (threat, level)]

    def up_to(self, threat: str, level: float) -> list[Doubt]:
        """List those about the claim that the agent holds up to a level."""
        return [each for each in self if each.threat is None or (each.threat == threat and each.level <= level)]
