"""When an agent counts as worse than the baseline's, when as no worse, and when the seeds cannot tell.

Every rule here is monotone: lowering any return of the new agent can only move a ruling from held, through
undecided, to worse. So no yardstick (size, clip, failure line) is ever taken from the new agent's returns.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from robench.gate import evidence
from robench.gate.evidence import Samples
from robench.gate.pairs import Cell, Row
from robench.gate.verdict import ROUNDING, Tolerances

# Where no more can be played, so many samples tell if the two sides lie wholly apart, or if every one got worse.
APART_SAMPLES = 5
UNANIMOUS_SAMPLES = 10
SMALLEST_SIZE, WIDEST_SIZE = 0.01, 0.25  # of a worst case near 0, as shares of the clean return
SPREADS = 3  # so many standard deviations cover the baseline's ordinary episodes
SMALLEST_RISE = 0.02  # in the share of failures that has to be ruled out. No number of seeds rules out 0
BETS = 4  # that can fail a cell: on its mean with and without the search, its early failures, and the task's own


class Outcome(Enum):
    HELD = auto()
    UNDECIDED = auto()
    DOUBTFUL = auto()  # undecided, with an observed drop so large that it fails even a check that is not strict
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
    crash: float  # the drop of an episode that loses everything
    failure_line: float  # an episode that ends below it has failed early
    evidence_to_pass: float
    evidence_to_fail: float
    p_to_fail: float
    harmless: float  # the share of what is tolerated that a regression must surely exceed


def rule(cell: Cell, last: bool, limits: Tolerances, cells: int) -> Ruling:
    """Rule on one cell, of a check that has so many `cells`. Unless `last`, more seeds may follow."""
    with np.errstate(over="ignore", invalid="ignore"):
        if not all(np.isfinite(np.mean([*cell.returns.old, *row.new])) for row in cell.candidates):
            return Ruling(Outcome.WORSE, "a return is not finite")
    if cell.unchanged:
        return Ruling(Outcome.HELD)

    yardstick = _yardstick(cell, last, limits, cells)
    if cell.unsearched is not None:
        # If the other attacks alone take the new agent below the baseline's searched returns, no search was lucky.
        ruling = _mean_test(replace(cell, batched=0), Row(cell.returns.old, cell.unsearched), yardstick, last=False)
        if ruling.outcome is Outcome.WORSE:
            return ruling
    rulings = [_failure_test(cell, cell.failures, yardstick, "failures")]
    for candidate in cell.candidates:
        pairings = _pairings(cell, candidate)
        # Each pairing is a chance to pass, so they share alpha.
        shared = yardstick._replace(evidence_to_pass=len(pairings) * yardstick.evidence_to_pass)
        rulings.append(_clearest([_mean_test(cell, row, shared, last) for row in pairings]))
        if not cell.trainings:
            early = [_early_failures(row, yardstick) for row in pairings]
            rulings.append(_clearest([_failure_test(cell, row, shared, "early failures") for row in early]))
    ruling = max(rulings, key=lambda each: (each.outcome.value, len(each.reason)))
    if ruling.outcome is Outcome.HELD and not cell.same_simulator:
        return Ruling(Outcome.UNDECIDED, "the simulators differ")
    return ruling


def fewest_samples(limits: Tolerances) -> int:
    """How many samples it takes to pass another agent than the baseline's, if none of them differs."""
    rise = _rise_to_rule_out(limits.tolerance)
    growth = 1 + rise / _largest_loss(1, rise)
    return math.ceil(math.log(1 / (limits.alpha * evidence.STARTING_WEALTH[0])) / math.log(growth))


def _pairings(cell: Cell, candidate: Row) -> list[Row]:
    """The baseline's returns to set beside a row that could be the new worst case.

    They are the baseline's worst row, and the candidate's own counterpart, moved down to that row's mean.
    """
    if not cell.rows:
        return [candidate]
    worst = cell.returns.old
    moved_down = candidate.old - candidate.old.mean() + worst.mean()
    return [Row(worst, candidate.new), Row(moved_down, candidate.new)]


def _clearest(rulings: Sequence[Ruling]) -> Ruling:
    """Of several tests of one question, the one that decides it. In doubt the agent is worse."""
    order = [Outcome.WORSE, Outcome.HELD, Outcome.UNDECIDED, Outcome.DOUBTFUL]
    return min(rulings, key=lambda ruling: order.index(ruling.outcome))


