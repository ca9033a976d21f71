"""Natural gradients for tanh networks, from products with the Jacobian: no per-sample gradient is ever stored."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from robench.nn.products import tanh_backward


class TanhNetwork:
    """A network as a function of one vector, which holds each layer's weight and bias in turn.

    The vector ends with `free` numbers that join the outputs whatever the input, such as a learned log spread.
    """

    def __init__(self, sizes: Sequence[int], free: int = 0) -> None:
        self.shapes = [(outputs, inputs) for inputs, outputs in pairwise(sizes)]
        self.free = free
        self._lengths = [length for outputs, inputs in self.shapes for length in (outputs * inputs, outputs)] + [free]

    def layers(self, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's weight and bias, as views of `vector`."""
        parts = vector.split(self._lengths)
        return [(parts[2 * index].view(shape), parts[2 * index + 1]) for index, shape in enumerate(self.shapes)]

    def fresh(self, generator: torch.Generator, free_value: float = 0.0) -> Tensor:
        """Weights as torch would draw them, with a last layer that starts near zero."""
        parts = []
        for outputs, inputs in self.shapes:
            for length in (outputs * inputs, outputs):
                parts.append((2 * torch.rand(length, generator=generator) - 1) / inputs**0.5)
        *hidden, last_weight, last_bias = parts
        return torch.cat([*hidden, last_weight / 10, last_bias * 0, torch.full([self.free], free_value)])

    def _with_free(self, outputs: Tensor, vector: Tensor) -> Tensor:
        return torch.cat([outputs, vector[-self.free :].expand(len(outputs), -1)], 1) if self.free else outputs

    def forward(self, vector: Tensor, x: Tensor) -> list[Tensor]:
        """The trace that `push` and `pull` need: the input of each layer, and last the outputs."""
        *hidden, (last_weight, last_bias) = self.layers(vector)
        trace = [x]
        for weight, bias in hidden:
            trace.append(torch.addmm(bias, trace[-1], weight.T).tanh_())
        return [*trace, self._with_free(torch.addmm(last_bias, trace[-1], last_weight.T), vector)]

    def push(self, vector: Tensor, trace: Sequence[Tensor], direction: Tensor) -> Tensor:
        """The Jacobian times a `direction` of the weights: how the outputs (batch, outputs) change along it."""
        change = None
        layers = zip(trace, self.layers(vector), self.layers(direction), strict=False)
        for x, (weight, _), (weight_change, bias_change) in layers:
            from_weights = torch.addmm(bias_change, x, weight_change.T)
            change = from_weights if change is None else from_weights.addmm_(tanh_backward(change, x), weight.T)
        assert change is not None
        return self._with_free(change, direction)

    def pull(self, vector: Tensor, trace: Sequence[Tensor], gradient: Tensor) -> Tensor:
        """The gradient at the weights, summed over the batch, of a loss with this `gradient` at the outputs."""
        gradient, free_gradient = gradient.split([self.shapes[-1][0], self.free], dim=1)
        last_first = [free_gradient.sum(0)]
        for index, (weight, _) in reversed(list(enumerate(self.layers(vector)))):
            last_first += [gradient.sum(0), (gradient.T @ trace[index]).flatten()]
            if index:
                gradient = tanh_backward(gradient @ weight, trace[index])
        return torch.cat(last_first[::-1])


class Scores:
    """The matrix whose rows are the samples' gradients of log-probability, given those at the network's outputs."""

    def __init__(self, network: TanhNetwork, vector: Tensor, trace: Sequence[Tensor], at_outputs: Tensor) -> None:
        self._network, self._vector, self._trace, self._at_outputs = network, vector, trace, at_outputs

    def times(self, direction: Tensor) -> Tensor:
        """Each sample's gradient, dotted with `direction`."""
        return (self._network.push(self._vector, self._trace, direction) * self._at_outputs).sum(1)

    def weighted(self, weights: Tensor) -> Tensor:
        """The samples' gradients, summed with `weights`."""
        return self._network.pull(self._vector, self._trace, weights[:, None] * self._at_outputs)


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], goal: Tensor, steps: int, start: Tensor | None = None
) -> Tensor:
    """An x with `product(x)` near `goal`, for a symmetric and positive definite `product`."""
    x = torch.zeros_like(goal) if start is None else start
    direction = residual = goal if start is None else goal - product(start)
    squared_residual, tolerance = residual @ residual, 1e-12 * (goal @ goal)
    for _ in range(steps):
        if not squared_residual > tolerance:  # NaN stops it too
            break
        image = product(direction)
        length = squared_residual / (direction @ image)
        x, residual = x + length * direction, residual - length * image
        squared_residual, previous = residual @ residual, squared_residual
        direction = residual + squared_residual / previous * direction
    return x
