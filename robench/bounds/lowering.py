"""From a torch module to the chain of layers that the engine bounds.

Anything that is not recognised exactly is refused: a guess here would make a certificate unsound.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robench.bounds.activations import Clamp, Elu, LeakyRelu, Relu, Tanh
from robench.bounds.branches import Chain, Sum
from robench.bounds.layers import Affine, Convolution, Dense, Flatten, Layer
from robench.errors import UnsupportedNetworkError, describe
from robench.nn import convolution
from robench.nn.networks import Dueling, Normalise

# Calls in a traced `forward` that a module stands for, built from the call's arguments after its input.
_CALLS: dict[object, Callable[..., nn.Module]] = {
    **dict.fromkeys([F.relu, torch.relu, "relu"], nn.ReLU),
    **dict.fromkeys([F.tanh, torch.tanh, "tanh"], nn.Tanh),
    **dict.fromkeys([F.sigmoid, torch.sigmoid, "sigmoid"], nn.Sigmoid),
    **dict.fromkeys([torch.flatten, "flatten"], lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)),
    **dict.fromkeys(["float", "contiguous"], nn.Identity),
    F.leaky_relu: nn.LeakyReLU,
    F.elu: nn.ELU,
    F.hardtanh: nn.Hardtanh,
}


def to_layers(module: nn.Module, dtype: torch.dtype = torch.float32) -> list[Layer]:
    """The layers of `module`, which share its weights' gradients."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        raise UnsupportedNetworkError(f"{type(module).__name__} has a hook that may change what it computes")
    if type(module) is nn.Sequential:
        return [layer for child in module for layer in to_layers(child, dtype)]
    return _known(module, dtype) if _is_known_layer(module) else _traced(module, dtype)


def _is_known_layer(module: nn.Module) -> bool:
    return type(module) in (Normalise, Dueling, convolution.Convolution) or type(module).__module__.startswith(
        "torch.nn"
    )


def check_traced(module: nn.Module, layers: Sequence[Layer], points: Tensor) -> None:
    """Refuse `layers` that differ from `module` at `points`: tracing may take another branch than tensors do."""
    if all(map(_is_known_layer, module.modules())):
        return
    with torch.no_grad():
        dtype = next((weight.dtype for weight in module.parameters()), torch.float32)
        theirs, box = module(points.to(dtype, copy=True)).to(points), (points.to(dtype).to(points),) * 2
        for layer in layers:
            box = layer.interval(*box)
    if theirs.shape != box[0].shape or not torch.allclose(
        box[0], theirs, 1e-3, 1e-4 * float(theirs.abs().max()) + 1e-6
    ):
        raise UnsupportedNetworkError(f"{type(module).__name__}.forward computes more than tracing shows")


def _known(module: Any, dtype: torch.dtype) -> list[Layer]:
    kind = type(module)
    if kind is nn.Linear or (kind in (nn.Conv2d, convolution.Convolution) and _is_plain_convolution(module)):
        weight = module.weight.to(dtype)
        bias = weight.new_zeros(len(weight)) if module.bias is None else module.bias.to(dtype)
        return [Dense(weight, bias) if kind is nn.Linear else Convolution(weight, bias, module.stride, module.padding)]
    if kind is Dueling:
        return [*to_layers(module.hidden, dtype), Relu(), Dense(*module.head(dtype))]
    if kind is nn.ReLU:
        return [Relu()]
    if kind is nn.Tanh:
        return [Tanh()]
    if kind is Normalise:
        return [Affine(module.mean.to(dtype), 1 / module.std.to(dtype))]
    if kind is nn.Sigmoid:
        return [_affine(0, 0.5, dtype), Tanh(), _affine(-1, 0.5, dtype)]
    if kind in (nn.Hardtanh, nn.ReLU6):
        return [Clamp(module.min_val, module.max_val)]
    if kind is nn.LeakyReLU and module.negative_slope >= 0:
        return [LeakyRelu(module.negative_slope)]
    if kind is nn.ELU and module.alpha > 0:
        return [Elu(module.alpha)]
    if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
        return [Flatten()]
    if kind is nn.Identity or (kind is nn.Dropout and not module.training):
        return []
    raise UnsupportedNetworkError(f"the bound engine does not handle the layer {' '.join(repr(module).split()):.80}")


