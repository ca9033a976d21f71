"""IBP and CROWN-IBP (Zhang et al., ICLR 2020) of a ReLU network as one autograd node, with hand-written gradients.

Robust training spends most of its time here, and autograd would keep and revisit every intermediate tensor.

CROWN bounds from above twice as many linear functions as there are outputs: each output, and then each one negated.
Their coefficients have the shape (batch or 1, functions, units). A name that starts with `d_` is a loss's gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robench.nn.products import linear, relu_backward

_LEAST_WIDTH = 1e-19


class _LayerBox(NamedTuple):
    """IBP at one linear layer: the `centre` and `radius` of its inputs, and the bounds on its outputs."""

    centre: Tensor
    radius: Tensor
    abs_weight: Tensor
    low: Tensor
    high: Tensor


class _Relaxation(NamedTuple):
    """CROWN at one ReLU: the slopes of the lines above and below it, and the coefficients on both its sides."""

    upper_slope: Tensor
    lower_slope: Tensor
    positive_on_output: Tensor
    on_input: Tensor


class _Crown(NamedTuple):
    """CROWN's pass: a relaxation for each ReLU, and the corner of the input box at which each function is highest."""

    relaxations: list[_Relaxation]
    corners: Tensor


class _CrownGradients(NamedTuple):
    """At each layer's weight and bias, and at the IBP bounds between which each ReLU was relaxed."""

    weights: list[Tensor]
    biases: list[Tensor]
    boxes: list[tuple[Tensor, Tensor]]


def crown_ibp(
    weights: Sequence[Tensor], biases: Sequence[Tensor], lower: Tensor, upper: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """`beta` times CROWN-IBP's bounds plus `1 - beta` times IBP's. Gradients reach the weights and biases only."""
    low, high = _CrownIBP.apply(lower, upper, beta, *weights, *biases)
    return low, high


class _CrownIBP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lower: Tensor, upper: Tensor, beta: float, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        weights, biases = _halves(parameters)
        boxes = _ibp(weights, biases, lower, upper)
        low, high = boxes[-1].low, boxes[-1].high
        ctx.save_for_backward(*parameters)
        # The last bounds are not needed again, and keeping the node's own outputs would tie the graph in a cycle.
        ctx.boxes, ctx.beta = [*boxes[:-1], boxes[-1]._replace(low=lower, high=upper)], beta
        if beta == 0:
            return low, high
        highest, ctx.crown = _crown(weights, biases, boxes)
        crown_high, negated_crown_low = highest.chunk(2, 1)
        return torch.lerp(low, -negated_crown_low, beta), torch.lerp(high, crown_high, beta)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_low: Tensor, d_high: Tensor) -> tuple[Tensor | None, ...]:
        weights, biases = _halves(ctx.saved_tensors)
        from_crown = None
        if ctx.beta:
            d_highest = ctx.beta * torch.cat([d_high, -d_low], 1)
            from_crown = _crown_gradients(weights, biases, ctx.boxes, ctx.crown, d_highest)
        ibp_share = 1 - ctx.beta
        d_weights, d_biases = _ibp_gradients(weights, ctx.boxes, ibp_share * d_low, ibp_share * d_high, from_crown)
        return None, None, None, *d_weights, *d_biases


