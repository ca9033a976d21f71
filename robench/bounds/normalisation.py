"""The two halves of LayerNorm: subtracting the mean, and dividing by the root mean square.

Both act on each group of values along the last axes, whose sizes are `shape`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.bounds.activations import Square
from robench.bounds.layers import Interval


@dataclass(frozen=True)
class OverGroups:
    shape: tuple[int, ...]

    def _groups(self, x: Tensor, leading: int = 1) -> Tensor:
        """`x` as (*leading axes, groups, values)."""
        if tuple(x.shape[leading:][-len(self.shape) :]) != self.shape:
            raise RuntimeError(f"a LayerNorm over {list(self.shape)} gets {list(x.shape[leading:])}")
        return x.reshape(*x.shape[:leading], -1, math.prod(self.shape))


class SubtractMean(OverGroups):
    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        centre, radius = self._groups((upper + lower) / 2), self._groups((upper - lower) / 2)
        centre = centre - centre.mean(-1, keepdim=True)
        radius = radius * (1 - 2 / radius.shape[-1]) + radius.mean(-1, keepdim=True)
        return (centre - radius).reshape(lower.shape), (centre + radius).reshape(lower.shape)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        groups = self._groups(a, leading=2)
        return (groups - groups.mean(-1, keepdim=True)).reshape(a.shape), a.new_zeros(())


@dataclass(frozen=True)
class DivideByRms(OverGroups):
    """`x * gain`, where `gain = 1 / sqrt(power + eps)` and `power` is the mean of x² over the group."""

    eps: float

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        """Exact over the box: an output rises with its own input, and shrinks as the others grow."""
        low, high = self._groups(lower), self._groups(upper)
        others_least, others_most = (
            (squares.sum(-1, keepdim=True) - squares).clamp(min=0) for squares in Square().interval(low, high)
        )

        def output(own: Tensor, others: Tensor) -> Tensor:
            return (own * ((own.square() + others) / own.shape[-1] + self.eps).rsqrt()).reshape(lower.shape)

        return (
            output(low, torch.where(low < 0, others_least, others_most)),
            output(high, torch.where(high > 0, others_least, others_most)),
        )

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """A plane above each group's `a · output`, or a constant where that is lower at the box's centre."""
        groups = self._groups(a, leading=2)
        low, high, least, most = (self._groups(x)[:, None] for x in (lower, upper, *self.interval(lower, upper)))
        slopes, at_centre = self._plane(groups, low, high)
        constant = torch.minimum(
            _sum(groups * torch.where(groups > 0, most, least)),
            groups.norm(dim=-1, keepdim=True) * math.sqrt(groups.shape[-1]),  # no output is longer than this root
        )
        slopes = torch.where(at_centre < constant, slopes, 0)
        offsets = torch.minimum(at_centre, constant) - _sum(slopes * (high + low) / 2)
        return slopes.reshape(len(slopes), *a.shape[1:]), offsets.sum((2, 3))

    def _plane(self, a: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes of a plane above `a · x * gain`, and its value at the centre.

        With `x = centre + d`, the function is `(a · centre) * gain + (a · d) * gain`. In the second term the gain
        is its middle value, give or take its spread. In the first it is convex in the power, so it lies between a
        tangent and the chord; and the power lies between its own tangent and that plus the mean of radius².
        """
        centre, radius = (high + low) / 2, (high - low) / 2
        least, most = (squares.mean(-1, keepdim=True) + self.eps for squares in Square().interval(low, high))
        power = centre.square().mean(-1, keepdim=True) + self.eps
        largest_gain, smallest_gain, gain = least.rsqrt(), most.rsqrt(), power.rsqrt()

        chord = -(largest_gain * smallest_gain) / (least.sqrt() + most.sqrt())
        tangent = -(gain**3) / 2
        gain_above = largest_gain + chord * (power - least)
        gain_below = gain + tangent * radius.square().mean(-1, keepdim=True)

        weight = _sum(a * centre)
        by_power = weight * torch.where(weight > 0, chord, tangent)
        slopes = a * (largest_gain + smallest_gain) / 2 + by_power * 2 * centre / centre.shape[-1]
        spread = _sum(a.abs() * radius) * (largest_gain - smallest_gain) / 2
        return slopes, weight * torch.where(weight > 0, gain_above, gain_below) + spread


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)
