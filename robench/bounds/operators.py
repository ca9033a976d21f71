"""torch's operators on affine forms. One that is not listed here is refused."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from robench.bounds.activations import Activation, Clamp, Elu, LeakyRelu, Relu, Square, Tanh
from robench.bounds.forms import Form, mapped
from robench.bounds.smooth_relus import Gelu, Silu, Softplus, TanhGelu
from robench.errors import UnsupportedNetworkError

# These only move, repeat or add up the values of their first argument.
_REARRANGING = {
    "view", "_unsafe_view", "reshape", "t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "repeat", "slice",
    "select", "index_select", "flip", "roll", "sum", "mean",
}  # fmt: skip
_SPLITTING = {"split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes", "unbind"}
_COPYING = {"alias", "detach", "clone"}


def _clamp(min: float | None = None, max: float | None = None) -> Activation | None:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        return None
    return Clamp(-math.inf if min is None else min, math.inf if max is None else max)


# From the operator's arguments after its input, under torch's names, to its activation or None.
_ACTIVATIONS: dict[str, Callable[..., Activation | None]] = {
    "relu": Relu,
    "tanh": Tanh,
    "silu": Silu,
    "clamp": _clamp,
    "hardtanh": lambda min_val=-1, max_val=1: Clamp(min_val, max_val),
    "leaky_relu": lambda negative_slope=0.01: LeakyRelu(negative_slope) if negative_slope >= 0 else None,
    "elu": lambda alpha=1, scale=1, input_scale=1: Elu(alpha) if alpha > 0 and scale == input_scale == 1 else None,
    "gelu": lambda approximate="none": TanhGelu() if approximate == "tanh" else Gelu(),
    "softplus": lambda beta=1, threshold=20: Softplus(beta, threshold) if beta > 0 else None,
    "pow": lambda exponent: Square() if isinstance(exponent, int | float) and exponent == 2 else None,
}


def apply(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], like: Form) -> Form | list[Form]:
    """The result of an operator among whose arguments is the form `like`."""
    name, (first, *rest) = operator.__name__.partition(".")[0], args

    def as_form(value: Any) -> Form:
        return value if isinstance(value, Form) else like.constant(value)

    def on_first(values: Tensor) -> Any:
        return operator(values, *rest, **kwargs)

    found: Form | list[Form] | None = None
    if name in ("cat", "stack"):
        found = mapped(lambda *parts: operator(parts, *rest, **kwargs), *map(as_form, first))
    elif name in ("add", "sub", "rsub"):
        one, other = map(as_form, (rest[0], first) if name == "rsub" else (first, rest[0]))
        found = one.plus(other, (rest[1] if rest[1:] else kwargs.get("alpha", 1)) * (1 if name == "add" else -1))
    elif name == "mul":
        found = as_form(first).times(as_form(rest[0]))
    elif name in ("mm", "bmm", "mv"):
        found = _product(operator, first, rest[0])
    elif name == "addmm" and not kwargs:
        found = (product := _product(torch.mm, *rest)) and product.plus(as_form(first))
    elif name == "where" and not isinstance(first, Form):
        found = mapped(lambda one, other: torch.where(first, one, other), *map(as_form, rest))
    elif name == "copy":
        found = mapped(lambda values: values.expand(as_form(first).centre.shape), as_form(rest[0]))
    elif first is like and not any(isinstance(value, Form) for value in (*rest, *kwargs.values())):
        found = _on_one_form(name, like, on_first, rest, kwargs)
    if found is None:
        raise UnsupportedNetworkError(f"the bound engine does not handle this use of the operator {name}")
    return found


def _product(multiply: Callable[[Tensor, Tensor], Tensor], one: Any, other: Any) -> Form | None:
    """Of a form and a constant matrix, in either order."""
    if isinstance(one, Form) == isinstance(other, Form):
        return None
    if isinstance(other, Form):
        return mapped(lambda x: multiply(one, x), other, sizes=lambda x: multiply(one.abs(), x))
    return mapped(lambda x: multiply(x, other), one, sizes=lambda x: multiply(x, other.abs()))


def _on_one_form(
    name: str, form: Form, operator: Callable[[Tensor], Any], rest: Sequence[Any], kwargs: dict[str, Any]
) -> Form | list[Form] | None:
    if name in _COPYING or (name == "_to_copy" and kwargs.get("dtype") in (None, torch.float32, torch.float64)):
        return form
    if name in _REARRANGING and not any(isinstance(value, torch.dtype) for value in (*rest, *kwargs.values())):
        return mapped(lambda values: operator(values.contiguous()), form)
    if name in _SPLITTING:
        return [mapped(lambda x, part=part: operator(x)[part], form) for part in range(len(operator(form.centre)))]
    if name == "neg":
        return form.times(form.constant(-1))
    if name == "div" and not kwargs:
        return form.times(form.constant(1 / form.constant(rest[0]).centre))
    if name == "sigmoid":
        half = form.constant(0.5)
        return form.times(half).through(Tanh()).times(half).plus(half)
    if name == "convolution":
        weight, bias, *settings = rest

        def convolve(kernel: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda values: torch.convolution(values, kernel, None, *settings)

        found = mapped(convolve(weight), form, sizes=convolve(weight.abs()))
        return found if bias is None else found.plus(form.constant(bias.reshape(-1, *[1] * (weight.dim() - 2))))
    activation = _ACTIVATIONS[name](*rest, **kwargs) if name in _ACTIVATIONS else None
    return None if activation is None else form.through(activation)
