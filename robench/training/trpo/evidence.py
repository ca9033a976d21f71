"""The evidence that tells a poisoned reward from a true one that the screen's regression cannot follow.

A true reward is a fixed function of its step. So like steps of other episodes confirm it: they are paid alike. Poison
that is placed blindly lacks that confirmation. Poison on each batch's best steps has it, but gives itself away over
time, because the level from which steps are underpaid moves with the policy.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads its submodules on first use
import torch
from torch import Tensor

from robench.envs.stepper import Array

NEIGHBOURS = 10  # that are asked about one suspect
CLOSEST = 3  # of those, that are asked whether the batch is poisoned at all
ALIKE = 3.0  # residuals of one sign are alike up to this factor
RULE_AGREEMENT = 0.25  # on average over suspects with like residuals, this much shows that they follow a rule
OWN_AGREEMENT = 0.5  # this much supports one suspect
LEAST_EVIDENCE = 3  # suspects: fewer could be a rare event that no other episode has met
DISTANCES_AT_ONCE = 2_000_000


class Steps(NamedTuple):
    """A batch as the screen sees it, with a row for each step."""

    features: Array  # what a reward is regressed on
    places: Array  # the state, the action, the next state and the change, in standard deviations
    endings: Array  # 0 within an episode, 1 where it is cut off, and 2 where it terminates
    stretches: Array  # numbers the episodes. Steps of one stretch cannot confirm each other


class Ceiling(NamedTuple):
    """Bounds on a level of reward above which steps are underpaid, if the level is the same in all batches."""

    low: float
    high: float

    @property
    def has_moved(self) -> bool:
        return self.low > self.high


UNKNOWN_CEILING = Ceiling(-math.inf, math.inf)


class Testimony(NamedTuple):
    """What their nearest steps say of some suspects.

    An agreement is 1 if all agree, and about 0 if they agree as often as any steps would.
    """

    close_agreement: Array  # of the `CLOSEST`, or of as many as the batch has like suspects
    agreement: Array  # of all the `NEIGHBOURS`
    neighbours: Array  # their rows. The suspect's own stands in where too few can be asked


def unconfirmed(steps: Steps, residuals: Array) -> tuple[Array, Array]:
    """Mask the suspects that like steps do not confirm, and estimate their true residuals from those steps.

    `residuals` is 0 for all but the suspects. None is masked unless the batch as a whole shows poison.
    """
    rejected = np.zeros(len(residuals), bool)
    estimates = np.zeros(len(residuals))
    if np.count_nonzero(residuals) < LEAST_EVIDENCE:
        return rejected, estimates
    rows, testimony = _hear_suspects(steps, residuals)

    endings = steps.endings[rows]
    follows_a_rule = np.zeros(len(rows), bool)
    for ending in np.unique(endings):
        kind = endings == ending
        means = _mean_over_alike(testimony.close_agreement[kind], residuals[rows][kind])
        follows_a_rule[kind] = means >= RULE_AGREEMENT

    # Tasks often pay once at an episode's end, so only the usual kind of step counts against the batch.
    usual = endings == np.bincount(steps.endings).argmax()
    if _count_evidence(residuals[rows][usual], follows_a_rule[usual]) < LEAST_EVIDENCE:
        return rejected, estimates

    # Poison can lie among true rewards of its own size, so each suspect needs some support of its own.
    supported = (testimony.agreement >= OWN_AGREEMENT) | (usual & (testimony.close_agreement >= RULE_AGREEMENT))
    rejected[rows] = ~(follows_a_rule & supported)
    estimates[rows] = np.median(np.where(rejected, 0, residuals)[testimony.neighbours], axis=1)
    return rejected, estimates


def _count_evidence(residuals: Array, follows_a_rule: Array) -> int:
    """Count the suspects that follow no rule, but for the fringe of a kink.

    That is the least residuals of one sign, where the larger ones that follow a rule reach down to them.
    """
    count = 0
    for side in (residuals < 0, residuals > 0):
        if side.any():
            sizes = np.abs(residuals[side])
            least_of_a_rule = sizes[follows_a_rule[side]].min(initial=math.inf)
            fringe = (sizes < np.median(sizes) / ALIKE) & (sizes > least_of_a_rule / ALIKE**2)
            count += int((~follows_a_rule[side] & ~fringe).sum())
    return count


def _hear_suspects(steps: Steps, residuals: Array) -> tuple[Array, Testimony]:
    """List the suspects' rows, with the testimony on each. Those of each sign get their own measure of distance."""
    rows_at_once = max(1, DISTANCES_AT_ONCE // len(residuals))
    heard = []
    parts = []
    for rows in (np.flatnonzero(residuals < 0), np.flatnonzero(residuals > 0)):
        if len(rows) == 0:
            continue
        places = _weighted(steps.places, rows)
        heard.append(rows)
        for first in range(0, len(rows), rows_at_once):
            parts.append(_ask_neighbours(steps, places, residuals, rows[first : first + rows_at_once]))
    columns = zip(*parts, strict=True)
    return np.concatenate(heard), Testimony(*map(np.concatenate, columns))


def _weighted(places: Array, rows: Array) -> Tensor:
    """Stretch the coordinates along which `rows` are distributed otherwise than all steps."""
    differences = scipy.stats.ks_2samp(places[rows], places, method="asymp").statistic
    return torch.from_numpy(places * differences**2).float()


def _ask_neighbours(steps: Steps, places: Tensor, residuals: Array, rows: Array) -> Testimony:
    """Ask the nearest steps of the same kind in other episodes about each of `rows`.

    A step agrees if its residual has the same sign, and is not much smaller.
    """
    ratios = residuals / residuals[rows, None]
    elsewhere = steps.stretches != steps.stretches[rows, None]
    comparable = elsewhere & (steps.endings == steps.endings[rows, None])
    agrees = elsewhere & (ratios > 1 / ALIKE)
    chance = (np.abs(ratios) > 1 / ALIKE).mean(1)
    unopposed = ~agrees.any(1) & ~comparable.any(1)  # such as the only episode to reach a goal

    distances = torch.cdist(places[rows], places).masked_fill(torch.from_numpy(~comparable), torch.inf)
    nearest = distances.topk(NEIGHBOURS, largest=False).indices.numpy()
    asked = np.take_along_axis(comparable, nearest, axis=1)
    votes = asked & np.take_along_axis(agrees, nearest, axis=1)

    def beyond_chance(share: Array) -> Array:
        return np.where(unopposed, 1, (share - chance) / (1 - chance))

    return Testimony(
        close_agreement=beyond_chance(votes[:, :CLOSEST].sum(1) / agrees.sum(1).clip(1, CLOSEST)),
        agreement=beyond_chance(votes.sum(1) / asked.sum(1).clip(1)),
        neighbours=np.where(asked, nearest, rows[:, None]),
    )


def _mean_over_alike(values: Array, residuals: Array) -> Array:
    """Average, for each suspect, the `values` of the suspects whose residuals are like its own."""
    order = residuals.argsort()
    totals = np.concatenate([[0], values[order].cumsum()])
    first = np.searchsorted(residuals[order], np.minimum(residuals / ALIKE, residuals * ALIKE), "left")
    last = np.searchsorted(residuals[order], np.maximum(residuals / ALIKE, residuals * ALIKE), "right")
    means: Array = (totals[last] - totals[first]) / (last - first)
    return means


def narrowed_ceiling(known: Ceiling, rewards: Array, fit: Array, underpaid: Array, tolerance: float) -> Ceiling:
    """Narrow the `known` bounds if the `underpaid` steps are just those that the fit rates best.

    A speed limit looks like that too, but it stays in place from batch to batch.
    """
    if underpaid.sum() < LEAST_EVIDENCE or rewards[underpaid].min() > np.median(rewards):
        return known
    low = float(rewards.max()) - tolerance
    lowest_underpaid = float(np.quantile(fit[underpaid], 0.1))  # a few may be underpaid for other reasons
    if lowest_underpaid < low:
        return known
    return Ceiling(max(known.low, low), min(known.high, lowest_underpaid + tolerance))
