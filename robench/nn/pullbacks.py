"""Gradients at a network's inputs, in NumPy. Attacks need many, on batches so small that autograd's overhead dominates.

A differentiable function here returns its outputs and a pullback. The pullback takes a loss's gradient at those
outputs, and gives the gradient at the inputs. All arrays have the shape (batch, units).
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from robench.envs.stepper import Array
from robench.nn import products

Pullback = Callable[[Array], Array]
Differentiable = Callable[[Array], tuple[Array, Pullback]]


def _product(x: Array, weight: Array) -> Array:
    if products.is_large(len(x), weight.size) and x.dtype == weight.dtype == np.float32:
        return products.linear(torch.from_numpy(x), torch.from_numpy(weight.T), None).numpy()
    result: Array = x.dot(weight)
    return result


def dense(weight: Array, bias: Array) -> Differentiable:
    """`x @ weight + bias`. A weight of shape (batch, inputs, outputs) gives each row its own."""
    transposed = weight.swapaxes(-1, -2)
    if weight.ndim == 3:
        return lambda x: ((x[:, None] @ weight)[:, 0] + bias, lambda gradient: (gradient[:, None] @ transposed)[:, 0])
    return lambda x: (_product(x, weight) + bias, lambda gradient: _product(gradient, transposed))


def affine(shift: Array, factor: Array) -> Differentiable:
    """`(x - shift) * factor`."""
    return lambda x: ((x - shift) * factor, lambda gradient: gradient * factor)


def clamp(low: float, high: float) -> Differentiable:
    return lambda x: (np.minimum(np.maximum(x, low), high), lambda gradient: gradient * ((low < x) & (x < high)))


def relu(x: Array) -> tuple[Array, Pullback]:
    active = (x > 0).astype(np.float32)
    return x * active, lambda gradient: gradient * active


def tanh(x: Array) -> tuple[Array, Pullback]:
    y = np.tanh(x)
    return y, lambda gradient: gradient * (1 - y * y)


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
