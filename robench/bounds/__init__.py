"""The one bound engine: differentiable, batched IBP, CROWN-IBP and CROWN."""

from robench.bounds.engine import METHODS, chain_bounds, check_method, mixed_bounds, output_bounds, propagate
from robench.bounds.layers import Layer
from robench.bounds.lowering import to_layers

__all__ = [
    "METHODS",
    "Layer",
    "chain_bounds",
    "check_method",
    "mixed_bounds",
    "output_bounds",
    "propagate",
    "to_layers",
]
