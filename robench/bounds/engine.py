"""Interval in, interval out: bounds on a chain of layers over a batch of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robench.bounds.activations import Activation, ParallelRelu, Relu
from robench.bounds.layers import Convolution, Dense, Interval, Layer, dot
from robench.bounds.lowering import to_layers
from robench.errors import InputError, UnsupportedNetworkError, describe, unknown

METHODS = ("ibp", "crown-ibp", "crown")
CHUNK_ELEMENTS = 1 << 23  # of the largest coefficient tensor, which keeps memory flat in the batch size


def check_method(method: str) -> None:
    if method not in METHODS:
        raise unknown("bound method", method, METHODS)


def output_bounds(module: nn.Module, lower: Tensor, upper: Tensor, method: str = "crown") -> Interval:
    """Bounds on `module(x)` for every x between `lower` and `upper`, of shape (batch, ...).

    They are computed in double precision, returned in the inputs' precision, rounded outwards, and are
    differentiable in the box and the weights. Raises UnsupportedNetworkError for a module that is not a chain
    of known layers.
    """
    return chain_bounds(to_layers(module, torch.float64), lower, upper, method)


def chain_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor, method: str) -> Interval:
    """`output_bounds` for layers in double precision."""
    check_method(method)
    lower, upper = torch.as_tensor(lower), torch.as_tensor(upper)
    if lower.shape != upper.shape or lower.numel() == 0 or lower.dim() == 0:
        raise InputError(f"lower and upper need one shape (batch, ...), not {[*lower.shape]} and {[*upper.shape]}")
    if not bool(((lower <= upper) & (upper - lower).isfinite()).all()):
        raise InputError("lower and upper must be finite, and lower must not exceed upper")
    if lower.dim() == 1:
        low, high = chain_bounds(layers, lower[None], upper[None], method)
        return low[0], high[0]
    sample = lower[:1].double(), upper[:1].double()
    try:
        shapes = [low.shape[1:] for low, _ in _intervals(_rows_of(layers, slice(1)), *sample)]
    except RuntimeError as error:
        raise InputError(f"a box of shape {[*lower.shape]} does not fit the module ({describe(error)})") from None
    if any(isinstance(layer, Dense) and len(shape) != 1 for layer, shape in zip(layers, shapes, strict=False)):
        raise UnsupportedNetworkError("a linear layer gets inputs of more than one axis; flatten them first")
    widest = max(shape.numel() for shape in shapes)
    functions = max(shape.numel() for shape in shapes[1:] or shapes if len(shape) == 1 or shape == shapes[-1])
    rows = max(1, CHUNK_ELEMENTS // (widest * (functions if method == "crown" else 2 * shapes[-1].numel())))
    chunks = [slice(first, first + rows) for first in range(0, len(lower), rows)]
    parts = [propagate(_rows_of(layers, c), lower[c].double(), upper[c].double(), method) for c in chunks]
    low, high = (torch.cat(side) for side in zip(*parts, strict=True))
    dtype = lower.dtype if lower.is_floating_point() else torch.float32
    return -_round_up(-low, dtype), _round_up(high, dtype)


def _rows_of(layers: Sequence[Layer], rows: slice) -> list[Layer]:
    """`layers` for a part of the batch, where one has weights for each row."""
    return [
        Dense(layer.weight[rows], layer.bias[rows]) if isinstance(layer, Dense) and layer.weight.dim() == 3 else layer
        for layer in layers
    ]


def _round_up(values: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = values.to(dtype)
    fixed = nearest.detach()
    return nearest + torch.where(fixed < values, fixed.nextafter(fixed.new_tensor(torch.inf)) - fixed, 0)


def propagate(layers: Sequence[Layer], lower: Tensor, upper: Tensor, method: str) -> Interval:
    """Bounds on the output of `layers`, in the inputs' precision and with no checks: the path for training.

    `ibp` pushes intervals forwards. `crown-ibp` relaxes each activation over those intervals and makes one
    backward pass. `crown` makes one before each activation too, and intersects it with the interval there.
    """
    if method == "crown":
        return _crown(layers, lower, upper)
    return mixed_bounds(layers, lower, upper, beta=float(method == "crown-ibp"))


def mixed_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor, beta: float) -> Interval:
    """`beta` times CROWN-IBP's bounds plus `1 - beta` times IBP's (Zhang et al., ICLR 2020)."""
    boxes = _intervals(layers, lower, upper)
    if beta == 0 or not layers:
        return boxes[-1]
    low, high = _Pass(layers, boxes).bounds()
    if beta == 1:
        return low, high
    return torch.lerp(boxes[-1][0], low, beta), torch.lerp(boxes[-1][1], high, beta)


def _intervals(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> list[Interval]:
    """The box before each layer, and the one after the last."""
    boxes = [(lower, upper)]
    for layer in layers:
        boxes.append(layer.interval(*boxes[-1]))
    return boxes


def _crown(layers: Sequence[Layer], lower: Tensor, upper: Tensor) -> Interval:
    boxes = [(lower, upper)]
    mixed = False  # intervals are exact until a second layer mixes coordinates
    for index, layer in enumerate(layers):
        low, high = layer.interval(*boxes[-1])
        last = index == len(layers) - 1
        # A backward pass from every unit of a feature map would cost more than all the rest together.
        if mixed and (isinstance(layer, Dense) or last):
            chains = [layers[: index + 1]]
            if last and any(isinstance(earlier, Relu) for earlier in layers):
                chains.append([ParallelRelu() if isinstance(earlier, Relu) else earlier for earlier in layers])
            for chain in chains:
                back_low, back_high = _Pass(chain, [*boxes, (low, high)]).bounds()
                low, high = torch.maximum(low, back_low), torch.minimum(high, back_high)
            low, high = torch.minimum(low, high), torch.maximum(low, high)  # rounding can cross a point's bounds
        mixed = mixed or isinstance(layer, Dense | Convolution)
        boxes.append((low, high))
    return boxes[-1]


@dataclass
class _Pass:
    """One backward pass from the end of `layers`, given the box before each and after the last."""

    layers: Sequence[Layer]
    boxes: Sequence[Interval]

    def bounds(self) -> Interval:
        # Element-wise layers at the start map a box exactly to a box, so the pass stops short of them.
        first = next((i for i, layer in enumerate(self.layers) if isinstance(layer, Dense | Convolution)), None)
        if first is None:
            return self.boxes[-1]
        match self.layers[first:]:
            case [Dense() as inner, Activation() as activation, Dense() as outer] if (
                inner.weight.dim() == outer.weight.dim() == 2 and inner.weight.shape[1] < len(outer.weight)
            ):
                return self._one_hidden_layer(inner, activation, outer, first)
        return self._general(first)

    def _general(self, first: int) -> Interval:
        """Upper bounds on the outputs and on their negatives, as one stack of functions."""
        output, last = self.boxes[-1][0], self.layers[-1]
        if isinstance(last, Dense):
            a, constant, end = last.weight.reshape(-1, *last.weight.shape[-2:]), last.bias, len(self.layers) - 1
        else:
            eye = torch.eye(output[0].numel(), dtype=output.dtype, device=output.device)
            a, constant, end = eye.reshape(1, -1, *output.shape[1:]), eye.new_zeros(len(eye)), len(self.layers)
        a, constant = torch.cat([a, -a], dim=1), torch.cat([constant, -constant], dim=-1)
        for index in reversed(range(first, end)):
            a, shift = self.layers[index].backward(a, *self.boxes[index])
            constant = constant + shift
        lower, upper = self.boxes[first]
        high, negated_low = (dot(a, (upper + lower) / 2) + dot(a.abs(), (upper - lower) / 2) + constant).chunk(2, 1)
        return -negated_low.reshape(output.shape), high.reshape(output.shape)

    def _one_hidden_layer(self, inner: Dense, activation: Activation, outer: Dense, first: int) -> Interval:
        """The same bounds, without the (batch, outputs, hidden) coefficients.

        With each pair of lines written as a mean and a half gap, both bounds need just two matrix products.
        """
        lower, upper = self.boxes[first]
        centre, radius = (upper + lower) / 2, (upper - lower) / 2
        hidden = torch.addmm(inner.bias, centre, inner.weight.T)
        lines = activation.lines(*self.boxes[first + 1])
        spread = radius.unsqueeze(2) * inner.weight.T  # (batch, inputs, hidden)

        def through(weight: Tensor, slope: Tensor, offset: Tensor) -> Interval:
            return (slope.unsqueeze(1) * spread) @ weight.T / 2, (slope * hidden + offset) @ weight.T / 2

        mean, mean_value = through(
            outer.weight, lines.upper_slope + lines.lower_slope, lines.upper_offset + lines.lower_offset
        )
        gap, gap_value = through(
            outer.weight.abs(), lines.upper_slope - lines.lower_slope, lines.upper_offset - lines.lower_offset
        )
        middle = mean_value + outer.bias
        return middle - gap_value - (mean - gap).abs().sum(1), middle + gap_value + (mean + gap).abs().sum(1)
