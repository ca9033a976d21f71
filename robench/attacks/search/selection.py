"""Which branches of a search go on. Each function ranks the branches of one seed, the most promising first."""

from collections.abc import Iterable, Sequence

import numpy as np

from robench.envs.stepper import Array


def extremes(states: Array, rng: np.random.Generator) -> list[int]:
    """The branches with the highest or the lowest value of some coordinate, in random order."""
    varied = states[:, np.ptp(states, axis=0) > 0]
    order: list[int] = rng.permutation(np.concatenate([varied.argmin(0), varied.argmax(0)])).tolist()
    return order


def spread_out(states: Array, first: int, count: int) -> list[int]:
    """A farthest-point sample: each next branch is the one farthest from all that come before it."""
    distances = np.full(len(states), np.inf)
    order = [first]
    for _ in range(count - 1):
        distances = np.minimum(distances, np.square(states - states[order[-1]]).sum(1))
        order.append(int(distances.argmax()))
    return order


def distinct(states: Array, totals: Array) -> Array:
    """Of the branches that are in one state, only that with the lowest return so far. The lowest come first."""
    firsts: dict[bytes, int] = {}
    for index in totals.argsort(kind="stable").tolist():
        firsts.setdefault(states[index].tobytes(), index)
    return np.array(list(firsts.values()), int)


def take_turns(rankings: Iterable[Sequence[int]], count: int) -> list[int]:
    """Up to `count` branches. The rankings take turns, and each names its best branch that is not yet taken."""
    taken: dict[int, None] = {}
    untaken = [(branch for branch in ranking if branch not in taken) for ranking in rankings]
    while untaken and len(taken) < count:
        ranking = untaken.pop(0)
        if (branch := next(ranking, None)) is not None:
            taken[int(branch)] = None
            untaken.append(ranking)
    return list(taken)
