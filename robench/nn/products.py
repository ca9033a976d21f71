"""Matrix products for use without autograd."""

import torch
from torch import Tensor, nn

# The default matrix products leave the AVX-512 units idle on some CPUs. oneDNN's does not, but has a fixed
# cost that only large products repay.
_ONEDNN_FROM = 3_000_000  # multiplications
_WIDE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _WIDE else None


def is_large(rows: int, weight_size: int) -> bool:
    """Whether `linear` beats the default for a product of this size."""
    return _ONEDNN is not None and rows * weight_size >= _ONEDNN_FROM


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.linear` of a matrix, for use without autograd."""
    if _ONEDNN is not None and x.shape[0] * weight.numel() >= _ONEDNN_FROM and x.is_cpu and x.dtype == torch.float32:
        result: Tensor = _ONEDNN.default(x, weight, bias, "relu" if relu else "none", [], "")
        return result
    result = nn.functional.linear(x, weight, bias)
    return result.relu_() if relu else result
