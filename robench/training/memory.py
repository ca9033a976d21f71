"""Limits on a recipe's products, such as batch size times layer width. Trainers check them before they allocate."""

from collections.abc import Sequence
from itertools import pairwise

from robench.errors import InputError

MAX_WEIGHTS = 200_000_000
MAX_UPDATE_BYTES = 16 << 30


def dense_weights(sizes: Sequence[int]) -> int:
    """The number of weights and biases in linear layers of these sizes."""
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))


def check_weights(count: int, keys: str) -> None:
    """Refuse networks of `count` weights in all if that is too many. `keys` names the settings to lower."""
    if count > MAX_WEIGHTS:
        raise InputError(f"the networks would have {count:,} weights, and the limit is {MAX_WEIGHTS:,}; lower {keys}")


def check_update(numbers: int, keys: str) -> None:
    """Refuse an update that holds about this many 32-bit `numbers` at once, if that is too many."""
    if (size := 4 * numbers) > MAX_UPDATE_BYTES:
        raise InputError(
            f"one update would take about {size / 2**30:,.1f} GB, and the limit is {MAX_UPDATE_BYTES >> 30}; "
            f"lower {keys}"
        )
