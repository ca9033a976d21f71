"""Thread counts and devices."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from robench.errors import InputError, describe

M = TypeVar("M", bound=torch.nn.Module)


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Scan the loaded libraries, which is slow. Only an import loads more, so the number of `modules` is the key."""
    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch and NumPy to one thread: faster on small networks, and no last bit depends on the core count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools(len(sys.modules)).limit(limits=1, user_api="blas"):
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


def copy_to(module: M, device: torch.device) -> M:
    """A copy of `module` on `device`, with the plain tensors in its attributes, which `Module.to` leaves behind."""
    memo: dict[int, Any] = {}
    copy.deepcopy(module, memo)
    visited = memo[id(memo)]  # every object that the copy has met
    moved = {
        id(found): found.detach().to(device, copy=True)
        for found in visited
        if isinstance(found, torch.Tensor) and not isinstance(found, torch.nn.Parameter)
    }
    return copy.deepcopy(module, moved).to(device)


def with_float64(device: torch.device) -> torch.device:
    """`device`, or the CPU if `device` has no 64-bit floats, as Apple's MPS has none."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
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
