"""Projected gradient ascent within a threat set, shared by attacks, certificates and robust training."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.threats import Box, per_row

Objective = Callable[[Tensor], Tensor]  # from points (batch, ...) to values (batch,), each row on its own
Gradient = Callable[[Tensor], Tensor]
SETTLED = 1 / 64  # an adaptive ascent stops once every row's step is below this share of the radius


def gradient_of(objective: Objective) -> Gradient:
    """The function from points to the gradient of `objective` at them, by autograd."""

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
    """Projected gradient ascent with a fixed step. It returns the last points, which need not be the best.

    Args:
        gradient: A function from points to the gradient of the objective at them.
        box: The set that each row must stay in.
        start: The first points, inside `box`.
        steps: How many steps to take.
        step_size: The length of each step, as a share of the box's radius.
        jitter: A function from a step's number to noise for its gradient, which makes the ascent Langevin dynamics.
    """
    points = start.detach()
    for step in range(steps):
        direction = gradient(points)
        points = box.step(points, direction if jitter is None else direction + jitter(step), step_size)
    return points


def ascend_adaptively(objective: Objective, box: Box, start: Tensor, steps: int) -> Tensor:
    """Projected gradient ascent that returns the best point that each row has seen.

    The first step is as long as the box is wide, so it can reach any corner. A row's step halves whenever its
    objective fails to rise (after APGD; Croce and Hein, ICML 2020).
    """
    points = best = start.detach()
    size = points.new_full([len(points)], 2.0)  # each row's step, in radii
    previous = highest = points.new_full([len(points)], -torch.inf)
    for step in range(steps + 1):  # the last pass only scores the last points
        with torch.set_grad_enabled(step < steps):
            points = points.detach().requires_grad_()
            values = objective(points)
            gradient = torch.autograd.grad(values.sum(), points)[0] if step < steps else None
        points, values = points.detach(), values.detach()
        if (improved := values > highest).any():
            best = torch.where(per_row(improved, points), points, best)
        size = torch.where(values > previous, size, size / 2)
        if gradient is None or size.max() < SETTLED:
            break
        previous, highest = values, torch.fmax(values, highest)
        points = box.step(points, gradient, size)
    return best
