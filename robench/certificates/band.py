"""A confidence band under a whole distribution, from independent samples and no other assumption.

Each sorted sample gets a Clopper-Pearson bound, all at one level, which is chosen so that they hold together with the
stated confidence. In the tails, on which smoothing depends most, this is far tighter than a band of constant width.
"""

from functools import lru_cache

import numpy as np
import scipy  # which loads its submodules on first use
from numpy.typing import NDArray

Floats = NDArray[np.float64]
HALVINGS = 9  # of the range of the level's logarithm
MOST_IN_A_GAP = 40  # samples between two neighbouring bounds


@lru_cache(maxsize=8)
def least_shares(samples: int, confidence: float) -> Floats:
    """For the largest sample, the second largest and so on: a lower bound on the chance of drawing at least as much."""
    ranks = np.arange(1, samples + 1)

    def bounds(level: float) -> Floats:
        return np.asarray(scipy.special.betaincinv(ranks, samples + 1 - ranks, level))

    safe, risky = (1 - confidence) / samples, 1 - confidence  # the first holds by the union bound
    for _ in range(HALVINGS):
        level = (safe * risky) ** 0.5
        safe, risky = (level, risky) if coverage(bounds(level)) >= confidence else (safe, level)
    return bounds(safe)


def coverage(bounds: Floats) -> float:
    """The chance that each of `len(bounds)` sorted uniform samples is at least its bound.

    The samples are a Poisson process, given its total, and this follows the distribution of its count from bound to
    bound. Leaving out very unlikely counts can only make the result too small.
    """
    samples = len(bounds)
    arrivals = scipy.stats.poisson.pmf(np.arange(MOST_IN_A_GAP), samples * np.diff(bounds, prepend=0)[:, None])
    chances, kept = np.ones(1), 50 + int(12 * samples**0.5)  # chances[-1] is for the highest count that is allowed
    for index, gap in enumerate(arrivals):
        chances = np.convolve(chances, gap)[: len(chances) + (index > 0)][-kept:]
    remaining = scipy.stats.poisson.pmf(np.arange(len(chances), 0, -1), samples * (1 - bounds[-1]))
    return float(chances @ remaining / scipy.stats.poisson.pmf(samples, samples))
