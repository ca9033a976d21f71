"""What can be played: a cell is one threat at one level, with one adversary, on some seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from robench.attacks import Attack, Search, Target
from robench.attacks.base import COST
from robench.nn import weights
from robench.nn.weights import Tensors
from robench.rollout import Episode
from robench.specs.faced import RowName
from robench.specs.suite import Budget
from robench.storage import code_fingerprint
from robench.threats import PlayableThreat


class Preparation(NamedTuple):
    """What an attack has learned before its first episode."""

    tensors: Tensors
    files: tuple[str, ...] = ()  # in the run's replay folder

    @property
    def costs(self) -> dict[str, int]:
        """The simulator steps of each stage."""
        counted = {name: steps for name, steps in sorted(self.tensors.items()) if name.startswith(COST)}
        return {name.removeprefix(COST): int(steps) for name, steps in counted.items()}


@dataclass(frozen=True, eq=False)
class Adversary:
    """Whoever makes the choices that a threat leaves open. It has one row in the leaderboard.

    Attributes:
        row: The name of that row.
        kind: Its attack. Clean episodes and random faults have none.
        budget: Its effort.
        obstacle: Why it cannot play against this agent, if it cannot.
        preparation: What its attack has learned, or None until it is prepared.
        lent: What the same attack has learned against another agent, which is played too.
        starts: For a search, the adversaries whose episodes it starts from.
        guides: For a search, the adversaries whose preparations tell it where to push.
    """

    row: RowName
    kind: type[Attack] | None
    budget: Budget
    obstacle: str | None = None
    preparation: Preparation | None = None
    lent: Tensors = field(default_factory=dict)
    starts: tuple["Adversary", ...] = ()
    guides: tuple["Adversary", ...] = ()

    @property
    def searches(self) -> bool:
        return self.kind is not None and issubclass(self.kind, Search)

    @property
    def tensors(self) -> Tensors:
        return self.preparation.tensors if self.preparation else {}

    def key(self) -> object:
        """Give all that its episodes depend on, beside the agent, the threat and any starts."""
        if self.kind is None:
            return None
        code = code_fingerprint.of_code(*self.kind.__mro__)
        effort = self.budget.model_dump(include={"search"} if self.searches else {"pgd_steps", "battery"})
        strength = None if self.searches else repr(self.kind.strength(self.budget))
        guides = {guide.row.attack: weights.fingerprint(guide.tensors) for guide in self.guides}
        return [self.kind.__qualname__, code, weights.fingerprint(self.tensors), effort, strength, guides]

    def begin(self, target: Target, episodes: Sequence[Episode]) -> Any:
        """Make the attack for one batch that is played step by step, or None if nobody moves."""
        return None if self.kind is None or self.searches else self.kind(target, self.tensors)


@dataclass(frozen=True, eq=False)
class Cell:
    """One episode for each of `seeds`. A search may stop once their mean return is below `enough`."""

    threat: PlayableThreat
    level: float
    adversary: Adversary
    seeds: range
    enough: float | None = None
