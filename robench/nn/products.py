"""The kernels that the hand-written backpropagations share. Every private call into torch is made here."""

import torch
from torch import Tensor, nn

# The default matrix products leave the AVX-512 units idle on some CPUs. oneDNN's does not, but has a fixed cost that
# only large products repay. torch has no public way to call it on ordinary tensors, so it is used only if it is there.
_ONEDNN_FROM = 3_000_000  # multiplications
_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _HAS_AVX512 else None

_threshold_backward = torch.ops.aten.threshold_backward.default
_tanh_backward = torch.ops.aten.tanh_backward.default


def relu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient` where `x` is positive, and 0 elsewhere. `x` may be the ReLU's input or its output."""
    result: Tensor = _threshold_backward(gradient, x, 0)
    return result


def tanh_backward(gradient: Tensor, y: Tensor) -> Tensor:
    """`gradient * (1 - y²)`, where `y` is the tanh's output."""
    result: Tensor = _tanh_backward(gradient, y)
    return result


def adam_step(
    weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, steps: Tensor, rate: float, eps: float
) -> None:
    """Adam's step number `steps`, in place. torch's public wrapper of this kernel would slow DDPG by a few percent."""
    torch._fused_adam_(
        [weights], [gradient], [mean], [square], [], [steps],
        lr=rate, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=eps, amsgrad=False, maximize=False,
    )  # fmt: skip


def is_large(rows: int, weight_size: int) -> bool:
    """Whether `linear` beats the default for a product of this size."""
    return _ONEDNN is not None and rows * weight_size >= _ONEDNN_FROM


def packed(weight: Tensor) -> Tensor:
    """Lay out a fixed weight as `linear` would on each call. It then serves only for products that are large."""
    result: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.linear` of a matrix, for use without autograd."""
    if _ONEDNN is not None and x.shape[0] * weight.numel() >= _ONEDNN_FROM and x.is_cpu and x.dtype == torch.float32:
        result: Tensor = _ONEDNN.default(x, weight, bias, "relu" if relu else "none", [], "")
        return result
    result = nn.functional.linear(x, weight, bias)
    return result.relu_() if relu else result
