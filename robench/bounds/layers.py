"""What the bound engine knows of a layer, and the linear layers.

A backward pass carries linear functions `a · y + b` of a layer's output, with `a` of shape
(batch or 1, functions, *output). Each layer replaces them by functions of its input that are no smaller.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from robench.errors import UnsupportedNetworkError
from robench.nn.convolution import convolve, pull_back

Interval = tuple[Tensor, Tensor]


class Layer(Protocol):
    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        """Bounds on the output from bounds on the input."""

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Coefficients on the input and a constant that bound `a · output` from above, between the input bounds."""


def dot(a: Tensor, x: Tensor) -> Tensor:
    """`a · x` of shape (batch, functions), for `x` of shape (batch or 1, *rest)."""
    return (x.flatten(1).unsqueeze(1) @ a.flatten(2).mT).squeeze(1)


def reach(a: Tensor, radius: Tensor, ball: bool) -> Tensor:
    """The largest `a · x` over the box of `radius` around zero, or over the ellipsoid inside it."""
    return dot(a.square(), radius.square()).sqrt() if ball else dot(a.abs(), radius)


@dataclass(frozen=True)
class Dense:
    """`weight @ x + bias`. A weight of shape (batch, outputs, inputs) gives each row its own.

    With `ball`, the input is known to lie in the ellipsoid that its box just holds.
    """

    weight: Tensor
    bias: Tensor
    ball: bool = False

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        centre, radius = (upper + lower) / 2, (upper - lower) / 2
        if self.weight.dim() == 3:
            centre, radius = dot(self.weight, centre) + self.bias, reach(self.weight, radius, self.ball)
        elif self.ball:
            centre, radius = F.linear(centre, self.weight, self.bias), F.linear(radius**2, self.weight**2).sqrt()
        else:
            centre, radius = F.linear(centre, self.weight, self.bias), F.linear(radius, self.weight.abs())
        return centre - radius, centre + radius

    def outputs(self, kept: Tensor) -> "Dense":
        """The layer that gives only the outputs numbered in `kept`."""
        return Dense(self.weight.index_select(-2, kept), self.bias.index_select(-1, kept), self.ball)

    def inputs(self, kept: Tensor) -> "Dense":
        """The layer that takes only the inputs numbered in `kept`, as if all others were zero."""
        return Dense(self.weight.index_select(-1, kept), self.bias, self.ball)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return a @ self.weight, (a @ self.bias.unsqueeze(-1)).squeeze(-1)

    def then(self, rows: Tensor) -> "Dense":
        """This layer followed by `rows` (batch, functions, outputs), as one layer."""
        return Dense(rows @ self.weight, rows @ self.bias)


@dataclass(frozen=True)
class Convolution:
    weight: Tensor
    bias: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ball: bool = False

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        centre = convolve(upper + lower, self.weight / 2, self.bias, self.stride, self.padding)
        if self.ball:
            radius = convolve((upper - lower) ** 2, self.weight**2 / 4, None, self.stride, self.padding).sqrt()
        else:
            radius = convolve(upper - lower, self.weight.abs() / 2, None, self.stride, self.padding)
        return centre - radius, centre + radius

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        size = (a.shape[0] * a.shape[1], *lower.shape[1:])
        inputs = pull_back(size, self.weight, a.flatten(0, 1), self.stride, self.padding)
        return inputs.unflatten(0, a.shape[:2]), a.sum((3, 4)) @ self.bias


@dataclass(frozen=True)
class Affine:
    """`(x - shift) * factor`, coordinate by coordinate."""

    shift: Tensor
    factor: Tensor

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        one, other = (lower - self.shift) * self.factor, (upper - self.shift) * self.factor
        if self.factor.is_cpu and self.factor.min() > 0:  # on a GPU, asking costs more than it saves
            return one, other
        return torch.minimum(one, other), torch.maximum(one, other)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        a = a * self.factor.expand_as(lower).unsqueeze(1)
        return a, -dot(a, self.shift.expand_as(lower))


class PerChannel(Affine):
    """A frozen BatchNorm's statistics, which are shaped for inputs with a certain number of axes."""

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        if lower.dim() != self.factor.dim() + 1:
            raise UnsupportedNetworkError("a BatchNorm1d gets inputs of more than one axis; flatten them first")
        return super().interval(lower, upper)


class Placement(NamedTuple):
    """The precision and the device that all the tensors of a chain of layers share."""

    dtype: torch.dtype
    device: torch.device

    def tensor(self, value: Tensor | float) -> Tensor:
        return torch.as_tensor(value, dtype=self.dtype, device=self.device)

    def affine(self, shift: Tensor | float, factor: Tensor | float) -> Affine:
        return Affine(self.tensor(shift), self.tensor(factor))


class Flatten:
    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        return lower.flatten(1), upper.flatten(1)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return a.unflatten(2, lower.shape[1:]), a.new_zeros(())
