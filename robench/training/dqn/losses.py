"""The losses of SA-DQN (Zhang, Chen et al., NeurIPS 2020), as pure functions that give one value for each row.

`values` and `margins` have the shape (batch, actions), as does a `mask` of the allowed actions; None allows all.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robench.ascent import ascend, gradient_of
from robench.bounds import mixed_bounds, to_layers
from robench.bounds.margins import differences, followed_by
from robench.policies import masked
from robench.threats import Box

PGD_REACH = 2.5  # enough to cross the box from any start


def next_values(target: Tensor, online: Tensor | None, mask: Tensor | None) -> Tensor:
    """The `target` values of the best allowed action, which `online` chooses in double DQN."""
    best = masked(target if online is None else online, mask).argmax(1, keepdim=True)
    return target.gather(1, best).squeeze(1)


def td_loss(errors: Tensor, kind: str) -> Tensor:
    return errors.square() if kind == "squared" else F.huber_loss(errors, torch.zeros_like(errors), reduction="none")


def certified_margins(net: nn.Module, box: Box, chosen: Tensor, actions: int, beta: float) -> Tensor:
    """Lower bounds over `box` on the `chosen` action's lead over each action: CROWN-IBP and IBP mixed by `beta`."""
    layers = followed_by(to_layers(net), differences(chosen, actions, box.lower.dtype))
    return mixed_bounds(layers, box.lower, box.upper, beta)[0]


def margins_at(values: Tensor, chosen: Tensor) -> Tensor:
    """The `chosen` action's lead over each action."""
    return values.gather(1, chosen[:, None]) - values


def least(margins: Tensor, chosen: Tensor, mask: Tensor | None) -> Tensor:
    """The margin over the closest other allowed action; infinite where there is none."""
    return -masked(-margins, mask).scatter(1, chosen[:, None], -torch.inf).amax(1)


def hinge(margins: Tensor, chosen: Tensor, mask: Tensor | None, enough: float) -> Tensor:
    """Minus each row's own least margin, which stops counting once it is `enough`."""
    return -least(margins, chosen, mask).clamp(max=enough)


def cross_entropy(margins: Tensor, chosen: Tensor, mask: Tensor | None) -> Tensor:
    """Of the chosen action, with every other as close to it as `margins` allow."""
    return F.cross_entropy(masked(-margins, mask), chosen, reduction="none")


def margin_attack(
    net: nn.Module, box: Box, chosen: Tensor, mask: Tensor | None, steps: int, noise: Tensor, reach: float | None = None
) -> Tensor:
    """Points of `box` at which the `chosen` action's least margin is small, by PGD.

    It starts from `noise`, which is uniform in ±1. Its steps add up to `reach` times the box's radius.
    """
    gradient = gradient_of(lambda points: -least(margins_at(net(points), chosen), chosen, mask).nan_to_num(posinf=0))
    return ascend(gradient, box, box.sample(noise), steps, (reach or PGD_REACH) / steps)
