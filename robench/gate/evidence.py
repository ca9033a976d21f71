"""The gate's statistics, on independent samples. SciPy is slow to import, so only the function that needs it does.

Evidence is the wealth of bettors who start with 1 in all. If no bet is in their favour, the chance that it ever
reaches 1 / alpha is at most alpha, however often one looks (Ville's inequality). Raising a sample never lowers it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float64]

# The shares of its wealth that each bettor risks. High stakes win soonest on steady returns, low ones on noisy returns.
STAKES_ON_SIGN = np.array([0.15, 0.3, 0.6, 0.9])
STAKES_ON_MEAN = np.array([1, 0.7, 0.5, 0.25, 1 / 8, 1 / 16, 1 / 32, 1 / 128])
STARTING_WEALTH = np.array([0.5, 0.1, 0.1, 0.1, 0.08, 0.06, 0.04, 0.02])  # of the bettors on the mean
LARGEST_LOG = 500  # of a wealth, so that it stays finite
GRID_POINTS, POINTS_A_SAMPLE = 20_000, 20  # the permutation test counts in whole steps of a grid this fine


def of_positive_mean(samples: Samples, largest_loss: float) -> float:
    """Evidence that the mean is above 0, for samples that are at least `-largest_loss`.

    No loss is cut short, so a rare large one counts in full. A still larger one ruins the bettors with high stakes.
    """
    factors = np.maximum(1 + STAKES_ON_MEAN[:, None] * samples / largest_loss, 0)
    with np.errstate(divide="ignore"):
        log_wealth = np.log(factors).sum(axis=1)
    return float(STARTING_WEALTH @ np.exp(np.minimum(log_wealth, LARGEST_LOG)))


def of_positive_sign(samples: Samples, clips: Sequence[float] = (1.0,)) -> float:
    """Evidence that the samples tend to be above 0. Each is cut off at a clip, so an outlier ruins no bettor."""
    clipped = np.clip(samples / np.array(clips)[:, None], -1, 1)
    log_wealth = np.log1p(STAKES_ON_SIGN[:, None, None] * clipped).sum(axis=-1)
    return float(np.exp(np.minimum(log_wealth, LARGEST_LOG)).mean())


def permutation_p(samples: Samples) -> float:
    """The chance of a mean this high, if each sample were as likely to have the other sign.

    It counts all patterns of signs by convolution. So it has no floor, as an estimate from resampling would.
    """
    total = np.abs(samples).sum()
    if total == 0:
        return 1.0
    steps = np.rint(samples / total * max(GRID_POINTS, POINTS_A_SAMPLE * len(samples))).astype(int)
    chances = np.zeros(np.abs(steps).sum() + 1)  # of each sum of the samples that get a plus sign
    chances[0] = 1
    reached = 1
    for size in np.abs(steps):
        half = chances[:reached] / 2
        chances[:reached] = half
        chances[size : size + reached] += half
        reached += size
    return float(chances[steps[steps > 0].sum() :].sum())


def lowest_mean(samples: Samples, alpha: float) -> float:
    """The lower end of the mean's one-sided t-interval."""
    from scipy.special import stdtrit

    if len(samples) < 2:
        return -np.inf
    standard_error = samples.std(ddof=1) / np.sqrt(len(samples))
    return float(samples.mean() + stdtrit(len(samples) - 1, alpha) * standard_error)
