"""Playing further seeds until a rule can decide, and the findings that its rulings give."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from robench.gate.pairs import Cell, Pair
from robench.gate.rules import APART_SAMPLES, Outcome, Ruling, fewest_samples
from robench.gate.verdict import Check, Finding, Stop, Tolerances
from robench.storage.records import EpisodeRow

GROWTH = 1.5  # of a cell's seeds, from one round to the next
# By default a cell may play as many seeds as take so many steps, within these limits. A search gets the lower one.
MOST_STEPS = 2_000_000
LOWEST_CAP, HIGHEST_CAP = 200, 5000

Rule = Callable[[Cell, bool], Ruling]  # takes a cell, and whether it has had its last seeds


class Request(NamedTuple):
    """Episodes to play. The threat COMBINED means every attack, as it was prepared for either agent."""

    threat: str
    levels: tuple[float, ...]
    seeds: range


class Played(NamedTuple):
    old: Sequence[EpisodeRow]
    new: Sequence[EpisodeRow]


class Player(Protocol):
    """Plays a baseline's agent and its successor."""

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        """Play the baseline's agent on the baseline's seeds, under the attacks prepared for its successor.

        Unless `thorough`, it leaves out what is slow, such as the search.
        """

    def play(self, requests: Sequence[Request]) -> Played:
        """Play both agents as requested, and clean on the same seeds. A search takes each seed alone."""


class Settled(NamedTuple):
    pair: Pair
    stop: Stop

    def finding(self, cell: Cell, ruling: Ruling, limits: Tolerances) -> Finding:
        """Word a cell's last ruling. One that is undecided says how to decide it."""
        decided = ruling.outcome in (Outcome.HELD, Outcome.WORSE)
        # A cell is not to blame for the seeds that it never got because another had failed.
        excused = ruling.outcome is Outcome.UNDECIDED and self.stop is Stop.FAILED
        words = [ruling.reason]
        if not decided:
            samples = len(cell.samples(cell.returns.new))
            counted = f": seeds of one search count as one, which leaves {samples}" if samples < cell.seeds else ""
            words = [f"undecided{counted}", ruling.reason, self.stop.remedy]
        return Finding(
            agent=cell.agent,
            check=cell.check,
            passed=excused or not ruling.outcome.fails(limits),
            detail="; ".join(filter(None, words)),
            baseline=float(cell.returns.old.mean()),
            new=float(cell.returns.new.mean()),
            kind=cell.kind,
            decided=decided,
            seeds=cell.seeds,
        )


def settle(pair: Pair, player: Player, rule: Rule, limits: Tolerances, stop: Stop | None = None) -> Settled:
    """Play until one cell is worse, or all have held, or the rest are at their caps.

    With a reason to `stop`, no further seed is played.
    """
    crossed = False
    while True:
        ruled = [(cell, rule(cell, cell.seeds >= _cap(cell, limits)).outcome) for cell in pair.cells]
        unsettled = [(cell, outcome) for cell, outcome in ruled if outcome is not Outcome.HELD]
        if not crossed and any(cell.kind is not Check.CLEAN for cell, _ in unsettled):
            # A luckier preparation is no regression, so the baseline's agent meets the new attacks too.
            lost = any(cell.kind is Check.CLEAN and outcome is Outcome.WORSE for cell, outcome in unsettled)
            pair = replace(pair, old=pair.old.with_episodes(player.cross(thorough=stop is None and not lost)))
            crossed = True
            continue
        if not unsettled:
            return Settled(pair, Stop.DECIDED)
        if any(outcome is Outcome.WORSE for _, outcome in unsettled):
            return Settled(pair, Stop.FAILED)
        if stop:
            return Settled(pair, stop)
        wanting = [cell for cell, _ in unsettled if cell.seeds < _cap(cell, limits)]
        if not wanting or any(
            outcome.fails(limits) and cell.seeds >= _cap(cell, limits) for cell, outcome in unsettled
        ):
            return Settled(pair, Stop.CAP)
        pair = _after_next_round(pair, player, wanting, limits)


def _cap(cell: Cell, limits: Tolerances) -> int:
    """The most seeds that a cell may play."""
    if limits.max_episodes is not None:
        return limits.max_episodes
    if cell.batched:
        return LOWEST_CAP
    return min(max(round(MOST_STEPS / cell.steps), LOWEST_CAP), HIGHEST_CAP)


def _next_count(cell: Cell, limits: Tolerances) -> int:
    """How many seeds a cell has after its next round. Searches are dear, so their first rounds are small."""
    have = len(cell.samples(cell.returns.new))
    enough = fewest_samples(limits)
    if have >= enough:
        wanted = math.ceil(GROWTH * have)
    elif cell.batched:
        wanted = min(max(2 * have, APART_SAMPLES), enough)
    else:
        wanted = enough
    return min(cell.seeds + wanted - have, _cap(cell, limits))


def _cost(cell: Cell) -> tuple[bool, bool]:
    return cell.batched > 0, cell.kind is not Check.CLEAN


def _after_next_round(pair: Pair, player: Player, wanting: Sequence[Cell], limits: Tolerances) -> Pair:
    """Play the cheapest kind of cell that is wanting. If one of those fails, nothing else needs playing."""
    cheapest = min(map(_cost, wanting))
    requests = []
    counts = {}
    for cell in reversed(wanting):  # a higher level brings those below it along
        if _cost(cell) == cheapest and cell.key not in counts:
            have = pair.seeds(cell.key)
            count = _next_count(cell, limits)
            requests.append(Request(cell.threat, cell.levels, range(have.stop, have.start + count)))
            for level in cell.levels:
                counts[cell.threat, level] = max(count, len(pair.seeds((cell.threat, level))))
    played = player.play(requests)
    return replace(
        pair,
        old=pair.old.with_episodes(played.old),
        new=pair.new.with_episodes(played.new),
        seed_counts=pair.seed_counts | counts,
    )
