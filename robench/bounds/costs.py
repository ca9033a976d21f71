"""Estimates, in seconds on one busy core, of what the steps of a branch and bound take.

A search counts these and never reads a clock, so that it gives the same bounds on every run.
"""

from collections.abc import Sequence

from torch import Tensor

from robench.bounds.activations import Activation, Relu
from robench.bounds.layers import Affine, Dense, Interval, Layer

PRODUCT = 9e-11  # one multiplication inside a matrix product
COEFFICIENT = 7e-9  # the element-wise work on one coefficient of a backward pass
STRAIGHT_UNIT, CURVED_UNIT = 4e-8, 5e-7  # fitting two lines to one unit of an activation
STRAIGHT_LAYER, CURVED_LAYER = 6e-5, 7e-4  # torch's overhead for passing through a layer, whatever the batch
WEIGHT = 3e-9  # reading or copying one weight
ROUND = 2e-3  # the overhead of one round of halving


def backward_pass(layers: Sequence[Layer], boxes: int, functions: int) -> float:
    """For this many `functions` over each of the `boxes`."""
    seconds, width = 0.0, 0
    for layer in layers:
        if isinstance(layer, Dense):
            width, inputs = layer.weight.shape[-2:]
            seconds += WEIGHT * width * inputs + boxes * functions * inputs * (PRODUCT * width + COEFFICIENT)
        if isinstance(layer, Dense | Affine):
            seconds += STRAIGHT_LAYER
        elif isinstance(layer, Relu):
            seconds += STRAIGHT_LAYER + STRAIGHT_UNIT * boxes * width
        else:
            seconds += CURVED_LAYER + CURVED_UNIT * boxes * width
    return seconds


def refining(layers: Sequence[Layer], boxes: Sequence[Interval]) -> float:
    """For `engine.refined`, given the layers and their boxes."""
    rows = len(boxes[0][0])
    seconds = backward_pass(layers, rows, 2)
    for index in range(1, len(layers) - 1):
        if not isinstance(layers[index], Activation | Affine):
            low, high = boxes[index + 1]
            units = int(((low < 0) & (high > 0)).any(0).sum()) if isinstance(layers[index + 1], Relu) else low.shape[1]
            seconds += backward_pass(layers[:index], rows, 2 * units)
            if index > 2 or boxes[0][0].shape[1] >= 4 * units:  # beyond the short cut for one hidden layer
                seconds += COEFFICIENT * 2 * units * boxes[index][0].numel()
    return seconds


def influence(layers: Sequence[Layer], boxes: int, functions: int) -> float:
    """For `cuts.influence`, which passes the coefficients and their blame down the layers, and the widths up."""
    return backward_pass(layers, boxes, 2 * functions + 1)


def bookkeeping(slopes: Tensor) -> float:
    """For choosing where to halve the parts, from their linear bounds' `slopes`."""
    return ROUND + COEFFICIENT * (4 * slopes.numel() + 40 * slopes[:, 0].numel())


class Clock:
    """The estimated time that a search has `spent`, and how many parts it can still afford."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.spent, self._each = seconds, 0.0, 0.0

    def add_round(self, seconds: float, parts: int) -> None:
        self.spent, self._each = self.spent + seconds, seconds / parts

    def affordable(self, wanted: int) -> int:
        """How many parts to halve, if each half costs what a part of the last round did."""
        return max(0, min(wanted, int((self.seconds - self.spent) / (2 * self._each))))
