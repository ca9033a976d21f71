"""Intervals and tests on episode returns. SciPy is slow to import, so each function imports what it needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES, SIGN_FLIPS = 2000, 2048
CONFIDENCE = 0.95
STAKES = np.array([0.15, 0.3, 0.6, 0.9])  # the shares of its wealth that a bettor risks on each round


class Summary(NamedTuple):
    """`std` is the sample standard deviation. One episode gives neither that nor an interval."""

    mean: float
    std: float | None
    ci_low: float | None
    ci_high: float | None


def summarise(returns: Sequence[float]) -> Summary:
    """The mean with its 95% percentile bootstrap interval, the same on every call."""
    from scipy.stats import bootstrap

    values = np.asarray(returns, dtype=float)
    mean = float(values.mean())
    if len(values) < 2:
        return Summary(mean, None, None, None)
    low, high = bootstrap(
        [values],
        np.mean,
        n_resamples=RESAMPLES,
        confidence_level=CONFIDENCE,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return Summary(mean, float(values.std(ddof=1)), min(float(low), mean), max(float(high), mean))


def stratified_iqm(strata: Sequence[Sequence[float]]) -> tuple[float, float | None, float | None]:
    """The mean of the middle half of all values, and its 95% interval from resampling within each stratum.

    This follows Agarwal et al. (NeurIPS 2021). Strata of one value each give no interval. SciPy's bootstrap refuses
    even one such stratum, so the resampling is done here.
    """
    from scipy.stats import trim_mean

    iqm = float(trim_mean(np.concatenate(strata), 0.25))
    if all(len(values) == 1 for values in strata):
        return iqm, None, None
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(values, (RESAMPLES, len(values))) for values in strata])
    low, high = np.quantile(trim_mean(resampled, 0.25, axis=1), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return iqm, float(low), float(high)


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
