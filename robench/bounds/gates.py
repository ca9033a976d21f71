"""Finding SiLU and GELU in a traced `forward` that spells them out, as ONNX files do."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

SIGMOIDS = (F.sigmoid, torch.sigmoid, "sigmoid")
ERFS = (torch.erf, torch.special.erf, "erf")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` may do something else than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def recognise_gates(graph: fx.Graph, module: nn.Module) -> None:
    """Rewrite each `x * sigmoid(x)` and `x * (1 + erf(x))` as one activation. Any factor may carry a constant."""
    reader = _Reader(module)
    for node in list(graph.nodes):
        for value, gate in _both_orders(node, operator.mul):
            value, gate = reader.scaled(value), reader.scaled(gate)
            if (found := reader.gate(gate.node)) is None:
                continue
            activation, inner = found
            if inner.node is not value.node or inner.factor == 0:
                continue
            # x * sigmoid(kx) is silu(kx) / k, and x * (1 + erf(kx)) is 2 * gelu(√2 kx) / (√2 k).
            before = inner.factor * (1 if activation is F.silu else math.sqrt(2))
            after = value.factor * gate.factor * (1 if activation is F.silu else 2) / before
            with graph.inserting_before(node):
                result = _times(graph, graph.call_function(activation, (_times(graph, value.node, before),)), after)
            node.replace_all_uses_with(result)
            _erase_unused(graph, node)
            break


def _times(graph: fx.Graph, node: fx.Node, factor: float) -> fx.Node:
    return node if factor == 1 else graph.call_function(operator.mul, (node, factor))


def _erase_unused(graph: fx.Graph, node: fx.Node) -> None:
    inputs = node.all_input_nodes
    graph.erase_node(node)
    for other in inputs:
        if not other.users and other in graph.nodes:
            _erase_unused(graph, other)


def _both_orders(node: Any, operation: Any) -> Iterator[tuple[Any, Any]]:
    """The operands of `node`, as written and swapped, if it applies `operation`."""
    if isinstance(node, fx.Node) and node.target is operation:
        yield node.args[0], node.args[1]
        yield node.args[1], node.args[0]


class _Scaled(NamedTuple):
    node: Any
    factor: float


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def number(self, argument: Any) -> float | None:
        if isinstance(argument, fx.Node) and argument.op == "get_attr":
            argument = operator.attrgetter(str(argument.target))(self.module)
        if isinstance(argument, Tensor) and argument.shape in ((), (1,)) and not argument.requires_grad:
            return float(argument)
        return argument if isinstance(argument, int | float) else None

    def scaled(self, node: Any) -> _Scaled:
        """`node` as a multiple of another, if it only multiplies or divides by a number for its one user."""
        if isinstance(node, fx.Node) and len(node.users) == 1:
            if node.target is operator.truediv and (divisor := self.number(node.args[1])):
                return _Scaled(node.args[0], 1 / divisor)
            for other, constant in _both_orders(node, operator.mul):
                if (factor := self.number(constant)) is not None:
                    return _Scaled(other, factor)
        return _Scaled(node, 1)

    def gate(self, node: Any) -> tuple[Any, _Scaled] | None:
        """The activation that `node` is the gate of, and the gate's input."""
        if self._calls(node, SIGMOIDS, nn.Sigmoid):
            return F.silu, self.scaled(node.args[0])
        for erf, one in _both_orders(node, operator.add):
            if self.number(one) == 1 and self._calls(erf, ERFS, None):
                return F.gelu, self.scaled(erf.args[0])
        return None

    def _calls(self, node: Any, functions: tuple[Any, ...], kind: type | None) -> bool:
        if not isinstance(node, fx.Node) or len(node.args) != 1 or node.kwargs:
            return False
        if node.op == "call_module":
            called = self.module.get_submodule(str(node.target))
            return type(called) is kind and not has_hooks(called)
        return node.op in ("call_function", "call_method") and node.target in functions
