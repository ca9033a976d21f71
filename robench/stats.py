"""Intervals and tests on episode returns. SciPy is slow to import, so each function imports what it needs."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES, SIGN_FLIPS = 2000, 2048
CONFIDENCE = 0.95
NORMAL_QUANTILE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
STAKES = np.array([0.15, 0.3, 0.6, 0.9])  # the shares of its wealth that a bettor risks on each round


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


def evidence_of_gain(gains: ArrayLike, clips: Sequence[float] = (1.0,)) -> float:
    """Evidence that independent `gains` tend to be positive: the mean wealth of bettors who start with 1.

    There is one bettor for each of `STAKES` and `clips`. On each round it wins its stake times the gain, in units of
    its clip and cut off at -1 and 1. If the clipped gains have a mean of at most 0, the chance that the evidence ever
    reaches 1 / alpha is at most alpha, however often one looks (Ville's inequality). Raising any gain never lowers
    the evidence, which does not hold for a t-test.
    """
    clipped = np.clip(np.asarray(gains, dtype=float) / np.array(clips)[:, None], -1, 1)
    log_wealth = np.log1p(STAKES[:, None, None] * clipped).sum(axis=-1)
    return float(np.exp(np.minimum(log_wealth, 500)).mean())


def chance_of_gain(gains: ArrayLike) -> float:
    """The p-value of a mean this high, if each gain were as likely to have the other sign. It is exact up to 11 gains.

    Raising any gain never raises it.
    """
    from scipy.stats import permutation_test

    values = np.asarray(gains, dtype=float)
    if len(values) < 2:
        return 0.5 if values.sum() > 0 else 1.0
    test = permutation_test(
        [values],
        np.mean,
        permutation_type="samples",
        n_resamples=SIGN_FLIPS,
        alternative="greater",
        random_state=np.random.default_rng(0),
    )
    return float(test.pvalue)


def is_positive(gains: ArrayLike) -> bool | None:
    """Whether the mean of independent `gains` is at least 0, or None if its 95% t-interval leaves that open."""
    from scipy.stats import t

    values = np.asarray(gains, dtype=float)
    if not np.isfinite(values).all():
        return False
    if len(values) < 2:
        return None
    reach = t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
    return True if values.mean() - reach >= 0 else False if values.mean() + reach < 0 else None
