"""TRPO, with poisoned rewards and the filters against them."""

from robench.training.trpo.trainer import TRPO

__all__ = ["TRPO"]
