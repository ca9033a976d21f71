"""What it means to keep a share of the clean return, whatever that return's sign."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def least_returns(clean: ArrayLike, random: float, keep: float) -> NDArray[np.float64]:
    """For each clean episode, the return that keeps the share `keep` of it. Their mean is the least mean return.

    An agent may lose `1 - keep` of what is at stake. That is the size of its clean returns, so a return of 1000 may
    fall to 800 and a cost of 10 may grow to 12. Where its lead over a `random` policy's mean return is smaller, only
    that lead is at stake. So a random policy can make the rule stricter, but however bad it is, never laxer.
    """
    returns = np.asarray(clean, dtype=np.float64)
    sizes = np.abs(returns)
    leads = returns - random
    at_stake = leads if 0 < leads.mean() < sizes.mean() else sizes
    return returns - (1 - keep) * at_stake


def share_kept(returns: ArrayLike, clean: ArrayLike, random: float) -> float:
    """The `keep` at which `returns` just meet `least_returns`. Of a clean return of 0, any loss leaves nothing."""
    clean_mean = float(np.mean(np.asarray(clean)))
    lost = clean_mean - float(np.mean(np.asarray(returns)))
    at_stake = clean_mean - float(least_returns(clean, random, keep=0).mean())
    if at_stake == 0:
        return 1.0 if lost <= 0 else 0.0
    return 1 - lost / at_stake
