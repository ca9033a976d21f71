"""What stands in for a gradient that cannot be trusted: several directions compete, and the outputs pick the winner.

A `cotangent` (batch, outputs) here is the weights that sum each row's outputs to one number.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from robench.threats import Box, per_row

Forward = Callable[[Tensor], Tensor]
FEW_INPUTS = 512  # up to so many, each input is probed alone
GROUPS = 128  # more inputs are probed in so many random groups
PROBED_VALUES = 1 << 22  # the most input values in one forward pass, which bounds the memory
CORNER_INPUTS = 6  # with so many inputs every corner of a box is tried, and with more, as many random ones
AVERAGED = 32  # random points of a box, over which a rough gradient is averaged


def slopes(forward: Forward, points: Tensor, box: Box, cotangent: Tensor, seed: int = 0) -> Tensor:
    """Estimate the gradient of `cotangent · forward` at `points`, by differences across the whole `box`.

    Each probe moves one group of inputs from one side of the box to the other. With few inputs, each is a group of its
    own. With many, the inputs of a group move in random directions, so that their effects do not always cancel.
    """
    generator = torch.Generator().manual_seed(seed)
    inputs = points[0].numel()
    probes = inputs if inputs <= FEW_INPUTS else GROUPS
    group_of_input = torch.randperm(inputs, generator=generator).view(points.shape[1:]) % probes
    upwards = (torch.rand(points.shape[1:], generator=generator) < 0.5) | (inputs == probes)
    end, start = box.upper.where(upwards, box.lower), box.lower.where(upwards, box.upper)
    changes = []
    for groups in torch.arange(probes).split(max(1, PROBED_VALUES // points.numel())):
        moved = group_of_input == groups.view(-1, *[1] * points.dim())
        at_end, at_start = (forward(side.where(moved, points).flatten(0, 1)) for side in (end, start))
        changes.append(((at_end - at_start).view(len(groups), *cotangent.shape) * cotangent).sum(2))
    return (torch.cat(changes).T[:, group_of_input] / (end - start)).nan_to_num(0, 0, 0)


def _own_gradient(forward: Forward, points: Tensor, cotangent: Tensor) -> Tensor:
    """Give autograd's gradient, with zeros where there is none or it is not finite."""
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        try:
            (gradient,) = torch.autograd.grad(forward(points.clone()), points, cotangent)
        except RuntimeError:  # autograd does not reach the inputs
            return torch.zeros_like(points)
    return gradient.nan_to_num(0, 0, 0)


def _averaged_gradient(forward: Forward, box: Box, cotangent: Tensor, generator: torch.Generator) -> Tensor:
    """Average autograd's gradient over the box, which cancels ripples."""
    total = torch.zeros_like(box.centre)
    for _ in range(AVERAGED):
        noise = 2 * torch.rand(box.centre.shape, generator=generator) - 1
        total += _own_gradient(forward, box.sample(noise), cotangent)
    return total / AVERAGED


def _corners(box: Box, generator: torch.Generator) -> list[Tensor]:
    """Give directions that lead to corners of the box: to all of them if they are few, and else to random ones."""
    shape = box.centre.shape[1:]
    if shape.numel() <= CORNER_INPUTS:
        signs = torch.tensor(list(product([-1.0, 1.0], repeat=shape.numel())))
    else:
        signs = torch.randn(2**CORNER_INPUTS, shape.numel(), generator=generator).sign()
    return [corner.view(shape).expand_as(box.centre) for corner in signs]


def _best(forward: Forward, points: Tensor, box: Box, cotangent: Tensor, directions: list[Tensor]) -> Tensor:
    """Pick, for each row, the direction whose push to the edge of the box gains most. The first wins a tie.

    A row whose cotangent is zero does not say which way its outputs should move, so any change counts as a gain.
    """
    pushed = torch.stack([points, *(box.step(box.centre, direction, 1.0) for direction in directions)])
    parts = pushed.split(max(1, PROBED_VALUES // points.numel()))
    outputs = torch.cat([forward(part.flatten(0, 1)) for part in parts]).view(len(pushed), *cotangent.shape)
    changes = outputs[1:] - outputs[0]
    gains = torch.where(cotangent.any(1), (changes * cotangent).sum(2), changes.abs().sum(2))
    winners = gains.nan_to_num(-torch.inf).argmax(0)
    return torch.stack(directions)[winners, torch.arange(len(points))]


def best_direction(forward: Forward, points: Tensor, box: Box, cotangent: Tensor, seed: int) -> Tensor:
    """Find the direction that raises `cotangent · forward` most within `box`, whatever the gradient is worth."""
    generator = torch.Generator().manual_seed(seed)
    undecided = ~cotangent.any(1)
    weights = cotangent.masked_fill(undecided[:, None], 1)
    differences = slopes(forward, points, box, weights, seed)
    own = _own_gradient(forward, points, weights)
    directions = [differences, -differences, own, -own]
    if points[0].numel() > FEW_INPUTS and own.any():  # differences in groups are coarse
        directions.append(_averaged_gradient(forward, box, weights, generator))
    flat = ~differences.flatten(1).any(1)
    if flat.any():  # no input moves the outputs alone, but several together may
        directions += [corner * per_row(flat, points) for corner in _corners(box, generator)]
    return _best(forward, points, box, cotangent, directions)


class _EstimatedGradient(torch.autograd.Function):
    """The true outputs on the way forward, and `best_direction` on the way back."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, estimator: "FiniteDifferences") -> Tensor:
        ctx.points = points
        ctx.estimator = estimator
        return estimator.forward(points.detach())

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        estimator = ctx.estimator
        estimator.calls += 1
        return best_direction(estimator.forward, ctx.points.detach(), estimator.box, cotangent, estimator.calls), None


class FiniteDifferences:
    """Wraps `forward`, so that autograd gets `best_direction` as its gradient. Set `box` before each backward pass."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.calls = 0  # seeds each estimate, so that the groups of inputs differ between them
        self.box: Box | None = None

    def __call__(self, points: Tensor) -> Tensor:
        outputs: Tensor = _EstimatedGradient.apply(points, self)
        return outputs
