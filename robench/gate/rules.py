"""When returns count as worse than the baseline's, when as no worse, and when the seeds cannot tell.

Every rule here is monotone: lowering any return of the new agent can only move a ruling from held, through
undecided, to worse. So no yardstick (size, clip, failure line) is ever taken from the new agent's returns.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robench import stats
from robench.gate.verdict import ROUNDING, Check, Tolerances

Returns = NDArray[np.float64]

FEWEST_SEEDS = 5  # from this many, it is telling that no seed got worse, or that the two sides lie wholly apart
UNANIMOUS_SEEDS = 10  # from this many, it is telling that every seed got worse
SMALLEST_SIZE, WIDEST_SIZE = 0.01, 0.25  # of a worst case near 0, as shares of the clean return
SPREADS = 3  # so many standard deviations cover the baseline's ordinary episodes


class Row(NamedTuple):
    """Both agents' returns under one attack at one eps. `alike` tells that it was prepared the same for both."""

    attack: str
    eps: float
    old: Sequence[float]
    new: Sequence[float]
    alike: bool = True


class Cell(NamedTuple):
    """Two agents' clean or worst-case returns on the same seeds."""

    agent: str
    check: str
    old: Sequence[float]
    new: Sequence[float]
    detail: str = ""
    trainings: bool = False  # whether the returns are the means of training runs
    kind: Check = Check.CLEAN
    eps: float = 0.0
    rows: Sequence[Row] = ()  # all that the worst case was chosen from
    per_seed: bool = True  # whether it is each seed's lowest return, or else the row of the lowest mean
    clean_mean: float = 0.0  # the baseline's, for a worst case
    same_weights: bool = False
    same_simulator: bool = True
    fault: str = ""  # whose level `eps` is

    @property
    def identical(self) -> bool:
        """Whether the agent is the baseline's own, and lost nothing on any seed."""
        rows = self.rows if not self.per_seed else [self]
        return self.same_weights and all(np.max(np.subtract(row.old, row.new)) <= ROUNDING for row in rows)


class Outcome(Enum):
    HELD = auto()
    UNDECIDED = auto()
    DOUBTFUL = auto()  # undecided, with an observed drop of over twice the tolerance
    WORSE = auto()

    def fails(self, limits: Tolerances) -> bool:
        """Whether it fails the gate, once no more seeds will be played."""
        return limits.strict if self is Outcome.UNDECIDED else self is not Outcome.HELD


class Ruling(NamedTuple):
    outcome: Outcome
    reason: str = ""


class _Yardstick(NamedTuple):
    """What the baseline's returns and the tolerances allow."""

    tolerance: float
    allowed: float  # the drop in return that is tolerated
    margin: float  # the drop that counts as small when a cell is to hold; mostly the same
    clips: tuple[float, float]
    failure_line: float
    evidence_to_fail: float
    evidence_to_pass: float


def rule(cell: Cell, limits: Tolerances, cells: int = 1, last: bool = False) -> Ruling:
    """The ruling on one cell, of a check that has so many `cells`. Unless `last`, more seeds may follow."""
    old = np.asarray(cell.old, dtype=float)
    candidates = [cell] if cell.per_seed else cell.rows
    with np.errstate(over="ignore", invalid="ignore"):
        if not all(np.isfinite(np.mean([*old, *row.new])) for row in candidates):
            return Ruling(Outcome.WORSE, "a return is not finite")
    if cell.identical:
        return Ruling(Outcome.HELD)

    yardstick, rulings, drops = _yardstick(old, cell.clean_mean, limits, cells), [], []
    for row in candidates:
        # Where the row of the lowest mean counts, any row can make the new worst case. Each is paired with the
        # baseline's worst row, and also with its own counterpart, moved down to that row's mean.
        references = [old] if cell.per_seed else [old, np.asarray(row.old) - np.mean(row.old) + old.mean()]
        new = np.asarray(row.new, dtype=float)
        drops += [each - new for each in references]
        rulings.append(_clearest([_mean_test(each, new, yardstick, cell.trainings) for each in references]))
        if not cell.trainings:
            rulings.append(_clearest([_failure_test(each, new, yardstick) for each in references]))
    ruling = max(rulings, key=lambda each: each.outcome.value)

    if ruling.outcome is Outcome.HELD:
        return ruling if cell.same_simulator else Ruling(Outcome.UNDECIDED, "the simulators differ")
    if ruling.outcome is Outcome.WORSE:
        return ruling
    if attack := _attack_with_certain_drop(cell, limits):
        return Ruling(Outcome.WORSE, f"every seed fell under {attack}")
    if last and any(_is_significant(each, yardstick) for each in drops):
        return Ruling(Outcome.WORSE)
    return ruling


def _clearest(rulings: Sequence[Ruling]) -> Ruling:
    """Of several tests of one question, the one that decides it. In doubt the agent is worse."""
    order = [Outcome.WORSE, Outcome.HELD, Outcome.UNDECIDED, Outcome.DOUBTFUL]
    return min(rulings, key=lambda ruling: order.index(ruling.outcome))


