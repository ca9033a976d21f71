"""What bounds on a network say of its actions over a threat set, beside what a search attains there."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from robench.ascent import Objective, ascend, gradient_of
from robench.bounds import Layer, chain_bounds, to_layers
from robench.bounds.layers import Dense
from robench.errors import UnsupportedNetworkError
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy
from robench.threats import Box

Figures = dict[str, float]
RESTARTS, STEPS = 4, 12


def layers_of(policy: Policy) -> list[Layer]:
    """The policy's network for the bound engine."""
    if type(policy) not in (ContinuousPolicy, DiscretePolicy):
        raise UnsupportedNetworkError(
            f"{type(policy).__name__} may compute its actions in a way that bounds cannot see"
        )
    return to_layers(policy.net, torch.float64)


def certified(policy: Policy, layers: Sequence[Layer], box: Box, method: str) -> Figures:
    """Means over the rows of `box`."""
    head = policy.net(box.centre.clone())
    if isinstance(policy, ContinuousPolicy):
        return _distances(policy, head, *chain_bounds(layers, box.lower, box.upper, method))
    return {"certified_rate": float((least_margins(layers, box, head, method) > 0).double().mean())}


def _distances(policy: ContinuousPolicy, head: Tensor, lower: Tensor, upper: Tensor) -> Figures:
    action, low, high = (policy.action(policy.squash(values)).double() for values in (head, lower, upper))
    distance = torch.maximum(high - action, action - low)
    figures = {
        "l1": distance.sum(1),
        "l2": distance.norm(dim=1),
        "linf": distance.amax(1),
        "range": distance.mean(1),
    }
    if policy.std is not None:
        figures["kl"] = (torch.maximum(upper - head, head - lower).double() / policy.std).square().sum(1) / 2
    return {name: float(values.mean()) for name, values in figures.items()}


def least_margins(layers: Sequence[Layer], box: Box, scores: Tensor, method: str) -> Tensor:
    """A lower bound (batch,) on the chosen action's margin over every other."""
    chosen = torch.nn.functional.one_hot(scores.argmax(1), scores.shape[1])
    rows = chosen[:, None, :] - torch.eye(scores.shape[1], dtype=torch.float64)
    if layers and isinstance(last := layers[-1], Dense):
        layers = [*layers[:-1], last.then(rows)]
    else:
        layers = [*layers, Dense(rows, rows.new_zeros(rows.shape[:2]))]
    lower, _ = chain_bounds(layers, box.lower, box.upper, method)
    return lower.masked_fill(chosen.bool(), torch.inf).amin(1)


def _searched(policy: Policy, box: Box, objective: Objective) -> Iterator[Tensor]:
    """The outputs at the points that ascents from several random starts reach."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(RESTARTS):
        points = box.sample(2 * torch.rand(box.centre.shape, generator=generator) - 1)
        for size in (0.5, 0.125):
            try:
                points = ascend(gradient_of(objective), box, points, STEPS // 2, size)
            except RuntimeError:  # no gradient reaches the inputs, so the random points stand
                break
        yield policy(points)


def attained(policy: Policy, box: Box) -> Figures:
    """The other side of the bracket: `attained_l2` is never above `l2`, nor `attained_rate` below the certified."""
    clean = policy(box.centre)
    found = list(_searched(policy, box, lambda points: policy.divergence(policy(points), clean)))
    if (
        isinstance(policy, ContinuousPolicy) and policy.squashing == "clip"
    ):  # the clip can hide gradients, or waste them
        found += _searched(policy, box, lambda x: policy.divergence(policy.action(policy(x)), policy.action(clean)))
    actions, action = torch.stack([policy.action(outputs) for outputs in found]), policy.action(clean)
    if action.is_floating_point():
        return {"attained_l2": float((actions - action).double().norm(dim=2).amax(0).mean())}
    return {"attained_rate": float((actions == action).all(0).double().mean())}
