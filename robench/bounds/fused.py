"""IBP and CROWN-IBP of a ReLU network as one autograd node, with hand-written gradients at the weights.

Robust training spends most of its time here, and autograd would keep and revisit every intermediate tensor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robench.bounds.activations import Relu
from robench.bounds.layers import Dense, Interval, Layer
from robench.nn.products import is_large, linear

_where_positive = torch.ops.aten.threshold_backward.default  # (values, x, 0): values where x > 0, and else 0


class _Interval(NamedTuple):
    """One linear layer: its inputs' `middle` and `reach`, and its outputs' bounds."""

    middle: Tensor
    reach: Tensor
    sizes: Tensor
    low: Tensor
    high: Tensor


class _Relaxed(NamedTuple):
    """One ReLU of the backward pass. Coefficients have the shape (batch or 1, functions, units)."""

    above: Tensor
    below: Tensor
    positive: Tensor  # the positive part of the coefficients on its output
    inputs: Tensor  # the coefficients on its input


def fused_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor, beta: float) -> Interval | None:
    """As `mixed_bounds`, or None unless this is training of a plain network on a fixed box."""
    dense = [layer for layer in layers[::2] if isinstance(layer, Dense) and layer.weight.dim() == 2 and not layer.ball]
    plain = len(layers) == 2 * len(dense) - 1 > 1 and all(type(layer) is Relu for layer in layers[1::2])
    fixed = lower.dtype == torch.float32 and not (lower.requires_grad or upper.requires_grad)
    if not (plain and fixed and torch.is_grad_enabled() and dense[0].weight.requires_grad):
        return None
    low, high = _Fused.apply(lower, upper, beta, *(layer.weight for layer in dense), *(layer.bias for layer in dense))
    return low, high


def _rows(a: Tensor, weight: Tensor) -> Tensor:
    return linear(a.flatten(0, 1), weight, None).view(*a.shape[:2], -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lower: Tensor, upper: Tensor, beta: float, *parameters: Tensor) -> Interval:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        boxes: list[_Interval] = []
        for weight, bias in zip(weights, biases, strict=True):
            lower, upper = (boxes[-1].low.relu(), boxes[-1].high.relu()) if boxes else (lower, upper)
            middle, reach, sizes = (upper + lower).div_(2), (upper - lower).div_(2), weight.abs()
            centre, radius = linear(middle, weight, bias), linear(reach, sizes, None)
            boxes.append(_Interval(middle, reach, sizes, centre - radius, centre + radius))
        ctx.save_for_backward(*parameters)
        # Keeping the outputs themselves would tie the graph in a cycle.
        ctx.boxes, ctx.beta, ctx.relaxed = [*boxes[:-1], boxes[-1]._replace(low=lower, high=upper)], beta, []
        if beta == 0:
            return boxes[-1].low, boxes[-1].high
        a, bound = torch.cat([weights[-1], -weights[-1]])[None], torch.cat([biases[-1], -biases[-1]])
        for box, weight, bias in reversed(list(zip(boxes[:-1], weights, biases, strict=False))):
            left, right, positive = (-box.low).relu_(), box.high.relu(), a.relu()
            above = right / (left + right).clamp_(min=1e-19)
            below = above.round()
            a = (a * below[:, None]).addcmul_(positive, (above - below)[:, None])
            bound = bound + ((above * left)[:, None] @ positive.mT)[:, 0] + a @ bias
            ctx.relaxed.insert(0, _Relaxed(above, below, positive, a))
            a = _rows(a, weight.T)
        ctx.corners = torch.addcmul(boxes[0].middle[:, None], a.sign(), boxes[0].reach[:, None])
        high, negated_low = (bound + (a * ctx.corners).sum(2)).chunk(2, 1)
        return torch.lerp(boxes[-1].low, -negated_low, beta), torch.lerp(boxes[-1].high, high, beta)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_low: Tensor, of_high: Tensor) -> tuple[Tensor | None, ...]:
        count, beta = len(ctx.boxes), ctx.beta
        weights, biases = ctx.saved_tensors[:count], ctx.saved_tensors[count:]
        of_weights, of_biases, of_boxes = (
            _through_lines(ctx, weights, biases, beta * torch.cat([of_high, -of_low], 1)) if beta else ([], [], [])
        )
        of_low, of_high, found = (1 - beta) * of_low, (1 - beta) * of_high, list[Interval]()
        for index in reversed(range(count)):
            box, weight, of_centre, of_radius = ctx.boxes[index], weights[index], of_high + of_low, of_high - of_low
            of_weight = linear(of_centre.T, box.middle.T, None).addcmul_(
                linear(of_radius.T, box.reach.T, None), weight.sign()
            )
            found.insert(
                0,
                (of_weight.add_(of_weights[index]), of_centre.sum(0) + of_biases[index])
                if beta
                else (of_weight, of_centre.sum(0)),
            )
            if index:
                of_middle, of_reach = linear(of_centre / 2, weight.T, None), linear(of_radius / 2, box.sizes.T, None)
                of_low = _where_positive(of_middle - of_reach, ctx.boxes[index - 1].low, 0)
                of_high = _where_positive(of_middle + of_reach, ctx.boxes[index - 1].high, 0)
                if beta:
                    of_low, of_high = of_low + of_boxes[index - 1][0], of_high + of_boxes[index - 1][1]
        return None, None, None, *(pair[0] for pair in found), *(pair[1] for pair in found)


def _through_lines(
    ctx: Any, weights: Sequence[Tensor], biases: Sequence[Tensor], of_bounds: Tensor
) -> tuple[list[Tensor], list[Tensor], list[Interval]]:
    """The backward pass's gradients at the weights, the biases, and the bounds that its lines were drawn over.

    The gradient at a layer's coefficients is the value there of the relaxed network, at the corner that it points to.
    """
    of_weights, of_biases, of_boxes = [], [], []
    # A loss on the further of two bounds leaves half of the functions without a gradient.
    batch, functions = of_bounds.shape
    used = of_bounds.abs().topk(max(1, int(of_bounds.count_nonzero(1).max()))).indices
    places = (used + functions * torch.arange(batch, device=used.device)[:, None]).flatten()

    def kept(a: Tensor) -> Tensor:
        rows = a[0].index_select(0, used.flatten()) if len(a) == 1 else a.flatten(0, 1).index_select(0, places)
        return rows.view(*used.shape, -1)

    scale = kept(of_bounds[..., None])
    values = scale * kept(ctx.corners)
    for relaxed, box, weight, bias in zip(ctx.relaxed, ctx.boxes, weights, biases, strict=False):
        above, below, positive, inputs = relaxed.above, relaxed.below, kept(relaxed.positive), kept(relaxed.inputs)
        of_weights.append(linear(inputs.flatten(0, 1).T, values.flatten(0, 1).T, None))
        of_biases.append(scale.flatten() @ inputs.flatten(0, 1))
        values, left = _rows(values, weight).addcmul_(scale, bias), (-box.low).relu_()
        of_offset, width = (scale.mT @ positive)[:, 0], (left + box.high.relu()).clamp_(min=1e-19)
        of_above = ((values * positive).sum(1) + of_offset * left) / width
        of_boxes.append(
            (
                _where_positive(above * (of_above - of_offset), left, 0),
                _where_positive(of_above * (1 - above), box.high, 0),
            )
        )
        lifted = (scale * (above * left)[:, None]).addcmul_(values, (above - below)[:, None])
        values = _where_positive(lifted, positive, 0).addcmul_(values, below[:, None])
    of_last = values.new_zeros(functions, values.shape[2]).index_add_(0, used.flatten(), values.flatten(0, 1))
    return [*of_weights, torch.sub(*of_last.chunk(2))], [*of_biases, torch.sub(*of_bounds.sum(0).chunk(2))], of_boxes


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return linear(gradient, weight.T, None), linear(gradient.T, x.T, None), gradient.sum(0)


def outputs(network: nn.Module, x: Tensor) -> Tensor:
    """`network(x)` of a `Sequential`, with the same quick products as its bounds."""
    for layer in network.children():
        large = isinstance(layer, nn.Linear) and x.dtype == torch.float32 and is_large(len(x), layer.weight.numel())
        x = _Linear.apply(x, layer.weight, layer.bias) if large else layer(x)
    return x
