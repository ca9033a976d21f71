"""Small networks over standardised states, as the tensors of a prepared attack."""

from collections.abc import Callable
from itertools import count, takewhile

import numpy as np
import torch
from torch import nn

from robench.envs.stepper import Array
from robench.nn.weights import Tensors

CLIP = 8.0  # the limit of a standardised input
Network = Callable[[Array], Array]


def standardised(states: Array, mean: Array, unit: Array) -> Array:
    """`(states - mean) / unit`, flattened and clipped to ±`CLIP`."""
    return np.asarray(np.minimum(np.maximum((states.reshape(len(states), -1) - mean) / unit, -CLIP), CLIP))


def store_network(name: str, network: nn.Module) -> Tensors:
    """Copy a network's linear layers, as `<name>.weight<i>` (inputs, outputs) and `<name>.bias<i>`.

    ReLUs lie between them, or tanhs if there is a tensor `<name>.tanh`.
    """
    tensors = {}
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    for index, layer in enumerate(layers):
        tensors[f"{name}.weight{index}"] = layer.weight.detach().T.contiguous().clone()
        tensors[f"{name}.bias{index}"] = layer.bias.detach().clone()
    if any(isinstance(layer, nn.Tanh) for layer in network.modules()):
        tensors[f"{name}.tanh"] = torch.ones(())
    return tensors


def load_network(name: str, tensors: Tensors) -> Network:
    """The network stored as `name`, as a function of raw states. `tensors` must also hold `mean` and `unit`."""
    indices = takewhile(lambda index: f"{name}.weight{index}" in tensors, count())
    *hidden, last = [(tensors[f"{name}.weight{i}"].numpy(), tensors[f"{name}.bias{i}"].numpy()) for i in indices]
    mean = tensors["mean"].numpy()
    unit = tensors["unit"].numpy()
    tanh = f"{name}.tanh" in tensors

    def forward(states: Array) -> Array:
        x = standardised(states, mean, unit)
        for weight, bias in hidden:
            x = x.dot(weight) + bias
            x = np.tanh(x) if tanh else np.maximum(x, 0)
        return np.asarray(x.dot(last[0]) + last[1])

    return forward
