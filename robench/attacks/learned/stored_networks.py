"""Small ReLU networks over standardised states, as the tensors of a prepared attack."""

from collections.abc import Callable
from itertools import count, takewhile

import numpy as np
from torch import nn

from robench.envs.stepper import Array
from robench.nn.weights import Tensors

CLIP = 8.0  # the limit of a standardised input
Network = Callable[[Array], Array]


def standardised(states: Array, mean: Array, unit: Array) -> Array:
    """`(states - mean) / unit`, flattened and clipped to ±`CLIP`."""
    return np.asarray(np.minimum(np.maximum((states.reshape(len(states), -1) - mean) / unit, -CLIP), CLIP))


def store_network(name: str, network: nn.Module) -> Tensors:
    """Copies of a ReLU network's linear layers, named `<name>.weight<i>` (inputs, outputs) and `<name>.bias<i>`."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    weights = {
        f"{name}.weight{index}": layer.weight.detach().T.contiguous().clone() for index, layer in enumerate(layers)
    }
    return weights | {f"{name}.bias{index}": layer.bias.detach().clone() for index, layer in enumerate(layers)}


def load_network(name: str, tensors: Tensors) -> Network:
    """The network stored as `name`, as a function of raw states. `tensors` must also hold `mean` and `unit`."""
    indices = takewhile(lambda index: f"{name}.weight{index}" in tensors, count())
    *hidden, last = [(tensors[f"{name}.weight{i}"].numpy(), tensors[f"{name}.bias{i}"].numpy()) for i in indices]
    mean, unit = tensors["mean"].numpy(), tensors["unit"].numpy()

    def forward(states: Array) -> Array:
        x = standardised(states, mean, unit)
        for weight, bias in hidden:
            x = np.maximum(x.dot(weight) + bias, 0)
        return np.asarray(x.dot(last[0]) + last[1])

    return forward
