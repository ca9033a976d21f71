"""One backward pass of linear bounds (CROWN; Zhang et al., NeurIPS 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.bounds.activations import Activation
from robench.bounds.layers import Convolution, Dense, Interval, Layer, dot, reach
from robench.bounds.normalisation import OverGroups

CHUNK_ELEMENTS = 1 << 21  # of the largest coefficient tensor, which keeps memory flat


def first_mixing(layers: Sequence[Layer]) -> int | None:
    """The index of the first layer that mixes coordinates.

    The layers before it map a box exactly to a box, so a backward pass stops short of them.
    """
    mixing = (index for index, layer in enumerate(layers) if isinstance(layer, Dense | Convolution | OverGroups))
    return next(mixing, None)


def backward_bounds(layers: Sequence[Layer], boxes: Sequence[Interval]) -> Interval:
    """Bounds on the output of `layers`, given the box before each and after the last."""
    if (first := first_mixing(layers)) is None:
        return boxes[-1]
    match layers[first:]:
        case [Dense(ball=False) as inner, Activation() as activation, Dense() as outer] if (
            inner.weight.dim() == outer.weight.dim() == 2 and inner.weight.shape[1] < 4 * len(outer.weight)
        ):
            return _one_hidden_layer(inner, activation, outer, boxes[first], boxes[first + 1])
    output = boxes[-1][0]
    a, constant, end = both_signs(layers, output)
    size = max(1, CHUNK_ELEMENTS // max(lower.numel() for lower, _ in boxes[first:]))
    parts = [upper_bounds(layers[:end], boxes, part, first)[0] for part in a.split(size, dim=1)]
    high, negated_low = (torch.cat(parts, dim=1) + constant).chunk(2, 1)
    return -negated_low.reshape(output.shape), high.reshape(output.shape)


def both_signs(layers: Sequence[Layer], output: Tensor) -> tuple[Tensor, Tensor, int]:
    """`(a, constant, end)`, such that the outputs and their negatives are `a · y + constant` for y = `layers[:end]`.

    An upper bound on a negative is a lower bound on the output, so one backward pass gives both.
    """
    if isinstance(last := layers[-1], Dense) and len(layers) - 1 != first_mixing(layers):
        a, constant, end = last.weight.reshape(-1, *last.weight.shape[-2:]), last.bias, len(layers) - 1
    else:
        eye = torch.eye(output[0].numel(), dtype=output.dtype, device=output.device)
        a, constant, end = eye.reshape(1, -1, *output.shape[1:]), eye.new_zeros(len(eye)), len(layers)
    return torch.cat([a, -a], dim=1), torch.cat([constant, -constant], dim=-1), end


def upper_bounds(layers: Sequence[Layer], boxes: Sequence[Interval], a: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Upper bounds (batch, functions) on `a · output`, and the coefficients on the input of `layers[first]`."""
    constant = a.new_zeros(())
    for index in reversed(range(first, len(layers))):
        a, shift = layers[index].backward(a, *boxes[index])
        constant = constant + shift
    (lower, upper), ball = boxes[first], getattr(layers[first], "ball", False)
    return dot(a, (upper + lower) / 2) + reach(a, (upper - lower) / 2, ball) + constant, a


def _one_hidden_layer(inner: Dense, activation: Activation, outer: Dense, box: Interval, hidden: Interval) -> Interval:
    """The same bounds, without the (batch, outputs, hidden) coefficients.

    With each pair of lines written as a mean and a half gap, both bounds need just two matrix products.
    """
    centre, radius, lines = (box[1] + box[0]) / 2, (box[1] - box[0]) / 2, activation.lines(*hidden)
    value, size = torch.addmm(inner.bias, centre, inner.weight.T), outer.weight.abs()
    mean, gap = (lines.upper_slope + lines.lower_slope) / 2, (lines.upper_slope - lines.lower_slope) / 2
    middle = torch.addmm(outer.bias, mean * value + (lines.upper_offset + lines.lower_offset) / 2, outer.weight.T)
    slack = gap * value + (lines.upper_offset - lines.lower_offset) / 2
    factors, moving, relaxed = [mean, gap, inner.weight.T, radius, outer.weight, size], slice(None), slice(None)
    if not any(factor.requires_grad for factor in factors):
        # Inputs that cannot move, and units whose two lines are parallel, add nothing to the large products.
        moving, relaxed = radius.any(0), gap.any(0)  # type: ignore[assignment]
        if radius.dtype == torch.float64 and radius.is_cpu:
            # Single precision halves the time. A sum of n terms errs by at most n roundings of their sizes' sum,
            # given `full_precision`, which is in force wherever the boxes are in double precision.
            error = (sum(inner.weight.shape) + 16) * torch.finfo(torch.float32).eps / 2
            slack = slack + error * (mean.abs() + gap.abs()) * (hidden[1] - hidden[0]) / 2
            factors = [factor.float() for factor in factors]
    slack = slack @ size.T
    mean, gap, first, radius, second, size = factors
    first, radius, second, size = first[moving], radius[:, None, moving], second.T, size[:, relaxed].T
    lows, highs, rows = [], [], max(1, CHUNK_ELEMENTS // 8 // max(1, len(first) * max(second.shape)))
    for means, gaps, radii in zip(mean.split(rows), gap[:, relaxed].split(rows), radius.split(rows), strict=True):
        one, other = (means[:, None] * first) @ second, (gaps[:, None] * first[:, relaxed]) @ size
        lows.append(radii @ (one - other).abs())
        highs.append(radii @ (one + other).abs())
    return middle - slack - torch.cat(lows).squeeze(1), middle + slack + torch.cat(highs).squeeze(1)
