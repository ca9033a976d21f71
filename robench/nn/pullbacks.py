"""Gradients at a network's inputs, in NumPy. Attacks need many, on batches so small that autograd's overhead dominates.

A differentiable function here returns its outputs and a pullback. The pullback takes a loss's gradient at those
outputs, and gives the gradient at the inputs. All arrays have the shape (batch, units).
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from robench.envs.stepper import Array
from robench.nn import products

Pullback = Callable[[Array], Array]
Differentiable = Callable[[Array], tuple[Array, Pullback]]

# NumPy converts a Python number anew on each call, which takes as long as the arithmetic on a small batch.
ZERO = np.zeros((), np.float32)
ONE = np.ones((), np.float32)
SMALL_PRODUCT = 1200  # outputs. Up to this, OpenBLAS multiplies by a transposed matrix as fast as by any other
LANES = 16  # where the outputs fill whole vectors, it rounds alike in both layouts


def _product_with(weight: Array) -> Callable[[Array], Array]:
    """The function `x @ weight`. It keeps the weight in whichever layouts its batches are fastest with."""
    layouts: dict[str, Any] = {}
    few_rows = SMALL_PRODUCT // weight.shape[1]

    def product(x: Array) -> Array:
        result: Array
        if len(x) <= few_rows:
            result = x.dot(weight)
        elif products.is_large(len(x), weight.size) and x.dtype == weight.dtype == np.float32:
            if "packed" not in layouts:
                layouts["packed"] = products.packed(torch.from_numpy(weight.T))
            result = products.linear(torch.from_numpy(x), layouts["packed"], None).numpy()
        elif weight.shape[1] % LANES:
            result = x.dot(weight)
        else:
            if "rows" not in layouts:
                layouts["rows"] = np.ascontiguousarray(weight)
            result = x.dot(layouts["rows"])
        return result

    return product


def linear(weight: Array) -> tuple[Callable[[Array], Array], Pullback]:
    """`x @ weight`, and its pullback. A weight of shape (batch, inputs, outputs) gives each row its own."""
    transposed = weight.swapaxes(-1, -2)
    if weight.ndim == 3:
        return lambda x: (x[:, None] @ weight)[:, 0], lambda gradient: (gradient[:, None] @ transposed)[:, 0]
    return _product_with(weight), _product_with(transposed)


def dense(weight: Array, bias: Array) -> Differentiable:
    """`x @ weight + bias`, for a weight as `linear` takes it."""
    product, pullback = linear(weight)
    return lambda x: (product(x) + bias, pullback)


def affine(shift: Array, factor: Array) -> Differentiable:
    """`(x - shift) * factor`."""
    if not shift.any() and (factor == 1).all():
        return lambda x: (x, lambda gradient: gradient)
    return lambda x: ((x - shift) * factor, lambda gradient: gradient * factor)


def clamp(low: float, high: float) -> Differentiable:
    return lambda x: (np.minimum(np.maximum(x, low), high), lambda gradient: gradient * ((low < x) & (x < high)))


def relu(x: Array) -> tuple[Array, Pullback]:
    active = (x > ZERO).astype(np.float32)
    return x * active, lambda gradient: gradient * active


def tanh(x: Array) -> tuple[Array, Pullback]:
    y = np.tanh(x)
    return y, lambda gradient: gradient * (ONE - y * y)


def leaky_relu(leak: float) -> Differentiable:
    def forward(x: Array) -> tuple[Array, Pullback]:
        slope = np.where(x > 0, np.float32(1), np.float32(leak))
        return x * slope, lambda gradient: gradient * slope

    return forward


def elu(alpha: float) -> Differentiable:
    def forward(x: Array) -> tuple[Array, Pullback]:
        negative_part = np.minimum(x, 0)
        y = np.maximum(x, 0) + alpha * np.expm1(negative_part)
        return y, lambda gradient: gradient * np.where(x > 0, 1, alpha * np.exp(negative_part))

    return forward


def chain(steps: Sequence[Differentiable]) -> Differentiable:
    """The `steps`, one after the other."""

    def forward(x: Array) -> tuple[Array, Pullback]:
        pullbacks = []
        for step in steps:
            x, pullback = step(x)
            pullbacks.append(pullback)

        def backward(gradient: Array) -> Array:
            for pullback in reversed(pullbacks):
                gradient = pullback(gradient)
            return gradient

        return x, backward

    return forward


def through_autograd(module: nn.Module) -> Differentiable:
    """Any module, the slow way. It is called afresh each time, so it may change between calls."""

    def forward(x: Array) -> tuple[Array, Pullback]:
        inputs = torch.from_numpy(x).requires_grad_()
        with torch.enable_grad():
            outputs = module(inputs.clone())  # a user's forward may work in place

        def backward(gradient: Array) -> Array:
            return torch.autograd.grad(outputs, inputs, torch.from_numpy(gradient))[0].numpy()

        return outputs.detach().numpy(), backward

    return forward
