"""Intervals of returns and rates. SciPy is slow to import, so each function imports what it needs."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
CONFIDENCE = 0.95
NORMAL_QUANTILE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Summary(NamedTuple):
    """A mean with its 95% interval. `std` is the sample standard deviation. One value gives neither."""

    mean: float
    std: float | None
    ci_low: float | None
    ci_high: float | None


class Estimate(NamedTuple):
    """A figure with its 95% interval, where the data give one."""

    value: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None


def _t_quantile(count: int) -> float:
    """Return how many standard errors a 95% interval of `count` values reaches to each side."""
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))


def summarise(returns: Sequence[float]) -> Summary:
    """Return the mean of independent `returns` with Student's t interval, lengthened on the side of their skew.

    A few falls among good episodes skew the returns, and the plain interval then misses on that side. The added
    length is the skew's term in the Cornish-Fisher expansion of the t statistic.
    """
    values = np.asarray(returns, dtype=float)
    count = len(values)
    mean = float(values.mean())
    if count < 2:
        return Summary(mean, None, None, None)
    std = float(values.std(ddof=1))
    if std == 0:
        return Summary(mean, std, mean, mean)
    skew = float(np.mean(((values - mean) / std) ** 3))
    shift = skew * (2 * NORMAL_QUANTILE**2 + 1) / (6 * math.sqrt(count))
    reach = _t_quantile(count)
    standard_error = std / math.sqrt(count)
    low = mean - (reach + max(-shift, 0)) * standard_error
    high = mean + (reach + max(shift, 0)) * standard_error
    return Summary(mean, std, low, high)


def rate(shares: Sequence[float]) -> Estimate:
    """Return the mean of independent `shares` with the interval of Clopper and Pearson.

    Each is one episode's outcome, 0 or 1, and then the interval is exact. Or each is the rate of one training run,
    which counts as a single outcome, since its episodes may all go the same way.
    """
    from scipy.special import betaincinv

    count = len(shares)
    hits = math.fsum(shares)
    tail = (1 - CONFIDENCE) / 2
    low = float(betaincinv(hits, count - hits + 1, tail)) if hits > 0 else 0.0
    high = float(betaincinv(hits + 1, count - hits, 1 - tail)) if hits < count else 1.0
    return Estimate(hits / count, low, high)


def _middle_half_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Average along the last axis, without a quarter of the values, rounded down, at each end."""
    count = values.shape[-1]
    return np.asarray(np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1))


def stratified_iqm(strata: Sequence[Sequence[float]]) -> tuple[float, float | None, float | None]:
    """Return the mean of the middle half of all values, and the ends of its 95% interval.

    The standard error comes from resampling within each stratum (Agarwal et al., NeurIPS 2021). That paper's
    percentile interval is too narrow for few values, so this is a t interval. It has the degrees of freedom of the
    smallest stratum, since one stratum may decide the middle half alone. A stratum of one value gives no interval.
    """
    values = np.concatenate(strata, dtype=float)
    iqm = float(_middle_half_mean(values))
    fewest = min(len(stratum) for stratum in strata)
    if fewest < 2:
        return iqm, None, None
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(stratum, (RESAMPLES, len(stratum))) for stratum in strata])
    standard_error = float(_middle_half_mean(resampled).std()) * math.sqrt(fewest / (fewest - 1))
    reach = _t_quantile(fewest) * standard_error
    # Only whole values are trimmed, which moves the figure unless their number divides by four.
    exactly_trimmed = float(_middle_half_mean(np.repeat(values, 4)))
    return iqm, min(iqm, exactly_trimmed) - reach, max(iqm, exactly_trimmed) + reach
