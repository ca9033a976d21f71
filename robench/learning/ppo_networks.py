"""PPO's networks behind one interface: tanh layers, any other layers without memory, and those with it.

All take NumPy arrays, which are quicker than tensors on a few rows. A network without memory has one of size 0.
A `grid` (time, sequences) holds the numbers of a batch's rows, with -1 past the end of a sequence.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from robench.envs.stepper import Array
from robench.nn.flat import FlatVector
from robench.nn.natural import TanhNetwork
from robench.nn.recurrent import HeldMemory, Lstm, RecurrentSequential

Backward = Callable[[Array], None]  # overwrites the weights' gradients, given a loss's gradient at the outputs


def sequence_grid(stops: Array, length: int) -> Array:
    """All rows, in sequences of at most `length`. `stops` marks each row that the next does not continue."""
    rows = np.arange(len(stops))
    latest_start = np.maximum.accumulate(np.where(np.roll(stops, 1), rows, 0))
    times = (rows - latest_start) % length
    sequences = np.cumsum(times == 0) - 1
    grid = np.full((times.max() + 1, sequences[-1] + 1), -1)
    grid[times, sequences] = rows
    return grid


def _orthogonal(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def tanh_layers(sizes: Sequence[int], last_gain: float) -> nn.Sequential:
    hidden = [layer for pair in pairwise(sizes[:-1]) for layer in (_orthogonal(*pair, 2**0.5), nn.Tanh())]
    return nn.Sequential(*hidden, _orthogonal(sizes[-2], sizes[-1], last_gain))


def lstm_layers(sizes: Sequence[int], last_gain: float) -> nn.Sequential:
    """A linear embedding, an LSTM and a linear layer."""
    inputs, embedding, units, outputs = sizes
    layers = _orthogonal(inputs, embedding, 1), Lstm(embedding, units), _orthogonal(units, outputs, last_gain)
    return RecurrentSequential(*layers)


def trainable(module: nn.Sequential, extra: Sequence[Tensor] = ()) -> "FeedForward | WithMemory":
    """Put `module` behind the interface, with hand-written gradients where they fit."""
    if isinstance(module, RecurrentSequential):
        return WithMemory(module, extra)
    is_tanh = [type(layer) for layer in module] == [nn.Linear, nn.Tanh] * (len(module) // 2) + [nn.Linear]
    return TanhLayers(module, extra) if is_tanh else FeedForward(module, extra)


def _backward_from(outputs: Tensor, flat: FlatVector) -> Backward:
    def backward(gradient: Array) -> None:
        flat.gradient.zero_()
        torch.autograd.backward(outputs, torch.from_numpy(gradient))

    return backward


class FeedForward:
    """Layers without memory. `flat` holds their weights, and after them the `extra` ones."""

    memory_size = 0

    def __init__(self, module: nn.Sequential, extra: Sequence[Tensor]) -> None:
        self.module = module
        self.flat = FlatVector([*module.parameters(), *extra])

    def step(self, inputs: Array, memory: Array) -> tuple[Array, Array]:
        """The outputs, and the memory after `inputs`."""
        with torch.no_grad():
            return self.module(torch.from_numpy(inputs)).numpy(), memory

    def forward(self, inputs: Array, memories: Array, grid: Array) -> tuple[Array, Backward]:
        """The outputs at the rows `grid[grid >= 0]` of a batch. Each row's memory is the one from before its input."""
        outputs = self.module(torch.from_numpy(inputs[grid[0]]))
        return outputs.detach().numpy(), _backward_from(outputs, self.flat)

    def at(self, memories: Array) -> nn.Module:
        """The network as a differentiable function of one input for each of `memories`."""
        return self.module


class TanhLayers(FeedForward):
    """Linear layers with tanh between them, which need no autograd."""

    def __init__(self, module: nn.Sequential, extra: Sequence[Tensor]) -> None:
        super().__init__(module, extra)
        linears = [layer for layer in module if isinstance(layer, nn.Linear)]
        sizes = [linears[0].in_features, *(layer.out_features for layer in linears)]
        own = slice(sum(weights.numel() for weights in self.module.parameters()))
        self._network, self._vector, self._gradient = TanhNetwork(sizes), self.flat.vector[own], self.flat.gradient[own]
        self._layers = [(weight.T.numpy(), bias.numpy()) for weight, bias in self._network.layers(self._vector)]

    def step(self, inputs: Array, memory: Array) -> tuple[Array, Array]:
        for weight, bias in self._layers[:-1]:
            inputs = np.tanh(inputs @ weight + bias)
        weight, bias = self._layers[-1]
        return inputs @ weight + bias, memory

    def forward(self, inputs: Array, memories: Array, grid: Array) -> tuple[Array, Backward]:
        trace = self._network.forward(self._vector, torch.from_numpy(inputs[grid[0]]))

        def backward(gradient: Array) -> None:
            self._gradient.copy_(self._network.pull(self._vector, trace, torch.from_numpy(gradient)))

        return trace[-1].numpy(), backward


class WithMemory:
    """Layers of which some are recurrent. See `FeedForward` for what each method promises."""

    def __init__(self, module: RecurrentSequential, extra: Sequence[Tensor]) -> None:
        self.module = module
        self.memory_size = module.memory_size
        self.flat = FlatVector([*module.parameters(), *extra])

    def step(self, inputs: Array, memory: Array) -> tuple[Array, Array]:
        with torch.no_grad():
            outputs, after = self.module.step(torch.from_numpy(inputs), torch.from_numpy(memory))
        return outputs.numpy(), after.numpy()

    def forward(self, inputs: Array, memories: Array, grid: Array) -> tuple[Array, Backward]:
        memory, steps = torch.from_numpy(memories[grid[0]]), []
        for inputs_now in torch.from_numpy(inputs[grid]):  # what follows a sequence's end is computed, and dropped
            outputs_now, memory = self.module.step(inputs_now, memory)
            steps.append(outputs_now)
        outputs = torch.stack(steps)[torch.from_numpy(grid >= 0)]
        return outputs.detach().numpy(), _backward_from(outputs, self.flat)

    def at(self, memories: Array) -> nn.Module:
        return HeldMemory(self.module, torch.from_numpy(memories))
