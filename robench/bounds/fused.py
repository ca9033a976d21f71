"""Hands the training of plain ReLU networks to the fast path in `robench.nn.crown_ibp`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.bounds.activations import Relu
from robench.bounds.layers import Dense, Interval, Layer
from robench.nn.crown_ibp import crown_ibp
from robench.nn.products import outputs

__all__ = ["fused_bounds", "outputs"]


def fused_bounds(layers: Sequence[Layer], lower: Tensor, upper: Tensor, beta: float) -> Interval | None:
    """The same as `mixed_bounds`, or None unless dense layers with ReLUs between them are trained on a fixed box."""
    dense = [layer for layer in layers[::2] if isinstance(layer, Dense) and layer.weight.dim() == 2 and not layer.ball]
    alternating = len(layers) == 2 * len(dense) - 1 and all(type(layer) is Relu for layer in layers[1::2])
    if not alternating or len(dense) < 2:
        return None
    fixed_box = lower.dtype == torch.float32 and not (lower.requires_grad or upper.requires_grad)
    training = torch.is_grad_enabled() and dense[0].weight.requires_grad
    if not (fixed_box and training):
        return None
    return crown_ibp([layer.weight for layer in dense], [layer.bias for layer in dense], lower, upper, beta)
