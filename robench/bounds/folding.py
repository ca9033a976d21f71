"""A smaller network that computes the same over one box, so that bounding the box's parts is quicker."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.bounds.activations import Relu
from robench.bounds.engine import refined
from robench.bounds.layers import Dense, Interval, Layer


def folded(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> list[Layer]:
    """Without the ReLU units that are always off, and with those that are always on merged into a few."""
    chain, boxes = refined(layers, lower, upper)
    for index in reversed(range(len(chain))):  # backwards, so that the inputs of `before` are still those of `boxes`
        match chain[index : index + 3]:
            case [Dense() as before, Relu(), Dense() as after]:
                on = boxes[index + 1][0][0] >= 0
                if min(before.weight.shape[1], len(after.weight)) < on.sum():
                    chain[index], chain[index + 2] = _merged(before, after, on, boxes[index])
    return chain


def _merged(before: Dense, after: Dense, on: Tensor, box: Interval) -> tuple[Dense, Dense]:
    """The units that are `on` are one linear map. Its inputs or its outputs, whichever are fewer, take their place."""
    through = after.weight[:, on] @ before.weight[on]
    eye = torch.eye(min(through.shape), dtype=through.dtype, device=through.device)
    inner, outer = (through, eye) if len(through) == len(eye) else (eye, through)
    low, high = Dense(inner, inner.new_zeros(len(inner))).interval(*box)
    lift = (high - 2 * low)[0]  # keeps the new units above zero, with room for looser bounds
    bias = after.bias + after.weight[:, on] @ before.bias[on] - outer @ lift
    return (
        Dense(torch.cat([before.weight[~on], inner]), torch.cat([before.bias[~on], lift])),
        Dense(torch.cat([after.weight[:, ~on], outer], 1), bias),
    )
