"""ONNX's LSTM, GRU and RNN operators, in torch: forwards in time, with their usual activations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Cell = Callable[[Tensor, list[Tensor]], list[Tensor]]
_USUAL = {"direction": "forward", "layout": 0, "input_forget": 0}


def _check(attributes: dict[str, Any], activations: list[str]) -> None:
    for name, value in attributes.items():
        if name != "hidden_size" and value != (_USUAL | {"activations": activations}).get(name):
            raise ValueError(f"its {name} of {value} is not supported")


def _biases(bias: Tensor | None, recurrence: Tensor) -> Sequence[Tensor]:
    """For the inputs, and for the hidden state."""
    return (torch.zeros(2 * recurrence.shape[1]) if bias is None else bias[0]).chunk(2)


def _unrolled(cell: Cell, sequence: Tensor, starts: Sequence[Tensor | None], hidden: int) -> tuple[Tensor, ...]:
    """The hidden state at each step, and then the last states."""
    states = [torch.zeros(sequence.shape[1], hidden) if start is None else start[0] for start in starts]
    outputs = []
    for inputs in sequence.unbind():
        states = cell(inputs, states)
        outputs.append(states[0])
    return torch.stack(outputs)[:, None], *(state[None] for state in states)


def lstm(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, c: Any = None, **rest: Any
) -> tuple[Tensor, ...]:
    _check(rest, ["Sigmoid", "Tanh", "Tanh"])
    input_bias, hidden_bias = _biases(bias, r)

    def cell(inputs: Tensor, states: list[Tensor]) -> list[Tensor]:
        gates = F.linear(inputs, w[0], input_bias) + F.linear(states[0], r[0], hidden_bias)
        admit, show, keep, candidate = gates.chunk(4, dim=1)
        content = keep.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
        return [show.sigmoid() * content.tanh(), content]

    return _unrolled(cell, x, [h, c], r.shape[2])


def gru(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, linear_before_reset: int = 0,
    **rest: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    _check(rest, ["Sigmoid", "Tanh"])
    (input_bias, hidden_bias), size = _biases(bias, r), r.shape[2]

    def cell(inputs: Tensor, states: list[Tensor]) -> list[Tensor]:
        new = F.linear(inputs, w[0], input_bias).chunk(3, dim=1)
        old = F.linear(states[0], r[0], hidden_bias).chunk(3, dim=1)
        keep, reset = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        if linear_before_reset:
            recalled = reset * old[2]
        else:
            recalled = F.linear(reset * states[0], r[0, 2 * size :], hidden_bias[2 * size :])
        return [(1 - keep) * (new[2] + recalled).tanh() + keep * states[0]]

    return _unrolled(cell, x, [h], size)


def rnn(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, **rest: Any
) -> tuple[Tensor, ...]:
    _check(rest, ["Tanh"])
    input_bias, hidden_bias = _biases(bias, r)

    def cell(inputs: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [(F.linear(inputs, w[0], input_bias) + F.linear(states[0], r[0], hidden_bias)).tanh()]

    return _unrolled(cell, x, [h], r.shape[2])
