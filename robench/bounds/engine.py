"""Interval in, interval out: bounds on a chain of layers over a batch of boxes, in the boxes' own precision."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from robench.bounds.activations import Clamp, Relu, SlopedRelu, Tanh
from robench.bounds.backward import backward_bounds, first_mixing
from robench.bounds.checks import check_not_crossed
from robench.bounds.layers import Affine, Convolution, Dense, Flatten, Interval, Layer
from robench.bounds.normalisation import OverGroups
from robench.bounds.shallow import shallow_bounds


def propagate(layers: Sequence[Layer], lower: Tensor, upper: Tensor, method: str) -> Interval:
    """Bounds on the output of `layers`, for training. Certificates go through `Bounds`, which checks them.

    `ibp` pushes intervals forwards. `crown-ibp` relaxes each activation over those intervals and makes one
    backward pass. `crown` makes one before each activation too, and intersects it with the interval there.
    """
    if method != "crown":
        return mixed_bounds(layers, lower, upper, beta=float(method == "crown-ibp"))
    first = first_mixing(layers) or 0
    if found := shallow_bounds(layers[first:], *intervals(layers[:first], lower, upper)[-1]):
        return found
    chain, boxes = refined(layers, lower, upper)
    if _intervals_are_loose(chain):
        boxes[-1] = intersect(boxes[-1], backward_bounds(chain, boxes))
        if any(isinstance(layer, Relu) for layer in chain):
            sloped = [SlopedRelu() if isinstance(layer, Relu) else layer for layer in chain]
            boxes[-1] = intersect(boxes[-1], backward_bounds(sloped, boxes))
    return boxes[-1]


def mixed_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor, beta: float) -> Interval:
    """`beta` times CROWN-IBP's bounds plus `1 - beta` times IBP's (Zhang et al., ICLR 2020)."""
    boxes = intervals(layers, lower, upper)
    if beta == 0 or not layers:
        return boxes[-1]
    low, high = backward_bounds(layers, boxes)
    if beta == 1:
        return low, high
    return torch.lerp(boxes[-1][0], low, beta), torch.lerp(boxes[-1][1], high, beta)


def intervals(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> list[Interval]:
    """The box before each layer, and the one after the last."""
    boxes = [(lower, upper)]
    for layer in layers:
        boxes.append(layer.interval(*boxes[-1]))
    return boxes


def intersect(one: Interval, other: Interval) -> Interval:
    """The tighter of two bounds on the same values. If they exclude each other, that is an error."""
    low, high = torch.maximum(one[0], other[0]), torch.minimum(one[1], other[1])
    check_not_crossed(low, high)
    return torch.minimum(low, high), torch.maximum(low, high)  # where rounding alone crossed them, both values count


def _intervals_are_loose(layers: Sequence[Layer]) -> bool:
    """Intervals are exact until a layer follows one that mixes coordinates."""
    return first_mixing(layers[:-1]) is not None


def refined(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> tuple[list[Layer], list[Interval]]:
    """The layers without the ReLU units that are off in every row, and CROWN's box before each and after the last.

    Feature maps keep their intervals: a backward pass from each of their units would cost more than all the rest.
    """
    chain, boxes = list(layers), [(lower, upper)]
    for index in range(len(chain)):
        boxes.append(chain[index].interval(*boxes[-1]))
        match chain[index : index + 3]:
            case [Dense(), Relu(), Dense()]:
                if _intervals_are_loose(chain[: index + 1]):
                    _tighten_unstable(chain[: index + 1], boxes)
                _drop_dead(chain, boxes, index)
            case [Dense() | OverGroups(), _, *_] if boxes[-1][0].dim() == 2 and _intervals_are_loose(
                chain[: index + 1]
            ):
                boxes[-1] = intersect(boxes[-1], backward_bounds(chain[: index + 1], boxes))
    return chain, boxes


def _tighten_unstable(chain: Sequence[Layer], boxes: list[Interval]) -> None:
    """Tighten the last box for the units that may have either sign. A ReLU is exact on the others already."""
    (low, high), last = boxes[-1], chain[-1]
    assert isinstance(last, Dense)
    if len(units := ((low < 0) & (high > 0)).any(0).nonzero().squeeze(1)):
        part = low.index_select(1, units), high.index_select(1, units)
        part = intersect(part, backward_bounds([*chain[:-1], last.outputs(units)], [*boxes[:-1], part]))
        boxes[-1] = low.index_copy(1, units, part[0]), high.index_copy(1, units, part[1])


def _drop_dead(chain: list[Layer], boxes: list[Interval], index: int) -> None:
    """Remove the units of `chain[index]` that the next ReLU always turns off, if they are enough to save time."""
    (low, high), before, after = boxes[-1], chain[index], chain[index + 2]
    assert isinstance(before, Dense) and isinstance(after, Dense)
    live = ~(high.amax(0) <= 0)
    live[0] = True  # so that no layer is empty
    if len(units := live.nonzero().squeeze(1)) < 0.9 * len(live):
        chain[index], chain[index + 2] = before.outputs(units), after.inputs(units)
        boxes[-1] = low.index_select(1, units), high.index_select(1, units)


def over_ball(layers: Sequence[Layer], centre: Tensor, radius: Tensor) -> tuple[list[Layer], Tensor, Tensor]:
    """Layers and a box whose bounds hold over the ellipsoid of `radius` around `centre`."""
    for index, layer in enumerate(layers):
        if isinstance(layer, Dense | Convolution):
            return [replace(layer, ball=True), *layers[index + 1 :]], centre - radius, centre + radius
        if isinstance(layer, Affine):
            centre, radius = (centre - layer.shift) * layer.factor, radius * layer.factor.abs()
        elif isinstance(layer, Flatten):
            centre, radius = layer.interval(centre, radius)
        elif isinstance(layer, Relu | Tanh | Clamp):  # these move no two values further apart
            centre = layer.apply(centre)
        else:
            return list(layers[index:]), centre - radius, centre + radius
    return [], centre - radius, centre + radius
