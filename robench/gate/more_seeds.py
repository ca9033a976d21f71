"""Playing further seeds, on both sides, until the rules can decide."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from robench.gate.pairs import Pair
from robench.gate.rules import Cell, Outcome, rule
from robench.gate.verdict import Check, Stop, Tolerances
from robench.storage.records import EpisodeRow

# An agent that crashes on a fifth of its seeds gets through 10 of them once in 9 tries, and through 20 once in 87.
# Clean episodes are cheap, so any agent but the baseline's own plays this many.
FEWEST_CLEAN_SEEDS = 20
SEEDS_A_BATCH, GROWTH = 10, 1.5


class Played(NamedTuple):
    old: Sequence[EpisodeRow]
    new: Sequence[EpisodeRow]


class Player(Protocol):
    """Plays a baseline's agent and its successor."""

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        """The baseline agent's episodes on the baseline's seeds, under the attacks prepared for its successor.

        Unless `thorough`, it leaves out what is slow, such as the search.
        """

    def play(self, eps: Sequence[float], seeds: range) -> Played:
        """Both agents' episodes: clean, and at each of `eps` under every attack as it was prepared for either."""

    def play_fault(self, name: str, levels: Sequence[float], seeds: range) -> Played:
        """Both agents' episodes under one fault, at each of `levels`."""


class Settled(NamedTuple):
    pair: Pair
    stop: Stop


def settle(pair: Pair, player: Player, limits: Tolerances, cells: int, stop: Stop | None = None) -> Settled:
    """Play until one cell is worse, or all have held, or the rest are at the cap.

    `cells` counts those of the whole check. With a reason to `stop`, no further seed is played.
    """
    # A luckier preparation is no regression: unless the worst case holds, the baseline meets the new attacks too.
    clean, *worst_cases = (rule(cell, limits, cells).outcome for cell in pair.cells)
    if any(outcome is not Outcome.HELD for outcome in worst_cases):
        may_pass = stop is None and clean is not Outcome.WORSE
        pair = replace(pair, old=pair.old.with_episodes(player.cross(thorough=may_pass)))
    while True:
        ruled = [(cell, rule(cell, limits, cells, last=_at_cap(cell, limits)).outcome) for cell in pair.cells]
        wanting = [cell for cell, outcome in ruled if _wants_more(cell, outcome, limits)]
        if any(outcome is Outcome.WORSE for _, outcome in ruled):
            return Settled(pair, Stop.FAILED)
        if any(outcome.fails(limits) and _at_cap(cell, limits) for cell, outcome in ruled):
            return Settled(pair, Stop.CAP)
        if not wanting or stop:
            decided = all(outcome is Outcome.HELD for _, outcome in ruled)
            return Settled(pair, Stop.DECIDED if decided else stop or Stop.CAP)
        # The clean return goes first: it costs least, and if it fails, nothing else needs playing.
        next_cell = wanting[0] if wanting[0].kind is Check.CLEAN else wanting[-1]
        pair = _after_next_seeds(pair, player, next_cell, limits.max_episodes)


def _at_cap(cell: Cell, limits: Tolerances) -> bool:
    return len(cell.old) >= limits.max_episodes


def _wants_more(cell: Cell, outcome: Outcome, limits: Tolerances) -> bool:
    unconfirmed = cell.kind is Check.CLEAN and len(cell.old) < FEWEST_CLEAN_SEEDS and not cell.identical
    return (outcome is not Outcome.HELD or unconfirmed) and not _at_cap(cell, limits)


def _after_next_seeds(pair: Pair, player: Player, cell: Cell, cap: int) -> Pair:
    """A worst case draws on all smaller eps, so those are played too."""
    have, name = pair.seeds(cell.eps, cell.fault), cell.fault
    count = min(cap, math.ceil(GROWTH * len(have) / SEEDS_A_BATCH) * SEEDS_A_BATCH)
    seeds = range(have.stop, have.start + count)
    if name:
        fault = pair.old.record.faults[name]
        grid = [level for level in fault.levels if level == cell.eps or (fault.searched and level < cell.eps)]
        played = player.play_fault(name, grid, seeds)
    else:
        grid = [eps for eps in pair.eps if eps <= cell.eps]
        played = player.play(grid[1:], seeds)
    return replace(
        pair,
        old=pair.old.with_episodes(played.old),
        new=pair.new.with_episodes(played.new),
        seed_counts=pair.seed_counts | {(name, eps): max(count, len(pair.seeds(eps, name))) for eps in grid},
    )