def _yardstick(cell: Cell, last: bool, limits: Tolerances, cells: int) -> _Yardstick:
    """Measure the tolerance, which is a share of the size of the baseline's mean.

    Attacks can leave a worst case near 0, where a tenth of it is of no interest, so its size has a floor. If returns
    near 0 also vary widely, no number of seeds could show that they held to within that tenth, so the margin is wider.
    """
    old = cell.returns.old
    size = max(abs(float(old.mean())), SMALLEST_SIZE * abs(cell.clean_mean))
    deviation = float(old.std())
    spread = SPREADS * deviation
    wide_size = max(size, deviation, min(spread, WIDEST_SIZE * abs(cell.clean_mean)), ROUNDING)
    return _Yardstick(
        tolerance=limits.tolerance,
        allowed=max(limits.tolerance * size, ROUNDING),
        margin=max(limits.tolerance * wide_size, ROUNDING),
        crash=wide_size,
        failure_line=float(np.median(old) - np.clip(spread, wide_size / 3, 2 * wide_size / 3)),
        # A worse agent has to pass every test, so each may take all of alpha. An agent is no worse than itself.
        evidence_to_pass=0 if cell.same_agent else 1 / limits.alpha,
        # Any test of any cell can raise a false alarm. The bets share half of alpha, and so do the permutation tests.
        evidence_to_fail=2 * BETS * cells / limits.alpha,
        p_to_fail=limits.alpha / (2 * cells),
        # A small true drop may look large by chance, so it gets its further seeds while there are any.
        harmless=0 if last else 0.5,
    )


def _rise_to_rule_out(tolerance: float) -> float:
    return max(2 * tolerance, SMALLEST_RISE)


def _largest_loss(crash: float, ruled_out: float) -> float:
    """What a crash costs a bet that the mean drop is below `ruled_out`."""
    return max(crash - ruled_out, crash / 2)


def _surely_below(drops: Samples, ruled_out: float, crash: float, yardstick: _Yardstick) -> bool:
    found = evidence.of_positive_mean(ruled_out - drops, _largest_loss(crash, ruled_out))
    return found >= yardstick.evidence_to_pass


def _mean_test(cell: Cell, returns: Row, yardstick: _Yardstick, last: bool) -> Ruling:
    """Worse: the drop is over the tolerance, and surely not harmless. Held: within it, and surely within twice it."""
    drop = float(np.mean(returns.old - returns.new))
    old = cell.samples(returns.old)
    new = cell.samples(returns.new)
    drops = old - new
    margin = yardstick.margin
    if drop > yardstick.allowed:
        if _all_fell(old, new, yardstick, last, cell.trainings):
            return Ruling(Outcome.WORSE, "every seed fell")
        clips = (2 * margin, max(2 * margin, yardstick.crash / 2))
        if (
            evidence.of_positive_sign(drops - yardstick.harmless * yardstick.allowed, clips)
            >= yardstick.evidence_to_fail
        ):
            return Ruling(Outcome.WORSE)
        # A single test needs fewer seeds than the bets, which must hold however often one looks.
        if last and evidence.permutation_p(drops) <= yardstick.p_to_fail:
            return Ruling(Outcome.WORSE)
    if drop <= margin and _surely_below(drops, 2 * margin, yardstick.crash, yardstick):
        return Ruling(
            Outcome.HELD, "the drop is small beside the spread of returns" if drop > yardstick.allowed else ""
        )
    if drop > 2 * yardstick.allowed:
        return Ruling(Outcome.DOUBTFUL, "the drop is over twice the tolerance")
    if np.min(returns.old - returns.new) > yardstick.allowed:
        return Ruling(Outcome.DOUBTFUL, "every seed fell")
    return Ruling(Outcome.UNDECIDED)


def _all_fell(old: Samples, new: Samples, yardstick: _Yardstick, last: bool, trainings: bool) -> bool:
    """Whether every sample fell, and that is no chance. The more cells a check has, the more samples it takes."""
    count = len(old)
    if old.min() - new.max() > yardstick.allowed:
        chance = 1 / math.comb(2 * count, count)
        # Training runs are dear, so however few of them lie apart, that has to do.
        return chance <= yardstick.p_to_fail or trainings or (last and count >= APART_SAMPLES)
    if np.min(old - new) > ROUNDING:
        return 0.5**count <= yardstick.p_to_fail or (last and count >= UNANIMOUS_SAMPLES)
    return False


def _early_failures(returns: Row, yardstick: _Yardstick) -> Row:
    """Which episodes ended far below the baseline's usual ones. One that barely crosses the line has not changed."""
    old = returns.old < yardstick.failure_line
    changed = np.abs(returns.old - returns.new) > yardstick.margin
    new = np.where(changed, returns.new < yardstick.failure_line, old)
    return Row(old.astype(float), new.astype(float))


def _failure_test(cell: Cell, failures: Row, yardstick: _Yardstick, name: str) -> Ruling:
    """Test the share of seeds that fail like the mean. A rise of half the tolerance counts, as failures are costly."""
    known = np.isfinite(failures.old - failures.new)
    if not known.any():
        return Ruling(Outcome.HELD)
    before = failures.old[known].mean()
    after = failures.new[known].mean()
    rises = cell.samples(failures.new - failures.old)
    tolerance = yardstick.tolerance
    if after - before <= tolerance / 2 + ROUNDING:
        held = _surely_below(rises, _rise_to_rule_out(tolerance), 1, yardstick)
        return Ruling(Outcome.HELD if held else Outcome.UNDECIDED)
    reason = f"{name} went from {before:.0%} to {after:.0%} of seeds"
    if evidence.of_positive_sign(rises - yardstick.harmless * tolerance / 2) >= yardstick.evidence_to_fail:
        return Ruling(Outcome.WORSE, reason)
    return Ruling(Outcome.DOUBTFUL if after - before > tolerance + ROUNDING else Outcome.UNDECIDED, reason)
