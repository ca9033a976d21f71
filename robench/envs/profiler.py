"""MuJoCo's built-in profiler, which takes a sixth to a third of each step of a small model."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def _clock() -> ctypes.c_void_p | None:
    """Find MuJoCo's global `mjcb_time`. The Python bindings fill it, and have no call that empties it again."""
    bindings = sys.modules.get("mujoco._functions")
    if bindings is None or sys.platform == "win32":  # where a module does not show its libraries' globals
        return None
    return ctypes.c_void_p.in_dll(ctypes.CDLL(bindings.__file__), "mjcb_time")


@contextmanager
def switched_off() -> Iterator[None]:
    """Stop the profiler for a while, if MuJoCo is loaded. That changes no bit of a simulation."""
    if (clock := _clock()) is None:
        yield
        return
    before = clock.value
    clock.value = None
    try:
        yield
    finally:
        clock.value = before
