"""The smooth relatives of ReLU: SiLU, GELU and Softplus."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from robench.bounds.activations import Activation, Lines
from robench.bounds.layers import Interval

BISECTIONS = 10  # more would tighten the lines a little; they are sound after any number
STRAIGHT_FROM = 12.0  # beyond this distance from zero the functions are all but straight


class Gated(Activation):
    """`x` times a gate that opens from 0 to 1.

    Such a function dips below zero, to its minimum at `lowest_at`. It is convex between -`inflection` and
    `inflection`, and concave on either side.
    """

    lowest_at: ClassVar[float]
    inflection: ClassVar[float]

    def derivative(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        lowest = torch.full_like(lower, self.lowest_at).clamp(lower, upper)
        return self.apply(lowest), torch.maximum(self.apply(lower), self.apply(upper))

    def slopes(self, lower: Tensor, upper: Tensor) -> Interval:
        """The chord's, but for the lower line of an interval around zero, which follows the middle."""
        chord, middle = self.chord(lower, upper), self.derivative((lower + upper) / 2).clamp(0, 1)
        return torch.where((lower < 0) & (upper > 0), middle, chord), chord

    def lines(self, lower: Tensor, upper: Tensor) -> Lines:
        """`f(x) - slope * x` is lowest at an end or in the convex piece, and highest in a concave one or at an end."""
        below, above = self.slopes(lower.detach(), upper.detach())
        left, right = (torch.full_like(lower, x).clamp(lower, upper) for x in (-self.inflection, self.inflection))
        ends = torch.stack([lower, upper])
        at_ends = (self.apply(ends) - below * ends).amin(0)
        lowest = torch.minimum(at_ends, self._extreme(below, left, right, convex=True))
        highest = self._extreme(above, torch.stack([lower, right]), torch.stack([left, upper]), convex=False)
        return Lines(below, lowest, above, highest.amax(0))

    def _extreme(self, slope: Tensor, start: Tensor, end: Tensor, convex: bool) -> Tensor:
        """A bound on the minimum of `f(x) - slope * x` over a convex piece, or on its maximum over a concave one.

        Any tangent gives such a bound. Bisection finds the flattest, whose bound is the tightest.
        """
        with torch.no_grad():
            low, high = (x.clamp(-STRAIGHT_FROM, STRAIGHT_FROM).clamp(start, end) for x in (start, end))
            point, step = (low + high) / 2, (high - low) / (4 if convex else -4)
            for halvings in range(BISECTIONS):
                point.addcmul_((slope - self.derivative(point)).sign_(), step, value=0.5**halvings)
            tilt = self.derivative(point) - slope
        end_of_tangent = torch.where((tilt > 0) == convex, start, end)
        return self.apply(point) - slope * point + tilt * (end_of_tangent - point)


class Silu(Gated):
    lowest_at, inflection = -1.2784645427610735, 2.3993572805154675

    def apply(self, x: Tensor) -> Tensor:
        return F.silu(x)

    def derivative(self, x: Tensor) -> Tensor:
        gate = x.sigmoid()
        return gate * (1 + x * (1 - gate))


class Gelu(Gated):
    lowest_at, inflection = -0.7517915246935645, math.sqrt(2)

    def apply(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def derivative(self, x: Tensor) -> Tensor:
        return (1 + (x / math.sqrt(2)).erf()) / 2 + x * (-x.square() / 2).exp() / math.sqrt(2 * math.pi)


class TanhGelu(Gated):
    """GELU with `approximate="tanh"`."""

    lowest_at, inflection = -0.7524614220710163, 1.4185040087908283

    def apply(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def derivative(self, x: Tensor) -> Tensor:
        scale, cubic = math.sqrt(2 / math.pi), 0.044715 * x.square()
        tanh = (scale * x * (1 + cubic)).tanh()
        return (1 + tanh + x * (1 - tanh.square()) * scale * (1 + 3 * cubic)) / 2


@dataclass(frozen=True)
class Softplus(Activation):
    """As torch computes it: where `beta * x` passes `threshold`, the curve drops onto the line y = x."""

    beta: float
    threshold: float

    def apply(self, x: Tensor) -> Tensor:
        return F.softplus(x, self.beta, self.threshold)

    def _around_the_drop(self, like: Tensor) -> list[Tensor]:
        drop = self.threshold / self.beta
        margin = 4 * torch.finfo(like.dtype).eps * (1 + abs(drop))
        return [torch.full_like(like, drop - margin), torch.full_like(like, drop + margin)]

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [slope.logit() / self.beta, *self._around_the_drop(slope)]

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        return super().chord(lower, upper).clamp(0, 1)

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        inside = [point.clamp(lower, upper) for point in self._around_the_drop(lower)]
        values = self.apply(torch.stack([lower, upper, *inside]))
        return values.amin(0), values.amax(0)
