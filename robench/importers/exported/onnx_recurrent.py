"""ONNX's LSTM, GRU and RNN operators, in torch: forwards in time, with their usual activations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# From the products of the weights with a step's input and with the hidden state, and from the states, to the next ones.
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
_USUAL = {"direction": "forward", "layout": 0, "input_forget": 0}


def _check(attributes: dict[str, Any], activations: list[str]) -> None:
    for name, value in attributes.items():
        if name != "hidden_size" and value != (_USUAL | {"activations": activations}).get(name):
            raise ValueError(f"its {name} of {value} is not supported")


def _unrolled(
    cell: Cell, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, starts: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Give the hidden state at each step, and then the last states."""
    input_bias, hidden_bias = (torch.zeros(2 * r.shape[1]) if bias is None else bias[0]).chunk(2)
    states = [torch.zeros(x.shape[1], r.shape[2]) if start is None else start[0] for start in starts]
    outputs = []
    for inputs in x.unbind():
        states = cell(F.linear(inputs, w[0], input_bias), F.linear(states[0], r[0], hidden_bias), states)
        outputs.append(states[0])
    return torch.stack(outputs)[:, None], *(state[None] for state in states)


def lstm(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, c: Any = None, **rest: Any
) -> tuple[Tensor, ...]:
    _check(rest, ["Sigmoid", "Tanh", "Tanh"])

    def cell(new: Tensor, old: Tensor, states: list[Tensor]) -> list[Tensor]:
        admit, show, keep, candidate = (new + old).chunk(4, dim=1)
        content = keep.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
        return [show.sigmoid() * content.tanh(), content]

    return _unrolled(cell, x, w, r, bias, [h, c])


def gru(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, linear_before_reset: int = 0,
    **rest: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    _check(rest, ["Sigmoid", "Tanh"])
    last = slice(-r.shape[2], None)  # the candidate's part, after those of the two gates

    def cell(new: Tensor, old: Tensor, states: list[Tensor]) -> list[Tensor]:
        keep, reset, _ = (new + old).sigmoid().chunk(3, dim=1)
        recalled = reset * old[:, last]
        if not linear_before_reset:
            recalled = F.linear(reset * states[0], r[0, last], None if bias is None else bias[0, last])
        return [(1 - keep) * (new[:, last] + recalled).tanh() + keep * states[0]]

    return _unrolled(cell, x, w, r, bias, [h])


def rnn(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, **rest: Any
) -> tuple[Tensor, ...]:
    _check(rest, ["Tanh"])
    return _unrolled(lambda new, old, _: [(new + old).tanh()], x, w, r, bias, [h])
