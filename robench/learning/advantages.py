"""Advantages of a batch whose rows are laid out environment after environment, and their standardisation."""

import math
from statistics import NormalDist

import numpy as np

from robench.envs.stepper import Array

HUBER_CUT = 1.5
HUBER_STEPS = 100
_NORMAL = NormalDist()
# The mean square of a standard normal that is clipped at the cut.
_CLIPPED_SQUARE = 1 + (HUBER_CUT**2 - 1) * 2 * _NORMAL.cdf(-HUBER_CUT) - 2 * HUBER_CUT * _NORMAL.pdf(HUBER_CUT)


def gae(rewards: Array, values: Array, next_values: Array, stops: Array, gamma: float, lam: float) -> Array:
    """Generalised advantage estimates (Schulman et al., ICLR 2016).

    `stops` marks each row that the next does not continue. `next_values` is 0 after a terminal state only, so a time
    limit and the end of the batch are bootstrapped.
    """
    td_errors = rewards + gamma * next_values - values
    episodes = np.split(td_errors, np.flatnonzero(stops[:-1]) + 1)
    return np.concatenate([_discounted_sums(errors, gamma * lam) for errors in episodes])


def _discounted_sums(values: Array, discount: float) -> Array:
    """For each row, the discounted sum of it and all later ones."""
    from scipy.signal import lfilter  # which takes a second to import

    sums: Array = lfilter([1], [1, -discount], values[::-1])[::-1]
    return sums


def huber(values: Array) -> tuple[float, float] | None:
    """Huber's joint location and scale (his Proposal 2), or None if they do not settle on a positive scale."""
    location = float(np.median(values))
    scale = float(np.median(np.abs(values - location))) / _NORMAL.inv_cdf(0.75)
    for _ in range(HUBER_STEPS):
        if not scale > 0:
            break
        clipped = (values - location).clip(-HUBER_CUT * scale, HUBER_CUT * scale)
        shift, before = float(clipped.mean()), scale
        location, scale = location + shift, math.sqrt(clipped.var(ddof=1) / _CLIPPED_SQUARE)
        if max(abs(shift), abs(scale - before)) < 1e-5 * scale:
            return location, scale
    return None


def standardised(advantages: Array, robust: bool) -> tuple[Array, bool]:
    """The advantages centred and scaled, by Huber's fit if `robust`, and whether that fit failed.

    If it did, the median and the mean distance from it stand in. Constant advantages become zero.
    """
    if np.ptp(advantages) <= 1e-6 * np.abs(advantages).max():
        return np.zeros_like(advantages), False
    fit = huber(advantages) if robust else (advantages.mean(), advantages.std())
    if fit is None:
        centred = advantages - np.median(advantages)
        return centred / np.abs(centred).mean(), True
    location, scale = fit
    return (advantages - location) / scale, False
