"""What the bound engine knows of a layer, and the linear layers.

A backward pass carries linear functions `a · y + b` of a layer's output, with `a` of shape
(batch or 1, functions, *output). Each layer replaces them by functions of its input that are no smaller.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

Interval = tuple[Tensor, Tensor]


class Layer(Protocol):
    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        """Bounds on the output from bounds on the input."""

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Coefficients on the input and a constant that bound `a · output` from above, between the input bounds."""


def dot(a: Tensor, x: Tensor) -> Tensor:
    """`a · x` of shape (batch, functions), for `x` of shape (batch or 1, *rest)."""
    return (a.flatten(2) * x.flatten(1).unsqueeze(1)).sum(2)


@dataclass(frozen=True)
class Dense:
    """`weight @ x + bias`. A weight of shape (batch, outputs, inputs) gives each row its own."""

    weight: Tensor
    bias: Tensor

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        centre, radius = (upper + lower) / 2, (upper - lower) / 2
        if self.weight.dim() == 2:
            centre, radius = F.linear(centre, self.weight, self.bias), F.linear(radius, self.weight.abs())
        else:
            centre, radius = dot(self.weight, centre) + self.bias, dot(self.weight.abs(), radius)
        return centre - radius, centre + radius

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

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        centre = F.conv2d((upper + lower) / 2, self.weight, self.bias, self.stride, self.padding)
        radius = F.conv2d((upper - lower) / 2, self.weight.abs(), None, self.stride, self.padding)
        return centre - radius, centre + radius

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        size = (a.shape[0] * a.shape[1], *lower.shape[1:])
        inputs = conv2d_input(size, self.weight, a.flatten(0, 1), self.stride, self.padding)
        return inputs.unflatten(0, a.shape[:2]), a.sum((3, 4)) @ self.bias


@dataclass(frozen=True)
class Affine:
    """`(x - shift) * factor`, coordinate by coordinate."""

    shift: Tensor
    factor: Tensor

    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        one, other = (lower - self.shift) * self.factor, (upper - self.shift) * self.factor
        return torch.minimum(one, other), torch.maximum(one, other)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        a = a * self.factor.expand_as(lower).unsqueeze(1)
        return a, -dot(a, self.shift.expand_as(lower))


class Flatten:
    def interval(self, lower: Tensor, upper: Tensor) -> Interval:
        return lower.flatten(1), upper.flatten(1)

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return a.unflatten(2, lower.shape[1:]), a.new_zeros(())
