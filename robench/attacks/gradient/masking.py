"""Tests of a policy's gradients against its outputs.

A gradient that is absent, zero, saturated, rough or wrong stalls an attack, and the agent then looks robust although it
is not (Athalye et al., ICML 2018). These tests draw from generators of their own, so they change no episode.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robench.attacks.gradient.finite_differences import FEW_INPUTS, GROUPS, Forward, slopes
from robench.policies import DiscretePolicy, Policy, masked
from robench.rollout import HIDDEN_SEEDS, mask_of
from robench.threats import Box, Threat
from robench.zoo import Agent

USELESS = 1e-3  # a gradient below this share of the finite difference says nothing of the policy
VISITED_STEPS = 128  # clean steps that are played
STATES = 32  # so many of their states are tested
CORNERS = 4  # random corners of each state's threat set that are tried for saturation
CHORDS = 12  # random lines through each state, along which the gradient must predict the outputs
ROUNDING = 1e-4  # a change below this share of the outputs may be rounding error
LONGEST = 0.15  # in units of the scale. Any network bends over longer lines, however sound its gradient is
SHORTER = 1 / 8  # the share of a long line that a short one spans
LEAST_WHEN_LONG = 0.6  # a sound gradient's `agreement` along long lines
LEAST_WHEN_SHORT = 0.85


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
    if by_autograd.numel() <= GROUPS:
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


def misleads(agent: Agent, threat: Threat, grid: Sequence[float]) -> bool:
    """Whether the gradient in visited states fails to say what the threat can do to the outputs."""
    try:
        visited = _clean_states(agent)
        if _saturates(agent.policy, visited[:STATES], threat, grid):
            return True
        spread_out = visited[:: VISITED_STEPS // STATES]
        return _disagrees(agent.policy, spread_out, threat, max(grid, default=0.0))
    except Exception:  # fail closed: gradients that cannot be checked are not trusted
        return True


def _disagrees(policy: Policy, states: Tensor, threat: Threat, eps: float) -> bool:
    """Whether the gradient fails to predict the outputs, along lines as long as `eps` or along short ones."""
    length = min(eps, LONGEST)
    if states[0].numel() > FEW_INPUTS:  # the changes of so many inputs add up, and bend a network sooner
        length *= SHORTER
    if agreement(policy, threat.around(states, length)) < LEAST_WHEN_LONG:
        return True
    return agreement(policy, threat.around(states, SHORTER * length)) < LEAST_WHEN_SHORT


def _saturates(policy: Policy, states: Tensor, threat: Threat, grid: Sequence[float]) -> bool:
    """Whether, at some eps, the policy is flat in most of the states where the threat can move its outputs."""
    generator = torch.Generator().manual_seed(0)
    outputs, _, gradient = _autograd_probe(policy, states)
    for box in (threat.around(states, eps) for eps in grid):
        corners = [box.sample(torch.randn(states.shape, generator=generator).sign()) for _ in range(CORNERS)]
        change = torch.stack([(policy(corner) - outputs).abs().amax(1) for corner in corners]).amax(0)
        moved = change > 0.05 * outputs.abs().max()
        predicted_change = (gradient.abs() * box.radius).flatten(1).sum(1)
        flat = moved & (predicted_change < USELESS * change)
        if flat.sum() > max(2, int(moved.sum()) // 2):
            return True
    return False


@torch.no_grad()
def agreement(policy: Policy, box: Box) -> float:
    """Measure how well the gradient predicts the outputs' changes between opposite corners of each row's set.

    It is the cosine between predicted and real changes: 1 for a linear policy, and near 0 for a gradient that says
    nothing. Each state and output counts by how far it really moves.
    """
    generator = torch.Generator().manual_seed(0)
    signs = torch.randn(CHORDS, *box.centre.shape, generator=generator).sign()
    starts = torch.stack([box.sample(-each) for each in signs])
    ends = torch.stack([box.sample(each) for each in signs])
    at_starts = policy(starts.flatten(0, 1)).view(CHORDS, len(box.centre), -1)
    at_ends = policy(ends.flatten(0, 1)).view_as(at_starts)
    real = (at_ends - at_starts).double()  # (chords, states, outputs)

    jitter = 2 * torch.rand(box.centre.shape, generator=generator) - 1
    nearby = box.sample(jitter, 0.1)  # a state itself may lie on a kink
    predicted = torch.einsum("csi,sio->cso", (ends - starts).flatten(2), _jacobian(policy, nearby)).double()
    if isinstance(policy, DiscretePolicy) and policy.actions > 1:  # only the differences between scores decide
        real -= real.mean(2, keepdim=True)
        predicted -= predicted.mean(2, keepdim=True)

    cosines = torch.cosine_similarity(real, predicted, dim=0, eps=1e-100).nan_to_num(0)
    weights = real.norm(dim=0)
    weights = weights.where(weights > ROUNDING * at_starts.abs().amax((0, 2))[:, None], 0)
    return float((weights * cosines).sum() / weights.sum()) if weights.any() else 1.0


def _jacobian(policy: Policy, points: Tensor) -> Tensor:
    """Give each output's gradient, as (rows, inputs, outputs)."""
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        totals = policy(points).sum(0)
        gradients = [torch.autograd.grad(total, points, retain_graph=True)[0] for total in totals]
    return torch.stack(gradients, dim=-1).flatten(1, -2)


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
