"""`crown` for the commonest actor, two hidden ReLU layers, in NumPy and without gradients.

Values at the boxes' centres are in double precision. The large products only carry deviations from those, so they
are done in single precision, and a bound on their rounding is added: a sum of n terms errs by at most n roundings
of the sum of their sizes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robench.bounds.activations import Relu
from robench.bounds.layers import Dense, Interval, Layer
from robench.nn.products import linear

Array = NDArray[Any]
CHUNK_ELEMENTS = 1 << 18
SMALL = 5000  # with no more live weights than this in the middle, single precision would save nothing


class _Hidden(NamedTuple):
    """A ReLU layer over the range `centre` ± `radius` of its inputs."""

    centre: Array
    radius: Array
    above: Array  # the chord's slope
    middle: Array  # the chord's value at the centre, which is also the middle of the outputs' range
    reach: Array  # half that range

    @classmethod
    def over(cls, centre: Array, radius: Array) -> "_Hidden":
        low, high = np.maximum(centre - radius, 0), np.maximum(centre + radius, 0)
        above = high / (high + np.maximum(radius - centre, 0) + 1e-300)
        return cls(centre, radius, above, (high + low) / 2, (high - low) / 2)

    def below(self, sloped: bool) -> Array:
        """The lower line's slope, as `Relu` or as `SlopedRelu` has it."""
        return np.minimum(np.maximum(8 * self.above - 3.5, 0), 1) if sloped else self.above.round()

    def lines(self, sloped: bool, like: Array) -> tuple[Array, Array, Array]:
        """The two lines' mean slope, half the slopes' difference, and half their distance at the centre."""
        below = self.below(sloped)
        mean, gap, half = (self.above + below) / 2, (self.above - below) / 2, (self.middle - below * self.centre) / 2
        return _cast_like(like, mean), _cast_like(like, gap), _cast_like(like, half)


def _cast_like(like: Array, values: Array) -> Array:
    return values.astype(like.dtype, order="C")


def _times(rows: Array, weight: Array) -> Array:
    """`rows @ weight.T` for `rows` of shape (batch, functions, inputs)."""
    flat = rows.reshape(len(rows) * rows.shape[1], rows.shape[2])
    product: Array = linear(torch.from_numpy(flat), torch.from_numpy(weight), None).numpy()
    return product.reshape(*rows.shape[:2], len(weight))


def _live_units(centre: Array, radius: Array) -> Array:
    """The ReLU units that are not known to be off in every row. NaN is kept, so that it shows in the bounds."""
    return np.flatnonzero(~((centre + radius).max(0) <= 0))


