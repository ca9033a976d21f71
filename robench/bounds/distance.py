"""Branch and bound on the distance of a network's squashed outputs from their clean values.

The norm of each output's own extreme overstates that distance, since no one input attains them all. Here a *part* is
a box of inputs together with a box of outputs, and stands for those of the inputs whose outputs lie in the second box.
Over the output box the squared distance lies below a linear function of the outputs, and one backward pass bounds that
function over the input box. The parts with the largest bounds are halved, along an input or an output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robench.bounds import costs, split
from robench.bounds.activations import Activation, Relu, SlopedRelu, Square
from robench.bounds.backward import both_signs, upper_bounds
from robench.bounds.cuts import halves, influence
from robench.bounds.engine import intervals, refined
from robench.bounds.folding import folded
from robench.bounds.layers import Interval, Layer, dot

HALVED_A_ROUND = 256
CLOSE_ENOUGH = 2e-3  # a bound within this share of an attained squared distance is left alone
NEARLY_LINEAR = 0.15  # an output is worth halving while its two linear bounds are closer than this share of its range
STRIPS = 16  # into which an output's range is cut, to drop its useless ends
ROUNDING = 1e-9


@dataclass(frozen=True)
class Distance:
    """The l2 norm of `weights * (squash(outputs) - squash(clean))`. `squash` never decreases."""

    squash: Activation
    weights: Tensor
    clean: Tensor

    def changes(self, outputs: Tensor) -> Tensor:
        return self.weights * (self.squash.apply(outputs) - self.squash.apply(self.clean))

    def largest_squared(self, low: Tensor, high: Tensor) -> Tensor:
        return Square().interval(self.changes(low), self.changes(high))[1].sum(-1)

    def narrowed(self, low: Tensor, high: Tensor, level: float) -> Interval:
        """The boxes without those of their ends in which the squared distance cannot exceed `level`."""
        shares = torch.linspace(0, 1, STRIPS + 1, dtype=low.dtype, device=low.device)
        edges = torch.lerp(low, high, shares[:, None, None])
        squares = self.changes(edges).square()
        largest = squares.amax(0)
        useless = torch.maximum(squares[:-1], squares[1:]) + (largest.sum(1, keepdim=True) - largest) <= level
        first, last = high.where(useless, edges[:-1]).amin(0), low.where(useless, edges[1:]).amax(0)
        return first, torch.maximum(first, last)

    def line_above(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Slopes and offsets of a line above each output's squared change, between `low` and `high`.

        The square lies below its chord, and the squashing between two lines.
        """
        least, most, lines = self.changes(low), self.changes(high), self.squash.lines(low, high)
        chord = (least + most) * self.weights
        slope = torch.where(chord > 0, lines.upper_slope, lines.lower_slope)
        offset = torch.where(chord > 0, lines.upper_offset, lines.lower_offset)
        return chord * slope, chord * (offset - self.squash.apply(self.clean)) - least * most


class Parts(NamedTuple):
    """Each row of `lower` and `upper` holds a box of inputs, followed by a box of outputs."""

    lower: Tensor
    upper: Tensor
    bounds: Tensor  # on the squared distance
    cuts: Tensor  # the coordinate along which to halve the part


def _where_above(box: Interval, slopes: Tensor, excess: Tensor) -> Interval:
    """The box around the points at which linear functions are all within `excess` (parts, functions) of their tops."""
    (lower, upper), room = box, excess.clamp(min=0)[..., None] / slopes.abs()
    below, above = (room.where(side, torch.inf).amin(1) for side in (slopes > 0, slopes < 0))
    least, most = torch.maximum(lower, upper - below), torch.minimum(upper, lower + above)
    return torch.minimum(least, most), torch.maximum(least, most)


