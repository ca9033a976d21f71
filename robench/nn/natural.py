"""Natural gradients for tanh networks, from products with the Jacobian: no per-sample gradient is ever stored."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

_tanh_backward = torch.ops.aten.tanh_backward.default


class TanhNetwork:
    """A network as a function of one vector: each layer's weight and bias, and then `free` outputs of their own."""

    def __init__(self, sizes: Sequence[int], free: int = 0) -> None:
        self.shapes, self.free = [(outputs, inputs) for inputs, outputs in pairwise(sizes)], free

    def layers(self, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = vector.split([size for rows, columns in self.shapes for size in (rows * columns, rows)] + [self.free])
        return [(parts[2 * index].view(shape), parts[2 * index + 1]) for index, shape in enumerate(self.shapes)]

    def fresh(self, generator: torch.Generator, free_value: float = 0.0) -> Tensor:
        """Weights as torch would draw them, with a last layer that starts near zero."""
        parts = []
        for index, (rows, columns) in enumerate(self.shapes, start=1):
            weight, bias = ((2 * torch.rand(n, generator=generator) - 1) / columns**0.5 for n in (rows * columns, rows))
            parts += [weight, bias] if index < len(self.shapes) else [weight / 10, bias * 0]
        return torch.cat([*parts, torch.full([self.free], free_value)])

    def _with_free(self, outputs: Tensor, vector: Tensor) -> Tensor:
        return torch.cat([outputs, vector[-self.free :].expand(len(outputs), -1)], 1) if self.free else outputs

    def forward(self, vector: Tensor, x: Tensor) -> list[Tensor]:
        """The input of each layer, and last the outputs."""
        trace, (*hidden, (weight, bias)) = [x], self.layers(vector)
        for inner, shift in hidden:
            trace.append(torch.addmm(shift, trace[-1], inner.T).tanh_())
        return [*trace, self._with_free(torch.addmm(bias, trace[-1], weight.T), vector)]

    def push(self, vector: Tensor, trace: Sequence[Tensor], direction: Tensor) -> Tensor:
        """How the outputs (batch, outputs) change along a `direction` of the weights."""
        change = None
        for x, (weight, _), (moved, shift) in zip(trace, self.layers(vector), self.layers(direction), strict=False):
            own = torch.addmm(shift, x, moved.T)
            change = own if change is None else own.addmm_(_tanh_backward(change, x), weight.T)
        assert change is not None
        return self._with_free(change, direction)

    def pull(self, vector: Tensor, trace: Sequence[Tensor], gradient: Tensor) -> Tensor:
        """The gradient at the weights, summed over the batch, of a loss with this `gradient` at the outputs."""
        gradient, free = gradient.split([self.shapes[-1][0], self.free], dim=1)
        parts = [free.sum(0)]
        for index, (weight, _) in reversed(list(enumerate(self.layers(vector)))):
            parts += [gradient.sum(0), (gradient.T @ trace[index]).flatten()]
            if index:
                gradient = _tanh_backward(gradient @ weight, trace[index])
        return torch.cat(parts[::-1])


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
    size, enough = residual @ residual, 1e-12 * (goal @ goal)
    for _ in range(steps):
        if not size > enough:
            break
        image = product(direction)
        length = size / (direction @ image)
        x, residual = x + length * direction, residual - length * image
        size, before = residual @ residual, size
        direction = residual + size / before * direction
    return x
