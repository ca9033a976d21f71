"""ReLU networks with hand-written backpropagation and all their weights in one vector.

At these sizes autograd's bookkeeping and per-tensor optimiser steps cost as much as the arithmetic. The networks
are still ordinary modules, so a robust term can add its own gradients with autograd.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robench.nn.products import is_large, linear

_relu_backward = torch.ops.aten.threshold_backward.default


class FlatNetwork:
    """One network of a `FlatGroup`."""

    def __init__(self, module: nn.Sequential) -> None:
        self.module = module
        linears = [layer for layer in module if isinstance(layer, nn.Linear)]
        self._weights = [(layer.weight.data, layer.bias.data) for layer in linears]
        self._gradients = [(layer.weight.grad, layer.bias.grad) for layer in linears]

    def forward(self, x: Tensor) -> list[Tensor]:
        """The input of each layer, and last the output."""
        trace = [x]
        for index, (weight, bias) in enumerate(self._weights, start=1):
            trace.append(linear(trace[-1], weight, bias, relu=index < len(self._weights)))
        return trace

    def _below(self, trace: Sequence[Tensor], gradient: Tensor, index: int) -> Tensor:
        gradient = linear(gradient, self._weights[index][0].T, None)
        return _relu_backward(gradient, trace[index], 0) if index else gradient

    def backward(self, trace: Sequence[Tensor], gradient: Tensor) -> None:
        """Overwrite the weights' gradients, given a loss's `gradient` at the output."""
        for index in reversed(range(len(self._weights))):
            of_weight, of_bias = self._gradients[index]
            if is_large(len(gradient), self._weights[index][0].numel()) and of_weight is not None:
                of_weight.copy_(linear(gradient.T, trace[index].T, None))
            else:
                torch.mm(gradient.T, trace[index], out=of_weight)
            torch.sum(gradient, 0, out=of_bias)
            if index:
                gradient = self._below(trace, gradient, index)

    def input_gradient(self, trace: Sequence[Tensor], gradient: Tensor) -> Tensor:
        """A loss's gradient at the input, given its `gradient` at the output."""
        for index in reversed(range(len(self._weights))):
            gradient = self._below(trace, gradient, index)
        return gradient


class FlatVector:
    """Makes `parameters` views of `vector`, and their gradients views of `gradient`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.vector = torch.cat([parameter.detach().flatten() for parameter in parameters])
        self.gradient = torch.zeros_like(self.vector)
        sizes = [parameter.numel() for parameter in parameters]
        views = zip(parameters, self.vector.split(sizes), self.gradient.split(sizes), strict=True)
        for parameter, values, gradient in views:
            parameter.requires_grad_()
            parameter.data, parameter.grad = values.view_as(parameter), gradient.view_as(parameter)


class FlatGroup(FlatVector):
    """Networks that share one vector."""

    def __init__(self, modules: Sequence[nn.Sequential], device: torch.device) -> None:
        super().__init__([parameter for module in modules for parameter in module.to(device).parameters()])
        self.networks = [FlatNetwork(module) for module in modules]


class FlatAdam:
    """Adam on one vector, through torch's fused kernel."""

    def __init__(self, group: FlatVector, eps: float = 1e-8) -> None:
        self._group, self._eps = group, eps
        self.state = {
            "mean": torch.zeros_like(group.vector),
            "square": torch.zeros_like(group.vector),
            "steps": group.vector.new_zeros(()),
        }

    def step(self, rate: float) -> None:
        self.state["steps"] += 1
        mean, square, steps = ([value] for value in self.state.values())
        torch._fused_adam_(
            [self._group.vector], [self._group.gradient], mean, square, [], steps,
            lr=rate, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=self._eps, amsgrad=False, maximize=False,
        )  # fmt: skip
