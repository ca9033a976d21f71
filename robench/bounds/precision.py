"""Keeping torch from trading digits for speed while agents are measured."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

# Since torch 2.9 each of these has a precision of its own, which can override the two older switches.
_OPERATIONS = (("cuda", "matmul"), ("cudnn", "conv"), ("cudnn", "rnn"), ("mkldnn", "matmul"), ("mkldnn", "conv"))


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, bfloat16 products and autocast, and afterwards put the caller's settings back."""
    found = (getattr(getattr(torch.backends, backend), name, None) for backend, name in _OPERATIONS)
    operations: list[Any] = [operation for operation in found if hasattr(operation, "fp32_precision")]
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        _switch(undo, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        _switch(undo, partial(getattr, cudnn, "allow_tf32"), partial(setattr, cudnn, "allow_tf32"), False)
        for operation in operations:
            operation.fp32_precision = "ieee"
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, enabled=False))
        yield


def _switch(undo: ExitStack, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
    with suppress(RuntimeError):  # torch refuses to read an older switch once a newer one contradicts it
        undo.callback(write, read())
    write(value)
