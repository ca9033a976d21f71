"""Playing further seeds until a rule can decide, and the findings that its rulings give."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from robench.gate.pairs import Cell, Pair
from robench.gate.rules import Outcome, Ruling, fewest_samples
from robench.gate.verdict import Check, Finding, Stop, Tolerances
from robench.storage.records import EpisodeRow

GROWTH = 1.5  # of a cell's seeds, from one round to the next
SEARCHED_GROWTH = 1.25
# The seeds that a cell may play by default. The noisiest returns take about 700 to pass, and seldom over 3000.
MOST_SEEDS = 5000
MOST_SEARCHED_SEEDS = 500
FIRST_SEARCHES = 7  # samples, which show a plain regression

Rule = Callable[[Cell, bool], Ruling]  # takes a cell, and whether it has had its last seeds


class Request(NamedTuple):
    """Episodes to play. The threat COMBINED means every attack, as it was prepared for either agent.

    Unless `thorough`, the search against the baseline's agent may just follow what it found against the new one.
    """

    threat: str
    levels: tuple[float, ...]
    seeds: range
    thorough: bool = True


class Played(NamedTuple):
    old: Sequence[EpisodeRow]
    new: Sequence[EpisodeRow]


Play = Callable[[Sequence[Request]], Played]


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
            samples = cell.sample_count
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


def settle(pair: Pair, play: Play, rule: Rule, limits: Tolerances) -> Settled:
    """Play until one cell is worse, or all have held, or the rest are at their caps.

    A weaker search against the baseline's agent can only make it harder to match. So that cheaper way goes first,
    and stands if all cells hold. If not, the same rounds are played thoroughly, and the new agent's part is at hand.
    """
    settled = _play_rounds(pair, play, rule, limits, thorough=False)
    searched = any(cell.searched_on for cell in settled.pair.cells)
    if searched and settled.stop is not Stop.DECIDED:
        return _play_rounds(pair, play, rule, limits, thorough=True)
    return settled


def unsettled(pair: Pair, rule: Rule, limits: Tolerances) -> list[tuple[Cell, Outcome]]:
    """List the cells that have not held, each with its outcome so far."""
    ruled = [(cell, rule(cell, cell.seeds >= _cap(cell, limits)).outcome) for cell in pair.cells]
    return [(cell, outcome) for cell, outcome in ruled if outcome is not Outcome.HELD]


def _play_rounds(pair: Pair, play: Play, rule: Rule, limits: Tolerances, thorough: bool) -> Settled:
    while open_cells := unsettled(pair, rule, limits):
        if any(outcome is Outcome.WORSE for _, outcome in open_cells):
            return Settled(pair, Stop.FAILED)
        wanting = [cell for cell, _ in open_cells if cell.seeds < _cap(cell, limits)]
        lost = any(outcome.fails(limits) and cell.seeds >= _cap(cell, limits) for cell, outcome in open_cells)
        overdue = any(cell.sample_count > fewest_samples(limits) for cell in wanting if cell.searched_on)
        if lost or not wanting or (overdue and not thorough):
            return Settled(pair, Stop.CAP)
        pair = _after_next_round(pair, play, wanting, limits, thorough)
    return Settled(pair, Stop.DECIDED)


def _cap(cell: Cell, limits: Tolerances) -> int:
    """The most seeds that a cell may play."""
    return limits.max_episodes or (MOST_SEARCHED_SEEDS if cell.batched else MOST_SEEDS)


def _next_count(cell: Cell, limits: Tolerances) -> int:
    """How many seeds a cell has after its next round. Searches are dear, so their rounds are small."""
    have = cell.sample_count
    enough = fewest_samples(limits)
    if have >= enough:
        wanted = math.ceil((SEARCHED_GROWTH if cell.batched else GROWTH) * have)
    elif cell.batched and have < FIRST_SEARCHES:
        wanted = min(FIRST_SEARCHES, enough)
    else:
        wanted = enough
    return min(cell.seeds + wanted - have, _cap(cell, limits))


def _cost(cell: Cell) -> tuple[bool, bool]:
    return cell.batched > 0, cell.kind is not Check.CLEAN


def _after_next_round(pair: Pair, play: Play, wanting: Sequence[Cell], limits: Tolerances, thorough: bool) -> Pair:
    """Play the cheapest kind of cell that is wanting. If one of those fails, nothing else needs playing."""
    cheapest = min(map(_cost, wanting))
    requests = []
    counts = {}
    for cell in reversed(wanting):  # a higher level brings those below it along
        if _cost(cell) == cheapest and cell.key not in counts:
            have = pair.seeds(cell.key)
            count = _next_count(cell, limits)
            requests.append(Request(cell.threat, cell.levels, range(have.stop, have.start + count), thorough))
            for level in cell.levels:
                counts[cell.threat, level] = max(count, len(pair.seeds((cell.threat, level))))
    played = play(requests)
    return replace(
        pair,
        old=pair.old.with_episodes(played.old),
        new=pair.new.with_episodes(played.new),
        seed_counts=pair.seed_counts | counts,
    )
