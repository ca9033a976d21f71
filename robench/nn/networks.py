"""Networks, and the lines of text that describe their layers in an agent's card."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from robench.nn import graph
from robench.nn.convolution import Convolution
from robench.nn.graph import MAX_ROW_VALUES
from robench.nn.recurrent import Lstm, sequential


class Normalise(nn.Module):
    """A layer that computes `(x - mean) / std` with frozen statistics.

    Args:
        mean: The mean of each input.
        std: The standard deviation of each input.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.float())
        self.register_buffer("std", std.float())

    def forward(self, x: Tensor) -> Tensor:
        """The normalised inputs.

        Args:
            x: A batch of raw inputs.
        """
        return (x - self.mean) / self.std


class Dueling(nn.Module):
    """A value stream and an advantage stream, each with one hidden layer: V + A - mean(A) (Wang et al., ICML 2016)."""

    def __init__(self, inputs: int, hidden: int, actions: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(inputs, 2 * hidden)  # both streams', side by side
        self.value, self.advantage = nn.Linear(hidden, 1), nn.Linear(hidden, actions)

    def head(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The weight and bias that take the hidden units to Q."""
        weight, bias = self.advantage.weight.to(dtype), self.advantage.bias.to(dtype)
        value = self.value.weight.to(dtype).expand(len(weight), -1)
        return torch.cat([value, weight - weight.mean(0)], 1), self.value.bias + bias - bias.mean()

    def forward(self, x: Tensor) -> Tensor:
        hidden, half = self.hidden(x).relu(), self.value.in_features
        advantages = self.advantage(hidden[:, half:])
        values: Tensor = self.value(hidden[:, :half]) + advantages - advantages.mean(1, keepdim=True)
        return values


PARAMETER_FREE: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "identity": nn.Identity,
    "flatten": nn.Flatten,
}


def mlp(sizes: Sequence[int]) -> nn.Sequential:
    """Linear layers of the given sizes with ReLU between them."""
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def build(lines: Iterable[str]) -> nn.Sequential:
    """The network that `lines` describe, with weights still to be loaded. Raises ValueError on a bad line."""
    return sequential(*map(_build_layer, lines))


def _build_layer(line: str) -> nn.Module:
    if line.startswith("graph "):
        return graph.parse(line.removeprefix("graph "))
    match line.split():
        case [kind] if kind in PARAMETER_FREE:
            return PARAMETER_FREE[kind]()
        case ["linear", inputs, outputs]:
            return nn.Linear(int(inputs), int(outputs))
        case ["conv", inputs, outputs, kernel, stride]:
            return Convolution(int(inputs), int(outputs), int(kernel), int(stride))
        case ["conv", inputs, outputs, kernel, stride, padding] if int(padding) <= int(kernel):
            return nn.Conv2d(int(inputs), int(outputs), int(kernel), int(stride), int(padding))
        case ["dueling", inputs, hidden, actions]:
            return Dueling(int(inputs), int(hidden), int(actions))
        case ["lstm", inputs, hidden]:
            return Lstm(int(inputs), int(hidden))
        case ["layer_norm", size, eps]:
            return nn.LayerNorm(int(size), float(eps))
        case ["normalise", *sizes]:
            shape = [int(size) for size in sizes]
            return Normalise(torch.zeros(shape), torch.ones(shape))
        case ["clamp", low, high] if float(low) < float(high):
            return nn.Hardtanh(float(low), float(high))
        case ["leaky_relu", slope]:
            return nn.LeakyReLU(float(slope))
        case ["gelu", "tanh"]:
            return nn.GELU("tanh")
        case ["elu", alpha]:
            return nn.ELU(float(alpha))
    raise ValueError(f"unknown layer {line!r}")


def output_shape(network: nn.Module, input_shape: Sequence[int]) -> list[int]:
    """The shape of what a chain of layers gives for one row. Raises ValueError before a layer would fill the memory."""
    assert isinstance(network, nn.Sequential)
    if math.prod(input_shape) > MAX_ROW_VALUES:
        raise ValueError(f"its inputs have more than the limit of {MAX_ROW_VALUES} values")
    values = torch.zeros(1, *input_shape)
    for layer in network:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            positions = values.numel() // layer.weight.shape[1]
            strides = math.prod(layer.stride) if isinstance(layer, nn.Conv2d) else 1
            if positions * len(layer.weight) // strides > MAX_ROW_VALUES:
                raise ValueError(f"a layer would give more than the limit of {MAX_ROW_VALUES} values")
        elif isinstance(layer, Normalise) and layer.mean.numel() > 1:
            if math.prod(np.broadcast_shapes(layer.mean.shape, values.shape)) != values.numel():
                raise ValueError("its normaliser does not fit its inputs")
        elif isinstance(layer, graph.Graph):
            layer.check_sizes()
        values = layer(values)
    return list(values.shape[1:])


def describe_layers(network: nn.Module) -> tuple[str, ...]:
    """The lines from which `build` makes `network` again."""
    assert isinstance(network, nn.Sequential)
    return tuple(map(_describe_layer, network))


def _describe_layer(layer: nn.Module) -> str:
    match layer:
        case nn.Linear():
            return f"linear {layer.in_features} {layer.out_features}"
        case nn.Conv2d():
            line = f"conv {layer.in_channels} {layer.out_channels} {layer.kernel_size[0]} {layer.stride[0]}"
            return f"{line} {layer.padding[0]}" if layer.padding[0] else line
        case Dueling():
            return f"dueling {layer.hidden.in_features} {layer.value.in_features} {layer.advantage.out_features}"
        case Lstm():
            return f"lstm {layer.cell.input_size} {layer.cell.hidden_size}"
        case nn.LayerNorm():
            return f"layer_norm {layer.normalized_shape[0]} {layer.eps}"
        case graph.Graph():
            return f"graph {layer.describe()}"
        case Normalise():
            return " ".join(["normalise", *map(str, layer.mean.shape)])
        case nn.Hardtanh():
            return f"clamp {layer.min_val} {layer.max_val}"
        case nn.LeakyReLU():
            return f"leaky_relu {layer.negative_slope}"
        case nn.GELU(approximate="tanh"):
            return "gelu tanh"
        case nn.ELU():
            return f"elu {layer.alpha}"
    return {kind: name for name, kind in PARAMETER_FREE.items()}[type(layer)]
