"""The one bound engine: differentiable, batched IBP, CROWN-IBP and CROWN, with branch and bound on top."""

from robench.bounds.engine import mixed_bounds, propagate
from robench.bounds.layers import Layer
from robench.bounds.lowering import to_layers
from robench.bounds.methods import METHODS, Bounds, check_method, output_bounds

__all__ = ["METHODS", "Bounds", "Layer", "check_method", "mixed_bounds", "output_bounds", "propagate", "to_layers"]
