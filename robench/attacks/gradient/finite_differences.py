"""Detect a policy whose gradients are useless, and estimate them from differences of its outputs instead.

Rounded or detached inputs and saturated units all stall a gradient attack, and the agent then looks robust although it
is not. A `cotangent` (batch, outputs) here is the weights that sum each row's outputs to one number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robench.policies import masked
from robench.rollout import HIDDEN_SEEDS, mask_of
from robench.threats import Box, Threat, per_row
from robench.zoo import Agent

Forward = Callable[[Tensor], Tensor]
MAX_PROBES = 128  # with more inputs than this, each probe moves a random group of them
PROBED_VALUES = 1 << 22  # the most input values in one forward pass, which bounds the memory
USELESS = 1e-3  # a gradient below this share of the finite difference says nothing of the policy
VISITED_STEPS = 32  # clean states in which to look for saturation
CORNERS = 4  # random corners of each state's threat set that are tried


def slopes(forward: Forward, points: Tensor, box: Box, cotangent: Tensor, seed: int = 0) -> Tensor:
    """Estimate the gradient of `cotangent · forward` at `points`, by differences across the whole `box`.

    Each probe moves one group of inputs from one side of the box to the other. With few inputs, each is a group of its
    own. With many, the inputs of a group move in random directions, so that their effects do not always cancel.
    """
    generator, inputs = torch.Generator().manual_seed(seed), points[0].numel()
    probes = min(inputs, MAX_PROBES)
    group_of_input = torch.randperm(inputs, generator=generator).view(points.shape[1:]) % probes
    upwards = (torch.rand(points.shape[1:], generator=generator) < 0.5) | (inputs == probes)
    end, start = box.upper.where(upwards, box.lower), box.lower.where(upwards, box.upper)
    changes = []
    for groups in torch.arange(probes).split(max(1, PROBED_VALUES // points.numel())):
        moved = group_of_input == groups.view(-1, *[1] * points.dim())
        at_end, at_start = (forward(side.where(moved, points).flatten(0, 1)) for side in (end, start))
        changes.append(((at_end - at_start).view(len(groups), *cotangent.shape) * cotangent).sum(2))
    return (torch.cat(changes).T[:, group_of_input] / (end - start)).nan_to_num(0, 0, 0)


class _EstimatedGradient(torch.autograd.Function):
    """The true outputs on the way forward, and `slopes` on the way back."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, estimator: "FiniteDifferences") -> Tensor:
        ctx.points, ctx.estimator = points, estimator
        return estimator.forward(points)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        ctx.estimator.calls += 1
        forward, box = ctx.estimator.forward, ctx.estimator.box
        on_plateau = ~cotangent.any(1)  # rows whose objective does not say which way the outputs should move
        estimate = slopes(forward, ctx.points, box, cotangent.masked_fill(on_plateau[:, None], 1), ctx.estimator.calls)
        if on_plateau.any():  # they go along the estimate or against it, whichever changes the outputs more
            here = forward(ctx.points)
            along, against = (
                (forward(box.step(box.centre, way, 1.0)) - here).abs().sum(1) for way in (estimate, -estimate)
            )
            estimate = estimate.where(per_row(~on_plateau | (along >= against), estimate), -estimate)
        return estimate, None


class FiniteDifferences:
    """Wraps `forward`, so that autograd gets `slopes` as its gradient. Set `box` before each backward pass."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.calls = 0  # seeds each estimate, so that the groups of inputs differ between them
        self.box: Box | None = None

    def __call__(self, points: Tensor) -> Tensor:
        outputs: Tensor = _EstimatedGradient.apply(points, self)
        return outputs


def _autograd_probe(forward: Forward, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, a cotangent, and its gradient. Its weights differ, so that opposite outputs do not cancel."""
    with torch.enable_grad():
        outputs = forward(points := inputs.clone().requires_grad_())
        cotangent = torch.linspace(1, 2, outputs.shape[1]).expand_as(outputs)
        (gradient,) = torch.autograd.grad(outputs, points, cotangent)
    return outputs.detach(), cotangent, gradient


def hides_gradients(agent: Agent) -> bool:
    """Whether the policy's outputs depend on some input while the gradient does not show it."""
    inputs, outputs = agent.sample()
    try:
        _, cotangent, gradient = _autograd_probe(agent.policy, inputs)
    except RuntimeError:  # autograd does not reach the inputs at all
        return True
    gradient = gradient.nan_to_num(0, 0, 0)
    if not gradient.any():
        return bool((outputs != outputs[0]).any())
    try:
        with torch.no_grad():
            probe = agent.policy, inputs, cotangent, gradient
            return _misses_inputs(*probe) or _points_downhill(*probe)
    except Exception:  # fail closed: gradients that cannot be checked are not trusted
        return True


def _misses_inputs(forward: Forward, inputs: Tensor, cotangent: Tensor, gradient: Tensor) -> bool:
    """Whether the outputs depend on inputs whose gradient is zero, or nearly so, in every row."""
    by_autograd = gradient.abs().amax(0)
    if by_autograd.numel() <= MAX_PROBES:
        by_differences = slopes(forward, inputs, Box.around(inputs, torch.tensor(0.5)), cotangent).abs().amax(0)
        matters = by_differences > USELESS * by_differences.max()
        return bool((matters & (by_autograd < USELESS * by_differences)).any())
    # Too many inputs to probe each: move those without a gradient together, and compare that with moving them all.
    move = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    moves = move * (by_autograd == 0), move
    hidden_change, whole_change = ((forward(inputs + each) - forward(inputs)).abs().sum() for each in moves)
    return bool(hidden_change > 0.2 * whole_change)


def _points_downhill(forward: Forward, inputs: Tensor, cotangent: Tensor, gradient: Tensor) -> bool:
    """Whether a small step up the gradient leads down in most rows."""
    step = 1e-3 * gradient.sign()
    rises = ((forward(inputs + step) - forward(inputs - step)) * cotangent).sum(1)
    return bool((rises < 0).sum() > 0.75 * len(rises))


def saturates(agent: Agent, threat: Threat, grid: Sequence[float]) -> bool:
    """Whether, at some eps, the policy is flat in most of the visited states where the threat can move its outputs."""
    try:
        states, generator = _clean_states(agent), torch.Generator().manual_seed(0)
        outputs, _, gradient = _autograd_probe(agent.policy, states)
        for box in (threat.around(states, eps) for eps in grid):
            corners = [box.sample(torch.randn(states.shape, generator=generator).sign()) for _ in range(CORNERS)]
            change = torch.stack([(agent.policy(corner) - outputs).abs().amax(1) for corner in corners]).amax(0)
            moved = change > 0.05 * outputs.abs().max()
            predicted_change = (gradient.abs() * box.radius).flatten(1).sum(1)
            flat = moved & (predicted_change < USELESS * change)
            if flat.sum() > max(2, int(moved.sum()) // 2):
                return True
    except Exception:  # fail closed: gradients that cannot be checked are not trusted
        return True
    return False


def _clean_states(agent: Agent) -> Tensor:
    policy, seen, ended = agent.policy, [], True
    with agent.make_env() as env:
        for step in range(VISITED_STEPS):
            if ended:
                observation, info = env.reset(seed=HIDDEN_SEEDS + step)
            seen.append(torch.from_numpy(np.array(observation, np.float32)))
            action = policy.action(masked(policy(seen[-1][None]), mask_of(policy, [info])))
            observation, _, terminated, truncated, info = env.step(action.numpy()[0])
            ended = terminated or truncated
    return torch.stack(seen)
