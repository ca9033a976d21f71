"""The rule of the worst case. Tables, witnesses, the search and the gate all take it from here."""

import numpy as np
from numpy.typing import ArrayLike


def lowest(returns: ArrayLike, per_seed: bool) -> list[int]:
    """Choose, for each seed, the cell whose episode counts. `returns` has the shape (cells, seeds).

    An attacker may choose for each start state, so with `per_seed` each seed counts its lowest episode. But where
    anything is random after the reset, that choice would see future draws, so the cell of the lowest mean counts.
    A missing return always counts, and so does the first of several equal ones.
    """
    table = np.asarray(returns, float)
    if per_seed:
        return [int(index) for index in table.argmin(axis=0)]
    return [int(table.sum(axis=1).argmin())] * table.shape[1]
