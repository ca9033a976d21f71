"""Noticing that a policy's gradients are useless, and estimating them from differences of its outputs."""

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
PROBED_VALUES = 1 << 22
USELESS = 1e-3  # a gradient below this share of the finite difference says nothing of the policy
VISITED_STEPS, CORNERS = 32, 4


def slopes(forward: Forward, points: Tensor, box: Box, cotangent: Tensor, seed: int = 0) -> Tensor:
    """Like the gradient of `cotangent · forward` at `points`, but across the whole `box`, along each coordinate."""
    generator, inputs = torch.Generator().manual_seed(seed), points[0].numel()
    probes = min(inputs, MAX_PROBES)
    groups = torch.randperm(inputs, generator=generator).view(points.shape[1:]) % probes
    up = (torch.rand(points.shape[1:], generator=generator) < 0.5) | (inputs == probes)
    one, other, changes = box.upper.where(up, box.lower), box.lower.where(up, box.upper), []
    for chunk in torch.arange(probes).split(max(1, PROBED_VALUES // points.numel())):
        moved = groups == chunk.view(-1, *[1] * points.dim())
        ends = [forward(side.where(moved, points).flatten(0, 1)) for side in (one, other)]
        changes.append(((ends[0] - ends[1]).view(len(chunk), *cotangent.shape) * cotangent).sum(2))
    return (torch.cat(changes).T[:, groups] / (one - other)).nan_to_num(0, 0, 0)


class _Estimated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, estimator: "FiniteDifferences") -> Tensor:
        ctx.points, ctx.estimator = points, estimator
        return estimator.forward(points)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        ctx.estimator.calls += 1
        forward, box, flat = ctx.estimator.forward, ctx.estimator.box, ~cotangent.any(1)
        found = slopes(forward, ctx.points, box, cotangent.masked_fill(flat[:, None], 1), ctx.estimator.calls)
        if flat.any():  # on a plateau of the objective, take the way that changes the outputs most
            here = forward(ctx.points)
            up, down = ((forward(box.step(box.centre, way, 1.0)) - here).abs().sum(1) for way in (found, -found))
            found = found.where(per_row(~flat | (up >= down), found), -found)
        return found, None


class FiniteDifferences:
    """`forward`, with `slopes` across the current `box` as its gradient."""

    def __init__(self, forward: Forward) -> None:
        self.forward, self.calls = forward, 0
        self.box: Box | None = None

    def __call__(self, points: Tensor) -> Tensor:
        outputs: Tensor = _Estimated.apply(points, self)
        return outputs


def _probed(forward: Forward, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, unequal weights for them, and the gradient of their weighted sum."""
    with torch.enable_grad():
        outputs = forward(points := inputs.clone().requires_grad_())
        cotangent = torch.linspace(1, 2, outputs.shape[1]).expand_as(outputs)
        (gradient,) = torch.autograd.grad(outputs, points, cotangent)
    return outputs.detach(), cotangent, gradient


def hides_gradients(agent: Agent) -> bool:
    """Whether the policy's outputs depend on some input while the gradient does not show it."""
    inputs, outputs = agent.sample()
    try:
        _, cotangent, gradient = _probed(agent.policy, inputs)
    except RuntimeError:  # autograd does not reach the inputs at all
        return True
    gradient = gradient.nan_to_num(0, 0, 0)
    if not gradient.any():
        return bool((outputs != outputs[0]).any())
    try:
        with torch.no_grad():
            return _misses_inputs(agent.policy, inputs, cotangent, gradient) or _misleads(
                agent.policy, inputs, cotangent, gradient
            )
    except Exception:  # a probe that could not look is no clean one
        return True


def _misses_inputs(forward: Forward, inputs: Tensor, cotangent: Tensor, gradient: Tensor) -> bool:
    shown = gradient.abs().amax(0)
    if shown.numel() <= MAX_PROBES:
        found = slopes(forward, inputs, Box.around(inputs, torch.tensor(0.5)), cotangent).abs().amax(0)
        return bool(((shown < USELESS * found) & (found > USELESS * found.max())).any())
    move = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    unseen, whole = ((forward(inputs + part) - forward(inputs)).abs().sum() for part in (move * (shown == 0), move))
    return bool(unseen > 0.2 * whole)


def _misleads(forward: Forward, inputs: Tensor, cotangent: Tensor, gradient: Tensor) -> bool:
    """Whether small steps up the gradient lead down more than up."""
    step = 1e-3 * gradient.sign()
    rises = ((forward(inputs + step) - forward(inputs - step)) * cotangent).sum(1)
    return bool((rises < 0).sum() > 0.75 * len(rises))


def saturates(agent: Agent, threat: Threat, grid: Sequence[float]) -> bool:
    """Whether, at some eps, the policy is flat in most of the visited states where the threat can move its outputs."""
    try:
        states, generator = _visited(agent), torch.Generator().manual_seed(0)
        outputs, _, gradient = _probed(agent.policy, states)
        for box in (threat.around(states, eps) for eps in grid):
            corners = [box.sample(torch.randn(states.shape, generator=generator).sign()) for _ in range(CORNERS)]
            change = torch.stack([(agent.policy(corner) - outputs).abs().amax(1) for corner in corners]).amax(0)
            moved = change > 0.05 * outputs.abs().max()
            blind = moved & ((gradient.abs() * box.radius).flatten(1).sum(1) < USELESS * change)
            if blind.sum() > max(2, int(moved.sum()) // 2):
                return True
    except Exception:  # a probe that could not look is no clean one
        return True
    return False


def _visited(agent: Agent) -> Tensor:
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
