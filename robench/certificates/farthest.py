"""A thorough search for the observations that move a continuous action furthest, to set beside `split`'s bound."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.policies import ContinuousPolicy
from robench.threats import Box

POINTS, SURVIVORS = 32, 8  # for each state
GENERATIONS, STEPS = 4, 25
WEIGHTS_USED = 5e8  # for each state: a larger network, or a wider input, gets fewer generations and points
WEIGHTS_AN_INPUT = 200  # what the element-wise work on one input counts as
FIRST_STEP, LAST_STEP = 0.5, 0.02  # in units of the radius
MOMENTUM = 0.7
REDRAWN = 0.2  # the share of a survivor's coordinates that its copies draw anew
CHUNK_INPUTS, CHUNK_POINTS = 1 << 18, 256

Changes = Callable[[Tensor, Tensor], Tensor]  # from the network's outputs and the clean ones to a vector for each row


def action_changes(policy: ContinuousPolicy) -> Changes:
    """A clipped output keeps a faint gradient, so that the search can bring it back inside its limits."""

    def action(head: Tensor) -> Tensor:
        actions = policy.action(policy.squash(head.double()))
        return actions + 1e-3 * (head - head.detach()) if policy.squashing == "clip" else actions

    return lambda head, clean: action(head) - action(clean)


def farthest(policy: ContinuousPolicy, box: Box, changes: Changes) -> Tensor:
    """The largest l2 norm of `changes` that the search reaches in each row's set."""
    inputs = box.centre[0].numel()
    size = WEIGHTS_AN_INPUT * inputs + sum(weight.numel() for weight in policy.net.parameters())
    ascents = int(WEIGHTS_USED / (size * STEPS))
    points, generations = min(max(ascents, SURVIVORS), POINTS), min(max(ascents // POINTS, 1), GENERATIONS)
    states = max(1, min(CHUNK_POINTS, CHUNK_INPUTS // inputs) // points)
    chunks = torch.arange(len(box.centre), device=box.centre.device).split(states)
    return torch.cat([_evolve(policy, box[rows.repeat(points)], changes, len(rows), generations) for rows in chunks])


def _evolve(policy: ContinuousPolicy, box: Box, changes: Changes, states: int, generations: int) -> Tensor:
    """Ascents from random starts, and then from altered copies of the best. `box` repeats the states' sets."""
    generator, clean = torch.Generator().manual_seed(0), policy.net(box.centre.clone())

    def uniform(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, device="cpu").to(like)

    points, largest = box.sample(2 * uniform(box.centre) - 1), []
    own = torch.arange(states, device=points.device)
    for generation in range(generations):
        # Half of the first ascents begin by pushing the outputs a random way, which a flat tanh does not hinder.
        ways = (2 * uniform(clean) - 1) * (uniform(clean[:, :1]) < 0.5) if generation == 0 else None
        points, values = _ascend(policy, box, lambda head: changes(head, clean).square().sum(1), points, ways)
        best = values.view(-1, states).topk(SURVIVORS, dim=0)
        largest.append(best.values[0])
        parents = (best.indices * states + own).flatten().repeat(len(points))[: len(points)]
        fresh = box.sample(2 * uniform(points) - 1)
        points = box.project(torch.where(uniform(points) < REDRAWN, fresh, points[parents]))
    return torch.stack(largest).amax(0).sqrt()


def _ascend(
    policy: ContinuousPolicy, box: Box, objective: Callable[[Tensor], Tensor], points: Tensor, ways: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The best point of each row's ascent, and its value."""
    best, velocity = points, torch.zeros_like(points)
    highest = points.new_zeros(len(points), dtype=torch.float64)
    shape = (-1, *[1] * (points.dim() - 1))
    for step in range(STEPS):
        with torch.enable_grad():
            head = policy.net((points := points.detach().requires_grad_()).clone())
            climbed = values = objective(head)
            if ways is not None and step < STEPS // 4:
                climbed = torch.where(ways.any(1), (head * ways).sum(1), values)
            gradient = torch.autograd.grad(climbed.sum(), points)[0] if climbed.requires_grad else velocity
        points, values = points.detach(), values.detach()
        best, highest = torch.where((values > highest).view(shape), points, best), torch.maximum(values, highest)
        gradient = gradient / gradient.abs().flatten(1).mean(1).clamp(min=1e-30).view(shape)
        velocity = MOMENTUM * velocity + gradient.nan_to_num(0, 0, 0)
        points = box.step(points, velocity, FIRST_STEP * (LAST_STEP / FIRST_STEP) ** (step / STEPS))
    return best, highest
