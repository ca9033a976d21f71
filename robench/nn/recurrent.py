"""Networks with memory. The memory of each episode is one flat row, whatever the network keeps in it."""

import torch
from torch import Tensor, nn


class Recurrent(nn.Module):
    """A network whose outputs depend on what it has seen. Called directly, it answers as at an episode's start."""

    @property
    def memory_size(self) -> int:
        return len(self.initial_memory())

    def initial_memory(self) -> Tensor:
        """The memory (size,) with which an episode begins."""
        raise NotImplementedError

    def step(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the memory (rows, size) after `inputs`. Neither argument is changed."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.step(inputs, self.initial_memory().expand(len(inputs), -1))[0]


class Lstm(Recurrent):
    """One LSTM layer. Its memory is the hidden state, followed by the cell state."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, hidden)

    @property
    def memory_size(self) -> int:
        return 2 * self.cell.hidden_size

    def initial_memory(self) -> Tensor:
        return self.cell.weight_hh.new_zeros(self.memory_size)

    def step(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = self.cell(inputs, memory.chunk(2, dim=1))
        return hidden, torch.cat([hidden, cell], dim=1)


class RecurrentSequential(Recurrent, nn.Sequential):
    """Layers in turn, some of them recurrent, whose memories lie side by side."""

    def initial_memory(self) -> Tensor:
        return torch.cat([layer.initial_memory() for layer in self if isinstance(layer, Recurrent)])

    def step(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        values, start, updated = inputs, 0, []
        for layer in self:
            if isinstance(layer, Recurrent):
                end = start + layer.memory_size
                values, own = layer.step(values, memory[:, start:end])
                updated.append(own)
                start = end
            else:
                values = layer(values)
        return values, torch.cat(updated, dim=1)


def sequential(*layers: nn.Module) -> nn.Sequential:
    """`layers` in turn, with memory if any of them has one."""
    has_memory = any(isinstance(layer, Recurrent) for layer in layers)
    return RecurrentSequential(*layers) if has_memory else nn.Sequential(*layers)


class HeldMemory(nn.Module):
    """A recurrent network that answers from `memory` and never advances it. Inputs may hold several batches."""

    def __init__(self, network: Recurrent, memory: Tensor) -> None:
        super().__init__()
        self.network, self.memory = network, memory

    def forward(self, inputs: Tensor) -> Tensor:
        batches, left = divmod(len(inputs), len(self.memory))
        if left:
            raise ValueError(f"{len(inputs)} observations are no whole number of batches of {len(self.memory)}")
        memory = self.memory if batches == 1 else self.memory.repeat(batches, 1)
        return self.network.step(inputs, memory.to(inputs))[0]
