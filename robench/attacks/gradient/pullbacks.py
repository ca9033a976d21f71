"""Input gradients in NumPy. On small networks and batches, autograd's bookkeeping costs five times the arithmetic.

A differentiable function here gives its outputs and a pullback, which maps a gradient at those to one at its inputs.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from robench.bounds import Layer, to_layers
from robench.bounds.activations import Clamp, Relu, Tanh
from robench.bounds.layers import Affine, Dense
from robench.bounds.lowering import check_traced
from robench.errors import UnsupportedNetworkError
from robench.learning.replay_buffer import Array as Array
from robench.nn import products
from robench.policies import ContinuousPolicy, Policy, is_unmodified

Pullback = Callable[[Array], Array]
Differentiable = Callable[[Array], tuple[Array, Pullback]]


def _times(x: Array, weight: Array) -> Array:
    if products.is_large(len(x), weight.size) and x.dtype == weight.dtype == np.float32:
        return products.linear(torch.from_numpy(x), torch.from_numpy(weight.T), None).numpy()
    result: Array = x.dot(weight)
    return result


def dense(weight: Array, bias: Array) -> Differentiable:
    """`x @ weight + bias`. A weight of shape (batch, inputs, outputs) gives each row its own."""
    back = weight.swapaxes(-1, -2)
    if weight.ndim == 3:
        return lambda x: ((x[:, None] @ weight)[:, 0] + bias, lambda g: (g[:, None] @ back)[:, 0])
    return lambda x: (_times(x, weight) + bias, lambda g: _times(g, back))


def relu(x: Array) -> tuple[Array, Pullback]:
    active = (x > 0).astype(np.float32)
    return x * active, lambda g: g * active


def tanh(x: Array) -> tuple[Array, Pullback]:
    y = np.tanh(x)
    return y, lambda g: g * (1 - y * y)


def affine(shift: Array, factor: Array) -> Differentiable:
    return lambda x: ((x - shift) * factor, lambda g: g * factor)


def clamp(low: float, high: float) -> Differentiable:
    return lambda x: (np.minimum(np.maximum(x, low), high), lambda g: g * ((low < x) & (x < high)))


def chain(steps: Sequence[Differentiable]) -> Differentiable:
    def forward(x: Array) -> tuple[Array, Pullback]:
        pullbacks = []
        for step in steps:
            x, pullback = step(x)
            pullbacks.append(pullback)

        def backward(g: Array) -> Array:
            for pullback in reversed(pullbacks):
                g = pullback(g)
            return g

        return x, backward

    return forward


def _step(layer: Layer) -> Differentiable:
    match layer:
        case Dense():
            return dense(np.ascontiguousarray(layer.weight.detach().numpy().T), layer.bias.detach().numpy())
        case Affine():
            return affine(layer.shift.detach().numpy(), layer.factor.detach().numpy())
        case Clamp():
            return clamp(layer.low, layer.high)
        case Relu():
            return relu
        case Tanh():
            return tanh
    raise UnsupportedNetworkError(type(layer).__name__)


def _through_autograd(module: nn.Module) -> Differentiable:
    def forward(x: Array) -> tuple[Array, Pullback]:
        with torch.enable_grad():
            outputs = module((inputs := torch.from_numpy(x).requires_grad_()).clone())
        return outputs.detach().numpy(), lambda g: torch.autograd.grad(outputs, inputs, torch.from_numpy(g))[0].numpy()

    return forward


def of_module(module: nn.Module) -> Differentiable:
    """Any module of flat inputs: by hand where it is a chain of common layers, and through autograd otherwise."""
    chosen: Differentiable | None = None

    def forward(x: Array) -> tuple[Array, Pullback]:
        nonlocal chosen
        if chosen is None:
            try:
                check_traced(module, layers := to_layers(module), torch.from_numpy(x))
                chosen = chain([_step(layer) for layer in layers])
            except UnsupportedNetworkError:
                chosen = _through_autograd(module)
        return chosen(x)

    return forward


def is_flat_network(policy: Policy) -> bool:
    """Whether its outputs are just those of its network, squashed, on flat observations."""
    return is_unmodified(policy) and len(policy.observation_shape) == 1


def of_policy(policy: Policy) -> Differentiable:
    """From observations to the policy's outputs."""
    if not is_flat_network(policy):
        return _through_autograd(policy)
    if not isinstance(policy, ContinuousPolicy) or policy.squashing == "clip":
        return of_module(policy.net)
    middle, half = ((policy.high + policy.low) / 2).numpy(), ((policy.high - policy.low) / 2).numpy()

    def stretch(x: Array) -> tuple[Array, Pullback]:
        return x * half + middle, lambda g: g * half

    return chain([of_module(policy.net), tanh, *([stretch] if middle.any() or (half != 1).any() else [])])
