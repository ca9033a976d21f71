"""The conditions that robench computes under."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from robench.errors import InputError, describe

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


@cache
def _keep_freed_memory() -> None:
    """glibc hands each freed batch of images back to the system, and then pays for fresh pages on the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 128 << 20)
        mallopt(mmap_threshold, 32 << 20)


def release_freed_memory() -> None:
    """A simulator touches little of its large arena, so reusing another's at a new offset grows the process."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch and NumPy to one thread: faster on small networks, and no last bit depends on the core count."""
    _keep_freed_memory()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)


def find_device(name: str) -> torch.device:
    """The device called `name`, if it works here."""
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise InputError(f"the device {name!r} is not available ({describe(error):.120}); use --device cpu") from None
    return device


def check_device(name: str, here: bool) -> None:
    """Refuse a device that does not work `here`, or else one whose name torch does not know."""
    if here:
        find_device(name)
        return
    try:
        torch.device(name)
    except RuntimeError as error:
        raise InputError(f"{name!r} is no device ({describe(error):.120}); give cpu or cuda") from None
