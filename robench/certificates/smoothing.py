"""Policy smoothing (Kumar, Levine and Feizi, ICLR 2022): the return of an agent that adds noise to what it sees.

If an event has the chance p without attack, it keeps at least Φ(Φ⁻¹(p) - budget / sigma) under any attack whose
perturbations over the episode have an l2 norm within the budget. The events here are "the return is at least x".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads its submodules on first use

from robench.certificates.band import least_shares
from robench.errors import RunError
from robench.specs.suite import RewardFloor

IMPOSSIBLE = 1e-6  # attacked episodes that are less likely than this under a certificate falsify it


class SmoothedBounds(NamedTuple):
    """Lower bounds under any attack within the budget. None where the episodes prove nothing."""

    mean: float | None
    median: float | None


def certify(returns: Sequence[float], ratio: float, confidence: float, least: float | None) -> SmoothedBounds:
    """The bounds hold for every `ratio` together.

    Args:
        returns: Those of independent episodes of the smoothed agent, without attack.
        ratio: The attacker's budget, divided by sigma.
        confidence: The chance, over the draw of `returns`, that the bounds are true.
        least: A return that no episode can fall below. Without it the mean has no bound.
    """
    check_least(returns, least)
    falling = np.sort(np.asarray(returns, float))[::-1]
    shares = scipy.special.ndtr(scipy.special.ndtri(least_shares(len(falling), confidence)) - ratio)
    median = float(falling[shares > 0.5][0]) if shares[-1] > 0.5 else least
    return SmoothedBounds(None if least is None else least - float(np.diff(falling, append=least) @ shares), median)


def check_least(returns: Sequence[float], least: float | None) -> None:
    if least is not None and min(returns) < least - 1e-9 * abs(least):
        raise RunError(
            f"an episode's return was {min(returns):g}, below the least return of {least:g}; "
            "correct --least-return, or the task's floor in the suite"
        )


def contradicts(attacked: Sequence[float], bounds: SmoothedBounds) -> bool:
    """Whether so many attacked episodes ended below the certified median that chance cannot explain it."""
    if bounds.median is None:
        return False
    reached = sum(value >= bounds.median for value in attacked)
    return bool(scipy.stats.binom.cdf(reached, len(attacked), 0.5) < IMPOSSIBLE)


def least_return(floor: RewardFloor | None, time_limit: float) -> float | None:
    """The least that a whole episode can earn by the task's `floor`, if that is finite."""
    if floor is None:
        return None
    least = floor.step * (time_limit if floor.step < 0 else 1)
    if floor.losses is not None:
        least = max(least, -floor.losses)
    return float(least) if np.isfinite(least) else None