def _row_chunks(rows: int, row_size: int) -> list[slice]:
    size = max(1, CHUNK_ELEMENTS // max(1, row_size))
    return [slice(first, first + size) for first in range(0, rows, size)]


def shallow_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> Interval | None:
    """Bounds over boxes in double precision, or None if this is not such a network."""
    match layers:
        case [Dense(ball=False) as one, Relu(), Dense() as two, Relu(), Dense() as three] if three.weight.dim() == 2:
            tensors = [lower, upper, *(part for layer in (one, two, three) for part in (layer.weight, layer.bias))]
        case _:
            return None
    if (
        not lower.is_cpu
        or lower.dtype != torch.float64
        or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
    ):
        return None
    with np.errstate(all="ignore"):
        low, high = _bounds(*(tensor.detach().numpy() for tensor in tensors))
    return (torch.from_numpy(low), torch.from_numpy(high)) if np.isfinite(high - low).all() else None


def _bounds(
    lower: Array, upper: Array, w1: Array, b1: Array, w2: Array, b2: Array, w3: Array, b3: Array
) -> tuple[Array, Array]:
    """`w1` to `b3` are the three linear layers' weights and biases."""
    # Intervals through both hidden layers, without the units that are always off and the inputs that cannot move.
    radius = (upper - lower) / 2
    centre1, radius1 = (upper + lower) / 2 @ w1.T + b1, radius @ np.abs(w1.T)
    units = _live_units(centre1, radius1)
    first, w2, moving = _Hidden.over(centre1.take(units, 1), radius1.take(units, 1)), w2.take(units, 1), radius.any(0)
    inputs = w1[units].T[moving]
    centre2, radius2 = first.middle @ w2.T + b2, first.reach @ np.abs(w2).T
    units = _live_units(centre2, radius2)
    centre2, radius2, w2, w3 = centre2.take(units, 1), radius2.take(units, 1), w2[units], w3[:, units]
    w2 = w2.astype(np.float32) if w2.size > SMALL else w2
    inputs, radius = _cast_like(w2, inputs), _cast_like(w2, radius[:, moving])
    error = float(np.finfo(w2.dtype).eps) / 2 * (sum(w2.shape) + len(inputs) + 16)

    # A backward pass tightens the second layer's units that may have either sign.
    low, high = centre2 - radius2, centre2 + radius2
    if len(units := np.flatnonzero(((low < 0) & (high > 0)).any(0))):
        down, up = _deviations(first, inputs, radius, w2[units])
        centre, slack = centre2[:, units], 3 * error * radius2[:, units]  # the terms' sizes sum to at most 3 radii
        low[:, units] = np.maximum(low[:, units], centre - down - slack)
        high[:, units] = np.minimum(high[:, units], centre + up + slack)
    second = _Hidden.over((high + low) / 2, (high - low) / 2)

    # Upper bounds on the outputs and their negatives: the best of the interval and of two backward passes.
    signed = np.concatenate([w3, -w3])
    plus, minus = signed.clip(min=0), signed.clip(max=0)
    best = second.middle @ signed.T + second.reach @ np.abs(signed).T
    for sloped in (False, True):
        below = second.below(sloped)
        fixed = (second.middle + second.above * (centre2 - second.centre)) @ plus.T + below * centre2 @ minus.T
        fixed += error * (np.maximum(second.above, below) * radius2) @ np.abs(signed).T
        slopes = _cast_like(w2, second.above), _cast_like(w2, below)
        signs = _cast_like(w2, plus), _cast_like(w2, minus)
        best = np.minimum(best, fixed + _rises(first, sloped, inputs, radius, w2, slopes, signs, error))
    return b3 - best[:, len(w3) :], b3 + best[:, : len(w3)]


def _deviations(first: _Hidden, inputs: Array, radius: Array, w2: Array) -> tuple[Array, Array]:
    """How far down and up the second layer's inputs can be from those at the middle of the first's outputs."""
    mean, gap, half = first.lines(False, w2)
    relaxed = np.flatnonzero(half.any(0) | gap.any(0))
    gap, half, their_inputs, their_weights = (values.take(relaxed, 1) for values in (gap, half, inputs, w2))
    sizes = np.abs(their_weights)
    down, up = half @ (sizes + their_weights).T, half @ (sizes - their_weights).T
    for rows in _row_chunks(len(mean), len(inputs) * max(w2.shape)):
        one, other = _times(mean[rows, None] * inputs, w2), _times(gap[rows, None] * their_inputs, sizes)
        up[rows] += (radius[rows, None] @ np.abs(both := one + other, out=both))[:, 0]
        down[rows] += (radius[rows, None] @ np.abs(np.subtract(one, other, out=one), out=one))[:, 0]
    return down, up


def _rises(
    first: _Hidden,
    sloped: bool,
    inputs: Array,
    radius: Array,
    w2: Array,
    slopes: Sequence[Array],
    signs: Sequence[Array],
    error: float,
) -> Array:
    """How far each output, with the second layer's lines in place of its ReLUs, can rise from the first's middle."""
    (mean, gap, half), functions = first.lines(sloped, w2), len(signs[0])
    padded = half + _cast_like(w2, error * (first.above * first.radius + 4 * first.reach))
    rises = []
    for rows in _row_chunks(len(mean), functions * max(w2.shape)):
        a = slopes[0][rows, None] * signs[0] + slopes[1][rows, None] * signs[1]
        a = _times(a, w2.T)
        size = np.abs(a)
        rise = size @ padded[rows, :, None] - a @ half[rows, :, None]
        a *= mean[rows, None]
        a += np.multiply(size, gap[rows, None], out=size)
        rises.append((rise + np.abs(_times(a, inputs)) @ radius[rows, :, None])[..., 0])
    return np.concatenate(rises)
