"""The one projected gradient ascent, shared by attacks, certificates and robust training."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.threats import Box

Objective = Callable[[Tensor], Tensor]  # from points (batch, ...) to values (batch,), each row on its own
Gradient = Callable[[Tensor], Tensor]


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
