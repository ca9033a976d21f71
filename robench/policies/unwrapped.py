"""A policy's forward pass without torch's modules, whose Python costs as much as a small network's arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robench.nn.networks import Normalise
from robench.policies.base import Policy
from robench.policies.continuous import ContinuousPolicy
from robench.policies.inspection import is_unmodified

Function = Callable[[Tensor], Tensor]


def unwrapped(policy: Policy) -> Function:
    """Give a function that calls the same kernels as `policy` does, or else `policy` itself."""
    if not (is_unmodified(policy) and type(policy.net) is nn.Sequential and _is_plain(policy.net)):
        return policy
    functions = []
    for layer in policy.net:
        if (function := _of_layer(layer)) is None:
            return policy
        functions.append(function)
    if isinstance(policy, ContinuousPolicy) and policy.squashing == "tanh":
        middle = (policy.high + policy.low) / 2
        half_range = (policy.high - policy.low) / 2
        functions.append(lambda x: torch.addcmul(middle, x.tanh(), half_range))

    def forward(x: Tensor) -> Tensor:
        for function in functions:
            x = function(x)
        return x

    return forward if functions else policy


def _is_plain(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _of_layer(layer: nn.Module) -> Function | None:
    if not _is_plain(layer):
        return None
    if type(layer) is nn.Linear:
        weight, bias = layer.weight, layer.bias
        return lambda x: nn.functional.linear(x, weight, bias)
    if type(layer) is Normalise:
        mean, std = layer.mean, layer.std
        return lambda x: (x - mean) / std
    if type(layer) is nn.Hardtanh:
        return lambda x: nn.functional.hardtanh(x, layer.min_val, layer.max_val)
    return {nn.ReLU: torch.relu, nn.Tanh: torch.tanh}.get(type(layer))
