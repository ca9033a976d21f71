"""Following a custom `forward`, which passes one value from call to call, or forks it and adds the branches up."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from robench.bounds.activations import Clamp
from robench.bounds.branches import Chain, Sum
from robench.bounds.gates import SIGMOIDS, recognise_gates
from robench.bounds.layers import Convolution, Dense, Layer, Placement
from robench.errors import UnsupportedNetworkError, describe

Lower = Callable[[nn.Module], list[Layer]]


def _layer_norm(normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> nn.Module:
    module = nn.LayerNorm(normalized_shape, eps, elementwise_affine=False)
    vars(module).update(weight=weight, bias=bias)
    return module


# Calls that a module stands for, and how to build it from the call's arguments after its input.
_MODULE_OF_CALL: dict[object, Any] = {
    **dict.fromkeys([F.relu, torch.relu, "relu"], nn.ReLU),
    **dict.fromkeys([F.tanh, torch.tanh, "tanh"], nn.Tanh),
    **dict.fromkeys(SIGMOIDS, nn.Sigmoid),
    **dict.fromkeys([torch.flatten, "flatten"], lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)),
    **dict.fromkeys(["float", "contiguous"], nn.Identity),
    F.leaky_relu: nn.LeakyReLU,
    F.elu: nn.ELU,
    F.hardtanh: nn.Hardtanh,
    F.silu: nn.SiLU,
    F.gelu: nn.GELU,
    F.softplus: nn.Softplus,
    F.layer_norm: _layer_norm,
}

_OPERATOR_OF_CALL: dict[object, Any] = {
    **dict.fromkeys([torch.add, "add"], operator.add),
    **dict.fromkeys([torch.sub, "sub"], operator.sub),
    **dict.fromkeys([torch.mul, "mul"], operator.mul),
    **dict.fromkeys([torch.div, "div"], operator.truediv),
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True  # children are lowered on their own, so that their hooks are seen


@dataclass(frozen=True, eq=False)
class _Value:
    """What a traced `forward` has computed from its input."""

    form: Chain | Sum

    @cached_property
    def chain(self) -> Chain:
        return self.form.chain() if isinstance(self.form, Sum) else self.form


def follow_forward(module: nn.Module, placement: Placement, lower: Lower) -> list[Layer]:
    """The layers that `module.forward` applies. `lower` gives those of each module that it calls."""
    name = type(module).__name__
    try:
        graph = _Tracer().trace(module)
    except Exception as error:
        raise UnsupportedNetworkError(f"{name}.forward cannot be traced ({describe(error):.120})") from None
    for node in graph.nodes:
        if node.op != "call_module" and len(node.args) == 2 and not node.kwargs:
            node.target = _OPERATOR_OF_CALL.get(node.target, node.target)
    recognise_gates(graph, module)

    first, *nodes = (node for node in graph.nodes if node.op != "get_attr")
    values: dict[fx.Node, _Value] = {first: _Value(())}

    def resolve(node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else values[node]

    for node in nodes:
        if node.op != "output" and not node.users:  # it is there for an effect that tracing does not show
            break
        arguments: Any = fx.node.map_arg(node.args, resolve)
        keywords: Any = dict(fx.node.map_arg(node.kwargs, resolve))
        if node.target in (operator.add, operator.mul) and not isinstance(arguments[0], _Value):
            arguments = arguments[::-1]
        if not arguments or not isinstance(value := arguments[0], _Value):
            break
        if node.op != "call_module" and (joined := _join_branches(node.target, arguments, keywords)):
            values[node] = _Value(joined)
            continue
        inputs = [other for other in node.all_input_nodes if other.op != "get_attr"]
        if len(inputs) > 1 or any(argument is value for argument in arguments[1:]):
            break
        if node.op == "output":
            return list(value.chain)
        if node.op == "call_module" and len(arguments) == 1 and not keywords:
            added = lower(module.get_submodule(str(node.target)))
        elif node.op == "call_module":
            break
        elif node.target in _MODULE_OF_CALL:
            added = lower(_MODULE_OF_CALL[node.target](*arguments[1:], **keywords))
        else:
            added = [_with_constants(node.target, arguments[1:], keywords, placement, name)]
        # An activation may work in place, which the other users of its input would see.
        if len(inputs[0].users) > 1 and not (added and isinstance(added[0], Dense | Convolution)):
            break
        values[node] = _Value((*value.chain, *added))
    raise UnsupportedNetworkError(f"{name}.forward is not a chain of layers, or a sum of such (at {node.name!r})")


def _join_branches(target: Any, arguments: Any, keywords: dict[str, Any]) -> Sum | None:
    """The sum or difference of two branches, or the mean of one's outputs, if that is what the call computes."""
    value, *rest = arguments
    if target in (operator.add, operator.sub) and isinstance(rest[0], _Value):
        return Sum.of(value.form).plus(Sum.of(rest[0].form), 1 if target is operator.add else -1)
    options = dict(zip(("dim", "keepdim"), rest, strict=False)) | keywords
    if target in ("mean", torch.mean) and options in ({"dim": 1, "keepdim": True}, {"dim": -1, "keepdim": True}):
        return Sum.of(value.form).mean()
    return None


def _with_constants(target: Any, arguments: Any, keywords: dict[str, Any], placement: Placement, owner: str) -> Layer:
    """The layer for a clamp, or for arithmetic with a constant."""
    if target in (torch.clamp, torch.clip, "clamp", "clip"):
        limits = {"min": -torch.inf, "max": torch.inf} | dict(zip(("min", "max"), arguments, strict=False)) | keywords
        low, high = limits["min"], limits["max"]
        if len(limits) == 2 and isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
            return Clamp(low, high)
    if len(arguments) == 1 and not keywords and isinstance(arguments[0], int | float | Tensor):
        constant = placement.tensor(arguments[0])
        if target is operator.add:
            return placement.affine(-constant, 1)
        if target is operator.sub:
            return placement.affine(constant, 1)
        if target is operator.mul:
            return placement.affine(0, constant)
        if target is operator.truediv:
            return placement.affine(0, 1 / constant)
    raise UnsupportedNetworkError(
        f"the bound engine does not handle the call {getattr(target, '__name__', target)!r} in {owner}.forward"
    )