class _Search:
    def __init__(
        self, layers: Sequence[Layer], distance: Distance, inputs: int, attained: float, seconds: float
    ) -> None:
        self.layers, self.distance, self.inputs = layers, distance, inputs
        self.attained, self.clock = attained**2, costs.Clock(seconds)

    @property
    def level(self) -> float:
        """The result is at least this, so whatever lies below it may be dropped."""
        return self.attained * (1 + CLOSE_ENOUGH)

    def bound(self, lower: Tensor, upper: Tensor, inherited: Tensor) -> Parts:
        inputs, distance = self.inputs, self.distance
        box = lower[:, :inputs], upper[:, :inputs]
        chain, boxes = refined(self.layers, *box)
        chain = [SlopedRelu() if isinstance(layer, Relu) else layer for layer in chain]

        # Each output and its negative lie below a linear function of the inputs, whose largest value is its top.
        a, constant, end = both_signs(chain, boxes[-1][0])
        tops, slopes = upper_bounds(chain[:end], boxes, a, 0)
        tops, slopes = (tops + constant).expand(len(lower), -1), slopes.expand(len(lower), -1, -1)
        high, negated_low = torch.minimum(tops, split.signed(boxes[-1])).chunk(2, 1)
        low, high = torch.maximum(lower[:, inputs:], -negated_low), torch.minimum(upper[:, inputs:], high)
        empty = (low > high + ROUNDING * (1 + high.abs())).any(1)
        low, high = distance.narrowed(torch.minimum(low, high), torch.maximum(low, high), self.level)

        by_output, offsets = distance.line_above(low, high)
        top, by_input = upper_bounds(chain, boxes, by_output[:, None], 0)
        top = top + offsets.sum(1, keepdim=True)
        bounds = torch.minimum(torch.minimum(top[:, 0], distance.largest_squared(low, high)), inherited)

        corners = torch.where(by_input[:, 0] > 0, box[1], box[0])
        reached = intervals(chain, corners, corners)[-1][0]
        self.attained = max(self.attained, float(distance.changes(reached).square().sum(1).max()))
        excess = torch.cat([top - self.level, tops - torch.cat([low, -high], 1)], 1)
        least, most = _where_above(box, torch.cat([by_input, slopes], 1), excess + ROUNDING * excess.abs())

        reached = reached.clamp(low, high)
        gaps = by_output * reached + offsets - distance.changes(reached).square()
        looseness = (tops - dot(slopes.abs(), (box[1] - box[0]) / 2)).unflatten(1, (2, -1)).sum(1)
        gaps = gaps.where(looseness < NEARLY_LINEAR * (high - low), 0)
        promise = influence(chain, boxes, by_output[:, None])[:, 0] * (most - least)
        # Halving an output closes most of its gap, and halving an input about its share of the excess.
        prefers_output = gaps.amax(1) * promise.sum(1) > excess[:, 0] * promise.amax(1)
        cuts = torch.where(prefers_output, inputs + gaps.argmax(1), promise.argmax(1))

        seconds = split.round_cost(chain, boxes, slopes) + costs.backward_pass(chain, len(lower), 2)
        seconds += costs.influence(chain, len(lower), 1)
        self.clock.add_round(seconds + 2 * (costs.CURVED_LAYER + costs.CURVED_UNIT * low.numel()), len(lower))
        return Parts(torch.cat([least, low], 1), torch.cat([most, high], 1), bounds.masked_fill(empty, 0), cuts)


@torch.no_grad()
def largest_distance(
    layers: Sequence[Layer], distance: Distance, box: Interval, outputs: Interval, attained: float, seconds: float
) -> Tensor:
    """A bound on the distance over one box (1, inputs), whose outputs are known to lie in `outputs`.

    `layers` and `box` must be as `split.splittable` gives them. `attained` is a distance that some input is believed
    to reach. It saves work, and cannot make the bound false.
    """
    if not split.is_affordable(layers, box, seconds):
        return distance.largest_squared(*outputs)[0].sqrt()
    search = _Search(folded(layers, *box), distance, box[0].shape[1], attained, seconds)
    lower, upper = (torch.cat(sides, 1) for sides in zip(box, outputs, strict=True))
    parts = search.bound(lower, upper, distance.largest_squared(*outputs))
    while True:
        order = parts.bounds.argsort(descending=True)
        order = order[~(parts.bounds[order] <= search.level)]  # NaN stays, and shows in the result
        if not (count := search.clock.affordable(min(len(order), HALVED_A_ROUND))):
            return parts.bounds.amax().clamp(min=search.level).sqrt()
        chosen, rest = order[:count], order[count:]
        halved = halves(parts.lower[chosen], parts.upper[chosen], parts.cuts[chosen])
        new = search.bound(*halved, parts.bounds[chosen].repeat(2))
        parts = Parts(*(torch.cat([old[rest], more]) for old, more in zip(parts, new, strict=True)))
