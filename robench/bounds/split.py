"""Branch and bound over the input box. Every part has sound bounds at all times, so it may stop at any budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robench.bounds import costs
from robench.bounds.activations import Relu
from robench.bounds.backward import both_signs, first_mixing, upper_bounds
from robench.bounds.cuts import halves, influence
from robench.bounds.engine import intervals, propagate, refined
from robench.bounds.folding import folded
from robench.bounds.layers import Dense, Interval, Layer, dot

DEFAULT_EFFORT = 1.0
SECONDS = 0.6  # that an effort of 1 buys for one state, as `costs` estimates them
HALVED_A_ROUND = 64
FEWEST_PARTS = 8
TUNING_SHARE = 0.2  # of the time, for tuning slopes at the end. The root takes less
CLOSE_ENOUGH = 1e-3  # a bound within this share of the output's range of an attained value is left alone
TUNING_STEPS = 12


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


def signed(box: Interval) -> Tensor:
    """Upper bounds on the outputs, and then on their negatives."""
    return torch.cat([box[1].flatten(1), -box[0].flatten(1)], dim=1)


def _tuned(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> Tensor:
    """Upper bounds (batch, functions) with the lower lines' slopes found by gradient descent."""
    chain, boxes = refined(layers, lower, upper)
    (a, constant, end), best = both_signs(chain, boxes[-1][0]), signed(boxes[-1])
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


def round_cost(layers: Sequence[Layer], boxes: Sequence[Interval], slopes: Tensor) -> float:
    """The estimated seconds of refining `boxes`, and of finding and using the `slopes` of every output."""
    rows, functions, _ = slopes.shape
    return costs.refining(layers, boxes) + costs.backward_pass(layers, rows, functions + 2) + costs.bookkeeping(slopes)


def is_affordable(layers: Sequence[Layer], box: Interval, seconds: float) -> bool:
    """Whether `seconds` buy enough parts to gain anything."""
    return FEWEST_PARTS * costs.refining(layers, intervals(layers, *box)) <= seconds


def _bounded(
    layers: Sequence[Layer], lower: Tensor, upper: Tensor, inherited: Tensor, clock: costs.Clock
) -> tuple[Parts, Tensor]:
    """The parts, and the best value of each function at the corners that their linear bounds point to."""
    chain, boxes = refined(layers, lower, upper)
    a, constant, end = both_signs(chain, boxes[-1][0])
    bounds, slopes = upper_bounds(chain[:end], boxes, a, 0)
    bounds = torch.minimum(torch.minimum(bounds + constant, signed(boxes[-1])), inherited)
    slopes = slopes.expand(len(lower), -1, -1)
    choosing = costs.influence(chain, len(lower), bounds.shape[1])
    clock.add_round(round_cost(chain, boxes, slopes) + choosing, len(lower))
    worst, functions = bounds.argmax(0), torch.arange(bounds.shape[1], device=bounds.device)
    corners = torch.where(slopes[worst, functions] > 0, upper[worst], lower[worst])
    cuts = (influence(chain[:end], boxes, a) * (upper - lower)[:, None]).argmax(2)
    parts = Parts(lower, upper, bounds, cuts)
    return parts, signed(intervals(layers, corners, corners)[-1]).amax(0)


def _tunable(layers: Sequence[Layer], box: Interval, functions: int, seconds: float) -> int:
    """How many parts can be tuned within `seconds`."""
    refining = costs.refining(layers, intervals(layers, *box))
    none, one = (3 * TUNING_STEPS * costs.backward_pass(layers, rows, functions) for rows in (0, 1))
    return max(0, int((seconds - none) / (one - none + refining)))


def _one_state(layers: Sequence[Layer], lower: Tensor, upper: Tensor, seconds: float) -> Tensor:
    root = signed(propagate(layers, lower, upper, "crown"))
    if not is_affordable(layers, (lower, upper), seconds):
        return root[0]
    layers = folded(layers, lower, upper)
    if tunable := _tunable(layers, (lower, upper), root.shape[1], TUNING_SHARE * seconds):
        root = torch.minimum(root, _tuned(layers, lower, upper))
    clock = costs.Clock(seconds * (1 - 1.5 * TUNING_SHARE if tunable else 1))
    parts, attained = _bounded(layers, lower, upper, root, clock)
    width = root[0].view(2, -1).sum(0).repeat(2)
    while True:
        excess = parts.bounds - attained - CLOSE_ENOUGH * width
        # Each function has its worst parts halved, the more of them the further it is from an attained value.
        share = excess.amax(0).clamp(min=0)
        worst = excess.topk(min(len(excess), HALVED_A_ROUND), dim=0).indices
        ranks = torch.arange(1, len(worst) + 1, device=worst.device)[:, None]
        urgencies = torch.zeros_like(excess).scatter(0, worst, share * (excess.gather(0, worst) > 0) / ranks)
        urgency, function = urgencies.max(1)
        clock.spent += 6 * costs.COEFFICIENT * excess.numel()
        if not (count := clock.affordable(min(int((urgency > 0).sum()), HALVED_A_ROUND))):
            break
        chosen, rest = urgency.argsort(descending=True).split([count, len(urgency) - count])
        boxes = halves(parts.lower[chosen], parts.upper[chosen], parts.cuts[chosen, function[chosen]])
        new, reached = _bounded(layers, *boxes, parts.bounds[chosen].repeat(2, 1), clock)
        parts = Parts(*(torch.cat([old[rest], more]) for old, more in zip(parts, new, strict=True)))
        attained = torch.maximum(attained, reached)
    if tunable:
        last = worst[: max(1, min(8, tunable // root.shape[1]))].unique()[:tunable]
        parts.bounds[last] = torch.minimum(parts.bounds[last], _tuned(layers, parts.lower[last], parts.upper[last]))
    return parts.bounds.amax(0)


def splittable(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> tuple[Sequence[Layer], Interval] | None:
    """The layers from the first that mixes coordinates, and the boxes there. None for images and l2 sets."""
    if (first := first_mixing(layers)) is None:
        return None
    box = intervals(layers[:first], lower, upper)[-1]
    if box[0].dim() > 2 or (isinstance(head := layers[first], Dense) and (head.ball or head.weight.dim() == 3)):
        return None
    return layers[first:], box


@torch.no_grad()
def split_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor, effort: float = DEFAULT_EFFORT) -> Interval:
    """Never looser than `crown`, which is all that it gives for images and l2 sets. `effort` is each row's budget."""
    if (found := splittable(layers, lower, upper)) is None:
        return propagate(layers, lower, upper, "crown")
    layers, (lower, upper) = found
    rows = []
    for row in range(len(lower)):
        chain = [
            Dense(x.weight[row], x.bias[row]) if isinstance(x, Dense) and x.weight.dim() == 3 else x for x in layers
        ]
        rows.append(_one_state(chain, lower[row, None], upper[row, None], effort * SECONDS))
    high, negated_low = torch.stack(rows).chunk(2, 1)
    return -negated_low, high
