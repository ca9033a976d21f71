"""The checks that keep a broken weight or bound from becoming a certificate."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from robench.bounds.layers import Interval, Layer
from robench.errors import InputError, RunError, UnsupportedNetworkError

BAD_WEIGHTS = "the network holds NaN or infinity, or divides by zero; load weights from before its training diverged"


class FalsifiedBoundError(UnsupportedNetworkError):
    """An output of the network was found outside its bounds."""


def check_weights(module: nn.Module) -> None:
    """Refuse NaN, and infinite parameters. A buffer may be infinite, as the limit of a clamp is."""
    if not all(parameter.isfinite().all() for parameter in module.parameters()):
        raise InputError(BAD_WEIGHTS)
    if any(buffer.isnan().any() for buffer in module.buffers()):
        raise InputError(BAD_WEIGHTS)


def check_layers(layers: Iterable[Layer]) -> None:
    """Refuse layers, in double precision, with a weight or a constant that is not finite."""
    sums = [value.detach().sum() for layer in layers for value in vars(layer).values() if isinstance(value, Tensor)]
    if sums and not torch.stack(sums).isfinite().all():  # a sum is quicker than a test of each weight
        raise InputError(BAD_WEIGHTS)


def check_finite(*bounds: Tensor) -> None:
    if not all(bound.isfinite().all() for bound in bounds):
        raise RunError("the bounds are not finite; look for huge weights in the network, or use a smaller eps")


def check_not_crossed(low: Tensor, high: Tensor) -> None:
    """Refuse a lower bound that exceeds its upper bound by more than rounding explains: one of the two is false."""
    low, high = low.detach(), high.detach()
    if not (low > high).any():
        return
    size = 1 + torch.maximum(low.abs(), high.abs()).reshape(len(low), -1).amax(1)
    excess = (low - high).reshape(len(low), -1).amax(1)
    if (excess > torch.finfo(low.dtype).eps ** 0.5 * size).any():  # half of the digits may be lost to cancellation
        raise RunError(
            f"a lower bound exceeds its upper bound by {float(excess.max()):.3g}, so neither can be trusted; "
            "look for huge weights in the network, or use another bound method"
        )


def checked(low: Tensor, high: Tensor) -> Interval:
    """Finite bounds that do not cross. Where rounding has crossed them, they widen to hold both values."""
    check_finite(low, high)
    check_not_crossed(low, high)
    crossed = low > high
    return torch.where(crossed, high, low), torch.where(crossed, low, high)
