"""ReLU networks with hand-written backpropagation and all their weights in one vector.

At these sizes autograd's bookkeeping and per-tensor optimiser steps cost as much as the arithmetic. The networks
are still ordinary modules, so a robust term can add its own gradients with autograd.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robench.nn.products import adam_step, is_large, linear, relu_backward


class FlatNetwork:
    """One network of a `FlatGroup`."""

    def __init__(self, module: nn.Sequential) -> None:
        self.module = module
        linears = [layer for layer in module if isinstance(layer, nn.Linear)]
        self._weights = [(layer.weight.data, layer.bias.data) for layer in linears]
        self._gradients = [(layer.weight.grad, layer.bias.grad) for layer in linears]

    def forward(self, x: Tensor) -> list[Tensor]:
        """The trace that the backward passes need: the input of each layer, and last the output."""
        trace = [x]
        for index, (weight, bias) in enumerate(self._weights, start=1):
            trace.append(linear(trace[-1], weight, bias, relu=index < len(self._weights)))
        return trace

    def _through_layer(self, trace: Sequence[Tensor], gradient: Tensor, index: int) -> Tensor:
        """From the gradient at layer `index`'s output to that at the output of the layer before."""
        gradient = linear(gradient, self._weights[index][0].T, None)
        return relu_backward(gradient, trace[index]) if index else gradient

    def backward(self, trace: Sequence[Tensor], gradient: Tensor) -> None:
        """Overwrite the weights' gradients, given a loss's `gradient` at the output."""
        for index in reversed(range(len(self._weights))):
            weight_gradient, bias_gradient = self._gradients[index]
            if is_large(len(gradient), self._weights[index][0].numel()) and weight_gradient is not None:
                weight_gradient.copy_(linear(gradient.T, trace[index].T, None))
            else:
                torch.mm(gradient.T, trace[index], out=weight_gradient)
            torch.sum(gradient, 0, out=bias_gradient)
            if index:
                gradient = self._through_layer(trace, gradient, index)

    def input_gradient(self, trace: Sequence[Tensor], gradient: Tensor) -> Tensor:
        """A loss's gradient at the input, given its `gradient` at the output."""
        for index in reversed(range(len(self._weights))):
            gradient = self._through_layer(trace, gradient, index)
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
    """torch's fused Adam on one vector, without the overhead of an optimiser object."""

    def __init__(self, group: FlatVector, eps: float = 1e-8) -> None:
        self._group, self._eps = group, eps
        self.state = {
            "mean": torch.zeros_like(group.vector),
            "square": torch.zeros_like(group.vector),
            "steps": group.vector.new_zeros(()),
        }

    def step(self, rate: float) -> None:
        self.state["steps"] += 1
        adam_step(self._group.vector, self._group.gradient, rate=rate, eps=self._eps, **self.state)
