"""Element-wise functions, each held between two straight lines over an interval."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from robench.bounds.layers import Interval, dot

TINY = 1e-12


class Lines(NamedTuple):
    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor


class Activation:
    """A function that never decreases, unless it overrides `interval`.

    Any slope gives a sound line once its offset is the extreme of `f(x) - slope * x`, and that extreme lies at
    an end of the interval or at one of the function's `turning_points`. So `slopes` only decides tightness.
    """

    def apply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        """Every kink, and every point at which the derivative equals `slope`."""
        raise NotImplementedError

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (self.apply(upper) - self.apply(lower)) / (upper - lower).clamp(min=TINY)

    def slopes(self, lower: Tensor, upper: Tensor) -> Interval:
        """The slopes of the lower and the upper line."""
        chord = self.chord(lower, upper)
        return chord, chord

    def lines(self, lower: Tensor, upper: Tensor) -> Lines:
        def gaps(slope: Tensor) -> Tensor:
            inside = [point.clamp(lower.detach(), upper.detach()) for point in self.turning_points(slope.detach())]
            points = torch.stack([lower, upper, *inside])
            return self.apply(points) - slope * points

        below, above = self.slopes(lower.detach(), upper.detach())
        return Lines(below, gaps(below).amin(0), above, gaps(above).amax(0))

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        return self.apply(lower), self.apply(upper)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        lines = self.lines(lower, upper)
        positive = a.relu()
        inputs = torch.addcmul(
            a * lines.lower_slope.unsqueeze(1), positive, (lines.upper_slope - lines.lower_slope).unsqueeze(1)
        )
        return inputs, dot(a, lines.lower_offset) + dot(positive, lines.upper_offset - lines.lower_offset)


class Relu(Activation):
    """The chord from above; from below, whichever of the two pieces is longer (Zhang et al., NeurIPS 2018)."""

    def apply(self, x: Tensor) -> Tensor:
        return x.relu()

    def _pieces(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, right = (-lower).relu(), upper.relu()
        above = right / (left + right).clamp(min=torch.finfo(lower.dtype).tiny ** 0.5)
        return above.detach().round(), above, above * left

    def lines(self, lower: Tensor, upper: Tensor) -> Lines:
        below, above, offset = self._pieces(lower, upper)
        return Lines(below, torch.zeros_like(offset), above, offset)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        below, above, offset = self._pieces(lower, upper)
        positive = a.relu()
        return torch.addcmul(a * below.unsqueeze(1), positive, (above - below).unsqueeze(1)), dot(positive, offset)


class SlopedRelu(Relu):
    """Where neither piece is much longer, the lower line lies between the two, which is tighter for some outputs."""

    def _pieces(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, above, offset = super()._pieces(lower, upper)
        return (8 * above - 3.5).clamp(0, 1), above, offset


class Tanh(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return x.tanh()

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        point = slope.clamp(TINY**2, 1).rsqrt().acosh()
        return [point, -point]

    def slopes(self, lower: Tensor, upper: Tensor) -> Interval:
        return self._envelope_slope(-upper, -lower), self._envelope_slope(lower, upper)

    def _envelope_slope(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The slope, at the interval's middle, of the least concave function above tanh."""
        middle = (lower + upper) / 2
        tangent = 1 - middle.tanh().square()
        touch = upper  # moves to where a line from the left end touches the curve
        for _ in range(4):
            touch = torch.minimum(self.turning_points(self.chord(lower, touch))[0].maximum(lower), upper)
        on_curve = (lower >= 0) | (middle > touch)
        return torch.where(on_curve, tangent, self.chord(lower, touch)).clamp(0, 1)


@dataclass(frozen=True)
class Clamp(Activation):
    """The limits may be infinite, and may be tensors with an entry for each output."""

    low: Any
    high: Any

    def apply(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope) + self.low, torch.zeros_like(slope) + self.high]


@dataclass(frozen=True)
class LeakyRelu(Activation):
    leak: float

    def apply(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.leak)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope)]

    def slopes(self, lower: Tensor, upper: Tensor) -> Interval:
        return torch.full_like(lower, self.leak).masked_fill(upper > -lower, 1.0), self.chord(lower, upper)


@dataclass(frozen=True)
class Elu(Activation):
    alpha: float

    def apply(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope), slope.clamp(min=TINY**2).log() - math.log(self.alpha)]


class Square(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return x.square()

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [slope / 2]

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        return lower + upper

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        return torch.zeros_like(lower).clamp(lower, upper).square(), torch.maximum(lower.square(), upper.square())
