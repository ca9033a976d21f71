"""Convolutions whose windows just tile the image, as one matrix product.

On a CPU that takes half the time of `conv2d`, and a tenth for the gradient at an image of few channels.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

Order = NDArray[np.intp]


class _Reorder(torch.autograd.Function):
    """Permutes the middle axis of (batch, runs, run). NumPy copies whole runs, where torch copies single values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Order, inverse: Order) -> Tensor:
        ctx.orders = inverse, order
        return torch.from_numpy(x.detach().numpy().take(order, axis=1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Reorder.apply(gradient, *ctx.orders), None, None


@cache
def _orders(planes: int, down: int, tall: int, across: int) -> tuple[Order, Order]:
    """The order that puts an image's runs of pixels window by window, and its inverse.

    The image has `down` × `across` windows, each `tall` pixels high. A run is one row of one window in one plane.
    """
    order = np.arange(planes * down * tall * across).reshape(planes, down, tall, across).transpose(1, 3, 0, 2).ravel()
    return order, order.argsort()


def _tiles(size: Sequence[int], weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> bool:
    """Whether the windows cover an input of `size` exactly once, and NumPy can be used on it."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    if len(size) != 4 or size[0] == 0 or any(padding) or not weight.is_cpu:
        return False
    return tuple(stride) == weight.shape[2:] and size[2] % stride[0] == size[3] % stride[1] == 0


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """The same as `conv2d`."""
    tall, wide = weight.shape[2:]
    if not _tiles(x.shape, weight, stride, padding):
        return nn.functional.conv2d(x, weight, bias, tuple(stride), tuple(padding))
    rows, planes, down, across = len(x), x.shape[1], x.shape[2] // tall, x.shape[3] // wide
    if x.stride(1) == 1:  # channels last, as this function leaves them
        x, weight, planes = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1), 1
    windows = _Reorder.apply(x.reshape(rows, planes * down * tall * across, -1), *_orders(planes, down, tall, across))
    return nn.functional.linear(windows.view(rows, down, across, -1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def pull_back(size: Sequence[int], weight: Tensor, a: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """The same as `conv2d_input`: coefficients on an input of `size`, from the coefficients `a` on the output."""
    if not _tiles(size, weight, stride, padding):
        inputs: Tensor = conv2d_input(size, weight, a, tuple(stride), tuple(padding))
        return inputs
    windows = a.permute(0, 2, 3, 1).flatten(0, 2) @ weight.flatten(1)
    order, inverse = _orders(size[1], a.shape[2], stride[0], a.shape[3])
    inputs = _Reorder.apply(windows.view(len(a), -1, stride[1]), inverse, order)
    return inputs.view(*size)


class Convolution(nn.Conv2d):
    """`nn.Conv2d` without padding, through `convolve`."""

    def forward(self, input: Tensor) -> Tensor:
        return convolve(input, self.weight, self.bias, self.stride, (0, 0))