def _halves(parameters: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    layers = len(parameters) // 2
    return parameters[:layers], parameters[layers:]


def _linear_of_each(coefficients: Tensor, weight: Tensor) -> Tensor:
    return linear(coefficients.flatten(0, 1), weight, None).view(*coefficients.shape[:2], -1)


def _ibp(weights: Sequence[Tensor], biases: Sequence[Tensor], lower: Tensor, upper: Tensor) -> list[_LayerBox]:
    boxes: list[_LayerBox] = []
    for weight, bias in zip(weights, biases, strict=True):
        if boxes:
            lower, upper = boxes[-1].low.relu(), boxes[-1].high.relu()
        centre, radius, abs_weight = (upper + lower).div_(2), (upper - lower).div_(2), weight.abs()
        new_centre, new_radius = linear(centre, weight, bias), linear(radius, abs_weight, None)
        boxes.append(_LayerBox(centre, radius, abs_weight, new_centre - new_radius, new_centre + new_radius))
    return boxes


def _crown(weights: Sequence[Tensor], biases: Sequence[Tensor], boxes: Sequence[_LayerBox]) -> tuple[Tensor, _Crown]:
    """Each function's upper bound (batch, functions), from the last layer back to the input."""
    coefficients, offset = torch.cat([weights[-1], -weights[-1]])[None], torch.cat([biases[-1], -biases[-1]])
    relaxations: list[_Relaxation] = []
    for index in reversed(range(len(weights) - 1)):
        below_zero, above_zero = (-boxes[index].low).relu_(), boxes[index].high.relu()
        upper_slope = above_zero / (below_zero + above_zero).clamp_(min=_LEAST_WIDTH)
        lower_slope = upper_slope.round()
        # A positive coefficient takes the upper line, and a negative one the lower.
        positive = coefficients.relu()
        coefficients = (coefficients * lower_slope[:, None]).addcmul_(positive, (upper_slope - lower_slope)[:, None])
        offset = offset + ((upper_slope * below_zero)[:, None] @ positive.mT)[:, 0] + coefficients @ biases[index]
        relaxations.insert(0, _Relaxation(upper_slope, lower_slope, positive, coefficients))
        coefficients = _linear_of_each(coefficients, weights[index].T)
    corners = torch.addcmul(boxes[0].centre[:, None], coefficients.sign(), boxes[0].radius[:, None])
    return offset + (coefficients * corners).sum(2), _Crown(relaxations, corners)


def _ibp_gradients(
    weights: Sequence[Tensor],
    boxes: Sequence[_LayerBox],
    d_low: Tensor,
    d_high: Tensor,
    from_crown: _CrownGradients | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients at the weights and the biases, with CROWN's added in on the way."""
    d_weights: list[Tensor] = []
    d_biases: list[Tensor] = []
    for index in reversed(range(len(weights))):
        box, weight = boxes[index], weights[index]
        d_centre, d_radius = d_high + d_low, d_high - d_low
        d_weight, d_bias = linear(d_centre.T, box.centre.T, None), d_centre.sum(0)
        d_weight.addcmul_(linear(d_radius.T, box.radius.T, None), weight.sign())
        if from_crown:
            d_weight, d_bias = d_weight.add_(from_crown.weights[index]), d_bias + from_crown.biases[index]
        d_weights.insert(0, d_weight)
        d_biases.insert(0, d_bias)
        if index == 0:
            break
        via_centre, via_radius = linear(d_centre / 2, weight.T, None), linear(d_radius / 2, box.abs_weight.T, None)
        d_low = relu_backward(via_centre - via_radius, boxes[index - 1].low)
        d_high = relu_backward(via_centre + via_radius, boxes[index - 1].high)
        if from_crown:
            d_low, d_high = d_low + from_crown.boxes[index - 1][0], d_high + from_crown.boxes[index - 1][1]
    return d_weights, d_biases


def _crown_gradients(
    weights: Sequence[Tensor], biases: Sequence[Tensor], boxes: Sequence[_LayerBox], crown: _Crown, d_highest: Tensor
) -> _CrownGradients:
    """The gradient at a layer's coefficients is the relaxed network's value there, at the function's corner.

    So this runs the relaxed network forwards from the corners, with each function's values scaled by its gradient.
    """
    # A loss on the further of two bounds leaves half of the functions without a gradient. Those are skipped.
    batch, functions = d_highest.shape
    used = d_highest.abs().topk(max(1, int(d_highest.count_nonzero(1).max()))).indices
    used_in_batch = (used + functions * torch.arange(batch, device=used.device)[:, None]).flatten()

    def only_used(rows: Tensor) -> Tensor:
        if len(rows) == 1:  # shared by the whole batch
            return rows[0].index_select(0, used.flatten()).view(*used.shape, -1)
        return rows.flatten(0, 1).index_select(0, used_in_batch).view(*used.shape, -1)

    found = _CrownGradients([], [], [])
    scale = only_used(d_highest[..., None])
    values = scale * only_used(crown.corners)
    for relaxation, box, weight, bias in zip(crown.relaxations, boxes, weights, biases, strict=False):
        upper_slope, lower_slope = relaxation.upper_slope, relaxation.lower_slope
        positive, on_input = only_used(relaxation.positive_on_output), only_used(relaxation.on_input).flatten(0, 1)
        found.weights.append(linear(on_input.T, values.flatten(0, 1).T, None))
        found.biases.append(scale.flatten() @ on_input)
        values = _linear_of_each(values, weight).addcmul_(scale, bias)

        # The upper line runs from (low, 0) to (high, high), so its slope and intercept depend on the box.
        below_zero = (-box.low).relu_()
        width = (below_zero + box.high.relu()).clamp_(min=_LEAST_WIDTH)
        d_intercept = (scale.mT @ positive)[:, 0]
        d_slope_per_width = ((values * positive).sum(1) + d_intercept * below_zero) / width
        d_low = relu_backward(upper_slope * (d_slope_per_width - d_intercept), below_zero)
        d_high = relu_backward(d_slope_per_width * (1 - upper_slope), box.high)
        found.boxes.append((d_low, d_high))

        gap = (scale * (upper_slope * below_zero)[:, None]).addcmul_(values, (upper_slope - lower_slope)[:, None])
        values = relu_backward(gap, positive).addcmul_(values, lower_slope[:, None])
    d_last = values.new_zeros(functions, values.shape[2]).index_add_(0, used.flatten(), values.flatten(0, 1))
    found.weights.append(torch.sub(*d_last.chunk(2)))
    found.biases.append(torch.sub(*d_highest.sum(0).chunk(2)))
    return found