def _is_plain_convolution(conv: nn.Conv2d) -> bool:
    return (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros") and not isinstance(conv.padding, str)


def _affine(shift: Any, factor: Any, dtype: torch.dtype) -> Affine:
    return Affine(torch.as_tensor(shift, dtype=dtype), torch.as_tensor(factor, dtype=dtype))


def _traced(module: nn.Module, dtype: torch.dtype) -> list[Layer]:
    """Follow a custom `forward`, which passes one value from call to call, or forks it and adds the branches up."""
    from torch import fx

    class Tracer(fx.Tracer):
        def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
            return True  # children are lowered on their own, so that their hooks are seen

    name = type(module).__name__
    try:
        graph = Tracer().trace(module)
    except Exception as error:
        raise UnsupportedNetworkError(f"{name}.forward cannot be traced ({describe(error):.120})") from None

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
        if joined := _joined(node.target, arguments, keywords):
            values[node] = _Value(joined)
            continue
        if sum(other.op != "get_attr" for other in node.all_input_nodes) > 1 or any(a is value for a in arguments[1:]):
            break
        if node.op == "output":
            return list(value.chain)
        if node.op == "call_module" and len(arguments) == 1 and not keywords:
            added = to_layers(module.get_submodule(str(node.target)), dtype)
        else:
            added = _call(node.target, arguments[1:], keywords, dtype, name)
        # An activation may work in place, which the other users of its input would see.
        if len(node.all_input_nodes[0].users) > 1 and not (added and isinstance(added[0], Dense | Convolution)):
            break
        values[node] = _Value((*value.chain, *added))
    raise UnsupportedNetworkError(f"{name}.forward is not a chain of layers, or a sum of such (at {node.name!r})")


@dataclass(frozen=True, eq=False)
class _Value:
    """What a traced `forward` has computed from its input."""

    form: Chain | Sum

    @cached_property
    def chain(self) -> Chain:
        return self.form.chain() if isinstance(self.form, Sum) else self.form


def _joined(target: Any, arguments: Any, keywords: dict[str, Any]) -> Sum | None:
    value, *rest = arguments
    if target in (operator.add, operator.sub) and isinstance(rest[0], _Value):
        return Sum.of(value.form).plus(Sum.of(rest[0].form), 1 if target is operator.add else -1)
    options = dict(zip(("dim", "keepdim"), rest, strict=False)) | keywords
    if target in ("mean", torch.mean) and options in ({"dim": 1, "keepdim": True}, {"dim": -1, "keepdim": True}):
        return Sum.of(value.form).mean()
    return None


def _call(target: Any, arguments: Any, keywords: dict[str, Any], dtype: torch.dtype, owner: str) -> list[Layer]:
    if target in _CALLS:
        return _known(_CALLS[target](*arguments, **keywords), dtype)
    if target in (torch.clamp, torch.clip, "clamp", "clip"):
        limits = {"min": -torch.inf, "max": torch.inf} | dict(zip(("min", "max"), arguments, strict=False)) | keywords
        low, high = limits["min"], limits["max"]
        if len(limits) == 2 and isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
            return [Clamp(low, high)]
    if len(arguments) == 1 and not keywords and isinstance(arguments[0], int | float | Tensor):
        value = torch.as_tensor(arguments[0], dtype=dtype)
        forms = {operator.add: (-value, 1), operator.sub: (value, 1), operator.mul: (0, value)}
        if form := (forms | {operator.truediv: (0, 1 / value)}).get(target):
            return [_affine(*form, dtype)]
    raise UnsupportedNetworkError(
        f"the bound engine does not handle the call {getattr(target, '__name__', target)!r} in {owner}.forward"
    )
