"""Policies and torch modules as the differentiable NumPy functions of `robench.nn.pullbacks`."""

import numpy as np
import torch
from torch import nn

from robench.bounds import Layer, to_layers
from robench.bounds.activations import Clamp, Elu, LeakyRelu, Relu, Tanh
from robench.bounds.layers import Affine, Dense
from robench.bounds.lowering import check_traced
from robench.envs.stepper import Array as Array
from robench.errors import UnsupportedNetworkError
from robench.nn.pullbacks import (
    Differentiable,
    Pullback,
    affine,
    chain,
    clamp,
    dense,
    elu,
    leaky_relu,
    relu,
    tanh,
    through_autograd,
)
from robench.policies import ContinuousPolicy, Policy, is_unmodified
from robench.policies.smoothing import SmoothingDraws, middle_half


def _of_layer(layer: Layer) -> Differentiable:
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
        case LeakyRelu():
            return leaky_relu(layer.leak)
        case Elu():
            return elu(layer.alpha)
    raise UnsupportedNetworkError(type(layer).__name__)


def _numpy_or_autograd(module: nn.Module, example: Array) -> Differentiable:
    try:
        layers = to_layers(module)
        check_traced(module, layers, torch.from_numpy(example))
        return chain([_of_layer(layer) for layer in layers])
    except UnsupportedNetworkError:
        return through_autograd(module)


def of_module(module: nn.Module) -> Differentiable:
    """Any module of flat inputs: in NumPy where it is a chain of common layers, and through autograd otherwise."""
    chosen: Differentiable | None = None

    def forward(x: Array) -> tuple[Array, Pullback]:
        nonlocal chosen
        if chosen is None:  # a traced module is checked on the first inputs
            chosen = _numpy_or_autograd(module, x)
        return chosen(x)

    return forward


def of_squashing(policy: ContinuousPolicy) -> Differentiable:
    """The tanh of a policy that squashes, stretched over its action box."""
    middle = ((policy.high + policy.low) / 2).numpy()
    half_range = ((policy.high - policy.low) / 2).numpy()

    def stretch(x: Array) -> tuple[Array, Pullback]:
        return x * half_range + middle, lambda gradient: gradient * half_range

    return chain([tanh, stretch]) if middle.any() or (half_range != 1).any() else tanh


def is_flat_network(policy: Policy) -> bool:
    """Whether the policy is just its network and squashing, on flat observations and without memory."""
    return is_unmodified(policy) and len(policy.observation_shape) == 1 and policy.initial_state(1) is None


def _middle_over(offsets: Array, network: Differentiable) -> Differentiable:
    """Smoothing's estimate: the mean of the middle half of the outputs, over copies that are moved by `offsets`."""
    count = len(offsets)
    middle = middle_half(count)

    def forward(x: Array) -> tuple[Array, Pullback]:
        outputs, pullback = network((x + offsets[:, None]).reshape(-1, x.shape[1]))
        outputs = outputs.reshape(count, len(x), -1)
        kept = np.sort(outputs, axis=0)[middle]

        def backward(gradient: Array) -> Array:
            is_kept = (kept[0] <= outputs) & (outputs <= kept[-1])
            shares = is_kept * (gradient / is_kept.sum(0, dtype=np.float32))
            return np.asarray(pullback(shares.reshape(count * len(x), -1)).reshape(count, *x.shape).sum(0))

        return kept.mean(0), backward

    return forward


def of_policy(policy: Policy) -> Differentiable:
    """The policy as a differentiable function from observations to its outputs, in NumPy where possible."""
    draws = policy.draws
    is_smoothed = isinstance(draws, SmoothingDraws) and draws.inner is None and isinstance(policy, ContinuousPolicy)
    if is_smoothed and is_flat_network(policy.as_given()):
        assert isinstance(draws, SmoothingDraws)
        return _middle_over(draws.offsets.numpy(), of_policy(policy.as_given()))
    if not is_flat_network(policy):
        return through_autograd(policy)
    if not isinstance(policy, ContinuousPolicy) or policy.squashing == "clip":
        return of_module(policy.net)
    return chain([of_module(policy.net), of_squashing(policy)])
