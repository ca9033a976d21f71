"""Branch and bound over the input box. Every part has sound bounds at all times, so it may stop at any budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robench.bounds.activations import Relu
from robench.bounds.backward import both_signs, first_mixing, upper_bounds
from robench.bounds.engine import intervals, propagate, refined
from robench.bounds.layers import Dense, Interval, Layer, dot

DEFAULT_EFFORT = 1.0
WORK = 9e9  # the multiplications that an effort of 1 buys for one state: under a second on one core
PART_OVERHEAD = 1e6  # what a part costs beside its matrix products, in the same unit
PARTS_A_ROUND = 64
CLOSE_ENOUGH = 1e-3  # a bound within this share of the output's range of an attained value is left alone
TUNING_STEPS = 12
LOOSENING = 3.0


@dataclass(frozen=True)
class TunedRelu(Relu):
    """Each function has its own slopes, from 0 to 1, for the lower lines (alpha-CROWN; Xu et al., ICLR 2021)."""

    alpha: Tensor

    def backward(self, a: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        _, above, offset = self._pieces(lower, upper)
        below = torch.where(((lower < 0) & (upper > 0))[:, None], self.alpha, above[:, None])
        return a * torch.where(a > 0, above[:, None], below), dot(a.relu(), offset)


class Parts(NamedTuple):
    """Boxes, upper bounds (parts, functions) on the outputs and their negatives, and the input to halve for each."""

    lower: Tensor
    upper: Tensor
    bounds: Tensor
    cuts: Tensor


def _signed(box: Interval) -> Tensor:
    return torch.cat([box[1].flatten(1), -box[0].flatten(1)], dim=1)


def _tuned(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> Tensor:
    """Upper bounds (batch, functions) with the lower lines' slopes found by gradient descent."""
    chain, boxes = refined(layers, lower, upper)
    (a, constant, end), best = both_signs(chain, boxes[-1][0]), _signed(boxes[-1])
    alphas = {
        index: a.new_full((len(lower), a.shape[1], *boxes[index][0].shape[1:]), 0.5).requires_grad_()
        for index in range(end)
        if isinstance(chain[index], Relu) and boxes[index][0].dim() == 2
    }
    tuned = [TunedRelu(alphas[index]) if index in alphas else chain[index] for index in range(end)]
    for step in range(TUNING_STEPS if alphas else 0):
        with torch.enable_grad():
            found = upper_bounds(tuned, boxes, a, 0)[0] + constant
            gradients = torch.autograd.grad(found.sum(), list(alphas.values()))
        best = torch.minimum(best, found)
        for alpha, gradient in zip(alphas.values(), gradients, strict=True):
            alpha.sub_(0.5 * 0.75**step * gradient.sign()).clamp_(0, 1)
    return best


def _bounded(layers: Sequence[Layer], lower: Tensor, upper: Tensor, inherited: Tensor) -> tuple[Parts, Tensor]:
    """The parts, and the best value of each function at the corners that their linear bounds point to."""
    chain, boxes = refined(layers, lower, upper)
    a, constant, end = both_signs(chain, boxes[-1][0])
    bounds, slopes = upper_bounds(chain[:end], boxes, a, 0)
    bounds = torch.minimum(torch.minimum(bounds + constant, _signed(boxes[-1])), inherited)
    first, slopes = layers[0], slopes.expand(len(lower), -1, -1)
    # An input matters by its slope, and by how far it loosens the relaxations behind it.
    reach = first.weight.norm(dim=0) if isinstance(first, Dense) else lower.new_ones(lower.shape[1])
    loosening = LOOSENING * slopes.abs().mean(2, keepdim=True) * reach / reach.mean().clamp(min=1e-30)
    influence = (upper - lower)[:, None] * (slopes.abs() + loosening)
    worst, functions = bounds.argmax(0), torch.arange(bounds.shape[1], device=bounds.device)
    corners = torch.where(slopes[worst, functions] > 0, upper[worst], lower[worst])
    return Parts(lower, upper, bounds, influence.argmax(2)), _signed(intervals(layers, corners, corners)[-1]).amax(0)


def _one_state(layers: Sequence[Layer], lower: Tensor, upper: Tensor, budget: int) -> Tensor:
    root = torch.minimum(_signed(propagate(layers, lower, upper, "crown")), _tuned(layers, lower, upper))
    parts, attained = _bounded(layers, lower, upper, root)
    width = root[0].view(2, -1).sum(0).repeat(2)
    while budget >= 2:
        excess = parts.bounds - attained - CLOSE_ENOUGH * width
        # Each function has its worst parts halved, the more of them the further it is from an attained value.
        share = excess.amax(0).clamp(min=0)
        ranks = excess.argsort(0, descending=True).argsort(0)
        urgency, function = (share * (excess > 0) / (1 + ranks)).max(1)
        if not (count := min(int((urgency > 0).sum()), PARTS_A_ROUND // 2, budget // 2)):
            break
        chosen, rest = urgency.argsort(descending=True).split([count, len(urgency) - count])
        low, high = parts.lower[chosen], parts.upper[chosen]
        cut = torch.arange(low.shape[1], device=low.device) == parts.cuts[chosen, function[chosen]][:, None]
        middle = (low + high) / 2
        halves = torch.cat([low, middle.where(cut, low)]), torch.cat([middle.where(cut, high), high])
        new, reached = _bounded(layers, *halves, parts.bounds[chosen].repeat(2, 1))
        parts = Parts(*(torch.cat([old[rest], more]) for old, more in zip(parts, new, strict=True)))
        attained, budget = torch.maximum(attained, reached), budget - 2 * count
    worst = parts.bounds.topk(min(len(parts.bounds), 8), dim=0).indices.unique()
    parts.bounds[worst] = torch.minimum(parts.bounds[worst], _tuned(layers, parts.lower[worst], parts.upper[worst]))
    return parts.bounds.amax(0)


@torch.no_grad()
def split_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor, effort: float = DEFAULT_EFFORT) -> Interval:
    """Never looser than `crown`, which is all that it gives for images and l2 sets. `effort` is each row's budget."""
    first = first_mixing(layers)
    if first is None:
        return propagate(layers, lower, upper, "crown")
    lower, upper = intervals(layers[:first], lower, upper)[-1]
    if lower.dim() > 2 or (isinstance(head := layers[first], Dense) and (head.ball or head.weight.dim() == 3)):
        return propagate(layers[first:], lower, upper, "crown")
    sizes = [layer.weight.shape[-2:].numel() for layer in layers if isinstance(layer, Dense)]
    budget = int(effort * WORK / (PART_OVERHEAD + 2 * lower.shape[1] * sum(sizes[1:])))
    rows = []
    for row in range(len(lower)):
        chain = [
            Dense(x.weight[row], x.bias[row]) if isinstance(x, Dense) and x.weight.dim() == 3 else x for x in layers
        ]
        rows.append(_one_state(chain[first:], lower[row, None], upper[row, None], budget))
    high, negated_low = torch.stack(rows).chunk(2, 1)
    return -negated_low, high
