"""ONNX's operators for 8-bit networks. Whole numbers are held as floats, and rounding lets gradients pass."""

from functools import cache
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

FINE = 2.0**40  # rounding to so fine a grid keeps a value, and drops its gradient


def _rounded(x: Tensor) -> Tensor:
    """Round, with a gradient of 1, so that attacks follow the network that was quantised."""
    without_gradient = (x * FINE).round() / FINE
    return x.round() + (x - without_gradient)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Lay one value for each channel along that axis of `x`."""
    if values.numel() == 1:
        return values.float().reshape(())
    return values.float().reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def quantise(x: Tensor, scale: Tensor, zero: Any = None, axis: int = 1, saturate: int = 1) -> Tensor:
    lowest = -128 if zero is not None and zero.dtype == torch.int8 else 0
    steps = _rounded(x / _along(scale, x, axis))
    if zero is not None:
        steps = steps + _along(zero, x, axis)
    return steps.clamp(lowest, lowest + 255)


def dequantise(x: Tensor, scale: Tensor, zero: Any = None, axis: int = 1) -> Tensor:
    return centred(x, zero, axis) * _along(scale, x, axis)


def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give `x` in 256 steps over its own range, with their size and the step of zero."""
    low = x.amin().clamp(max=0)
    high = x.amax().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1.0)
    zero = _rounded(-low / scale)
    steps = _rounded(x / scale) + zero
    excess = steps.round() - steps.round().clamp(0, 255)  # a plain clamp would stop the gradient at the range's ends
    return steps - excess, scale, zero


def centred(x: Tensor, zero: Any, axis: int) -> Tensor:
    return x.float() if zero is None else x.float() - _along(zero, x, axis)


@cache
def saturates() -> bool:
    """Try whether onnxruntime cuts the sum of two products to 16 bits, as it does on x86 CPUs without VNNI."""
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, [1, 4])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, [1, 1])],
        [numpy_helper.from_array(np.full((4, 1), 127, np.int8), "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (total,) = session.run(None, {"a": np.full((1, 4), 255, np.uint8)})
    return bool(total.item() != 4 * 255 * 127)


def multiply(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    """Multiply two matrices of whole numbers, as onnxruntime does on this CPU."""
    product = centred(a, a_zero, 0) @ centred(b, b_zero, -1)
    if b.dtype != torch.int8 or b.dim() != 2 or not saturates():
        return product
    paired = len(b) // 2 * 2
    weights = b.float()
    even = a[..., 0:paired:2, None] * weights[0:paired:2]
    odd = a[..., 1:paired:2, None] * weights[1:paired:2]
    sums = even + odd
    return product - (sums - sums.clamp(-(2**15), 2**15 - 1)).sum(-2)
