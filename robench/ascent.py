"""The one projected gradient ascent, shared by attacks, certificates and robust training."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.threats import Box, per_row

Objective = Callable[[Tensor], Tensor]  # from points (batch, ...) to values (batch,), each row on its own
Gradient = Callable[[Tensor], Tensor]
SETTLED = 1 / 64  # of the radius: once every row's step is smaller, an adaptive ascent stops


def gradient_of(objective: Objective) -> Gradient:
    def gradient(points: Tensor) -> Tensor:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            return torch.autograd.grad(objective(points).sum(), points)[0]

    return gradient


def ascend(
    gradient: Gradient,
    box: Box,
    start: Tensor,
    steps: int,
    step_size: float,
    jitter: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """The last of `steps` steepest steps up `gradient`, each of `step_size` times the box's radius.

    `jitter(step)` is added to the gradient, which makes the ascent Langevin dynamics.
    """
    points = start.detach()
    for step in range(steps):
        direction = gradient(points)
        points = box.step(points, direction if jitter is None else direction + jitter(step), step_size)
    return points


def ascend_adaptively(objective: Objective, box: Box, start: Tensor, steps: int) -> Tensor:
    """The best point of each row's ascent, whose step halves whenever it fails to climb (after APGD; Croce and Hein,
    ICML 2020). The first step can reach any corner."""
    points = best = start.detach()
    size, highest = points.new_full([len(points)], 2.0), points.new_full([len(points)], -torch.inf)
    previous = highest
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            values = objective(points := points.detach().requires_grad_())
            gradient = torch.autograd.grad(values.sum(), points)[0] if step < steps else None
        points, values = points.detach(), values.detach()
        best = torch.where(per_row(values > highest, points), points, best) if (values > highest).any() else best
        size = torch.where(values > previous, size, size / 2)
        if gradient is None or size.max() < SETTLED:
            break
        points, previous, highest = box.step(points, gradient, size), values, torch.fmax(values, highest)
    return best
