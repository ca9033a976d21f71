"""The conditions that robench computes under."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from robench.errors import InputError, describe


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one thread: faster on small networks, and the last bits no longer depend on the core count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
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