def _yardstick(old: Returns, clean_mean: float, limits: Tolerances, cells: int) -> _Yardstick:
    """The tolerance is a share of the size of the baseline's mean.

    Attacks can leave a worst case near 0, where a tenth of it is of no interest, so its size has a floor. If it also
    varies widely, no number of seeds could show that it held to within that tenth, so the margin is wider.
    """
    size = max(abs(float(old.mean())), SMALLEST_SIZE * abs(clean_mean))
    spread = SPREADS * float(old.std())
    wide_size = max(size, min(spread, WIDEST_SIZE * abs(clean_mean)))
    margin = max(limits.tolerance * wide_size, ROUNDING)
    return _Yardstick(
        tolerance=limits.tolerance,
        allowed=max(limits.tolerance * size, ROUNDING),
        margin=margin,
        clips=(2 * margin, max(2 * margin, wide_size / 2)),
        # An episode failed early if it ends this far below the baseline's usual ones.
        failure_line=float(np.median(old) - np.clip(spread, wide_size / 3, 2 * wide_size / 3)),
        evidence_to_fail=2 * cells / limits.alpha,  # either test of any cell can raise a false alarm
        evidence_to_pass=1 / limits.alpha,  # but a worse agent has to pass them all
    )


def _is_certain_drop(old: Returns, new: Returns, allowed: float, least: Returns | float, trainings: bool) -> bool:
    """Whether the mean fell by more than is `allowed`, in a way that leaves next to no room for chance.

    Either the two sides lie wholly apart, or every seed fell by more than `least`.
    """
    # Training runs are dear, so however few of them lie apart, that has to do.
    apart = old.min() - new.max() > allowed and (trainings or len(old) >= FEWEST_SEEDS)
    unanimous = np.all(old - new > least) and len(old) >= UNANIMOUS_SEEDS
    return bool((old - new).mean() > allowed and (apart or unanimous))


def _is_significant(drops: Returns, yardstick: _Yardstick) -> bool:
    """A single test needs fewer seeds than the bets, which must hold however often one looks."""
    return drops.mean() > yardstick.allowed and stats.chance_of_gain(drops) <= 1 / yardstick.evidence_to_fail


def _mean_test(old: Returns, new: Returns, yardstick: _Yardstick, trainings: bool) -> Ruling:
    """Worse: the drop is over the tolerance and surely over 0. Held: it is within it, and surely within twice it."""
    drops, allowed, margin = old - new, yardstick.allowed, yardstick.margin
    if _is_certain_drop(old, new, allowed, ROUNDING, trainings):
        return Ruling(Outcome.WORSE, "every seed fell")
    if drops.mean() > allowed and stats.evidence_of_gain(drops, yardstick.clips) >= yardstick.evidence_to_fail:
        return Ruling(Outcome.WORSE)
    if len(drops) >= FEWEST_SEEDS and drops.max() <= allowed:
        return Ruling(Outcome.HELD)
    shortfalls = 2 * margin - drops
    if drops.mean() <= margin and stats.evidence_of_gain(shortfalls, yardstick.clips) >= yardstick.evidence_to_pass:
        return Ruling(Outcome.HELD)
    if drops.mean() > 2 * allowed:
        return Ruling(Outcome.DOUBTFUL, "the drop is over twice the tolerance")
    if drops.min() > allowed:
        return Ruling(Outcome.DOUBTFUL, "every seed fell")
    return Ruling(Outcome.UNDECIDED)


def _failure_test(old: Returns, new: Returns, yardstick: _Yardstick) -> Ruling:
    """The same for the share of seeds that fail early. A rise of half the tolerance counts, as failures are costly."""
    line, margin, tolerance = yardstick.failure_line, yardstick.margin, yardstick.tolerance
    broke = (new < line) & (old >= line) & (old - new > margin)
    mended = (old < line) & (new >= line) & (new - old > margin)
    rises = broke.astype(float) - mended
    if rises.mean() <= tolerance / 2:
        no_seed_broke = len(rises) >= FEWEST_SEEDS and not broke.any()
        # A shortfall from twice the tolerance lies between -1 and 2, so clipping it can only lower the evidence.
        held = no_seed_broke or stats.evidence_of_gain(2 * tolerance - rises) >= yardstick.evidence_to_pass
        return Ruling(Outcome.HELD if held else Outcome.UNDECIDED)
    reason = f"early failures went from {np.mean(old < line):.0%} to {np.mean(new < line):.0%} of seeds"
    if stats.evidence_of_gain(rises) >= yardstick.evidence_to_fail:
        return Ruling(Outcome.WORSE, reason)
    return Ruling(Outcome.DOUBTFUL if rises.mean() > tolerance else Outcome.UNDECIDED, reason)


def _attack_with_certain_drop(cell: Cell, limits: Tolerances) -> str | None:
    """While noise leaves the worst case open, an attack settles it under which every seed lost over the tolerance."""
    for row in cell.rows:
        if row.alike and row.eps == cell.eps:
            old, new = np.asarray(row.old, dtype=float), np.asarray(row.new, dtype=float)
            allowed = _yardstick(old, cell.clean_mean, limits, cells=1).allowed
            least = np.clip(limits.tolerance * np.abs(old), ROUNDING, allowed)
            if _is_certain_drop(old, new, allowed, least, cell.trainings):
                return row.attack
    return None
