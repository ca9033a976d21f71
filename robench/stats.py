"""Intervals and tests on episode returns."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95


class Summary(NamedTuple):
    """`std` is the sample standard deviation. One episode gives neither that nor an interval."""

    mean: float
    std: float | None
    ci_low: float | None
    ci_high: float | None


def summarise(returns: Sequence[float]) -> Summary:
    """The mean with its 95% percentile bootstrap interval, the same on every call."""
    values = np.asarray(returns, dtype=float)
    mean = float(values.mean())
    if len(values) < 2:
        return Summary(mean, None, None, None)
    means = values[np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))].mean(axis=1)
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Summary(mean, float(values.std(ddof=1)), min(float(low), mean), max(float(high), mean))


def stratified_iqm(strata: Sequence[Sequence[float]]) -> tuple[float, float | None, float | None]:
    """The mean of the middle half of all values, and its 95% interval from resampling within each stratum.

    This follows Agarwal et al. (NeurIPS 2021). Strata of one value each give no interval.
    """
    rng, cut = np.random.default_rng(0), sum(map(len, strata)) // 4
    drawn = [np.vstack([values, rng.choice(values, (RESAMPLES, len(values)))]) for values in strata]
    means = np.sort(np.hstack(drawn), axis=1)[:, cut : -cut or None].mean(axis=1)
    if all(len(values) == 1 for values in strata):
        return float(means[0]), None, None
    low, high = np.quantile(means[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(means[0]), float(low), float(high)


def drop_p_value(drops: Sequence[float]) -> float:
    """The one-sided paired t-test's p-value that the mean drop is not positive. Without spread, its sign decides."""
    from scipy.special import stdtr

    values = np.asarray(drops, dtype=float)
    spread = float(values.std(ddof=1)) if len(values) > 1 else 0.0
    if spread == 0:
        return float(values.mean() <= 0)
    return float(stdtr(len(values) - 1, -values.mean() / spread * math.sqrt(len(values))))


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values adjusted for their number by Holm's step-down method."""
    adjusted, largest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        adjusted[index] = largest = min(1.0, max(largest, (len(p_values) - rank) * p_values[index]))
    return adjusted


def episodes_needed(drop: float, spread: float, alpha: float, power: float = 0.8) -> float:
    """How many pairs, whose differences have the standard deviation `spread`, show a true `drop` as significant."""
    if spread == 0:
        return 2
    if drop <= spread * 1e-6:
        return math.inf
    z_alpha, z_power = NormalDist().inv_cdf(1 - alpha), NormalDist().inv_cdf(power)
    return max(2, math.ceil(((z_alpha + z_power) * spread / drop) ** 2 + z_alpha**2 / 2))  # Guenther's t correction
