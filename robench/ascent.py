"""The one projected gradient ascent, shared by attacks, certificates and robust training."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.threats import Box

Objective = Callable[[Tensor], Tensor]


def ascend(
    objective: Objective,
    box: Box,
    start: Tensor,
    steps: int,
    step_size: float,
    jitter: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """The last of `steps` steepest steps up `objective`, each of `step_size` times the box's radius.

    `objective` maps points (batch, ...) to values (batch,), each row on its own. `jitter(step)` is added to
    the gradient, which makes the ascent Langevin dynamics.
    """
    points = start
    for step in range(steps):
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(objective(points).sum(), points)
        points = box.step(points.detach(), gradient if jitter is None else gradient + jitter(step), step_size)
    return points
