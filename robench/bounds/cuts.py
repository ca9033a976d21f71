"""Choosing where to halve a box of inputs. A poor choice costs tightness, and never soundness."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.bounds.activations import Activation
from robench.bounds.layers import Dense, Interval, Layer

SLOPE_WEIGHT = 0.3  # of an input's own effect on the bound, beside the looseness that it causes
TINY = 1e-30


def influence(layers: Sequence[Layer], boxes: Sequence[Interval], a: Tensor) -> Tensor:
    """How much the bounds on `a · output` stand to gain, for each unit of width taken off each input.

    An activation loosens a bound by its coefficient times the gap between its two lines, near zero, where it bends.
    That blame is passed down through each linear layer, whose inputs share it as they share in its outputs' widths.
    The result has the shape (boxes, functions, inputs).
    """
    blame = None  # until an activation has been passed
    for index in reversed(range(len(layers))):
        layer, (lower, upper) = layers[index], boxes[index]
        if isinstance(layer, Activation):
            lines, bend = layer.lines(lower, upper), torch.zeros_like(lower).clamp(lower, upper)
            gap = (lines.upper_slope - lines.lower_slope) * bend + lines.upper_offset - lines.lower_offset
            own = a.abs() * gap[:, None]
            blame = own if blame is None else blame + own
        elif isinstance(layer, Dense) and blame is not None:
            width, sizes = (upper - lower)[:, None], layer.weight.abs()
            blame = (blame / (width @ sizes.T).clamp(min=TINY)) @ sizes * width
        a, _ = layer.backward(a, lower, upper)
    width = (upper - lower)[:, None]
    return SLOPE_WEIGHT * a.abs() + (0 if blame is None else blame / width.clamp(min=TINY))


def halves(lower: Tensor, upper: Tensor, cuts: Tensor) -> Interval:
    """The lower halves of the boxes along the coordinates `cuts`, followed by the upper halves."""
    cut, middle = torch.arange(lower.shape[1], device=lower.device) == cuts[:, None], (lower + upper) / 2
    return torch.cat([lower, middle.where(cut, lower)]), torch.cat([middle.where(cut, upper), upper])
