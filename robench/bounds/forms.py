"""Affine arithmetic: each value is a linear function of the inputs' perturbation, give or take an error.

It runs forwards through any graph of operators, so it can follow a recurrent cell, whose gates fork and multiply.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.bounds.activations import Activation
from robench.bounds.layers import Interval


@dataclass(frozen=True)
class Form:
    """`centre + Σ slopes[k] * e[k] ± error`, for one perturbation e in ±1. Without slopes, it is an interval."""

    centre: Tensor
    slopes: Tensor  # (perturbed inputs, *centre.shape)
    error: Tensor

    @classmethod
    def of_box(cls, lower: Tensor, upper: Tensor, linear: bool) -> "Form":
        centre, radius = (upper + lower) / 2, (upper - lower) / 2
        if not linear:
            return cls(centre, centre[None][:0], radius)
        eye = torch.eye(centre.numel(), dtype=centre.dtype, device=centre.device)
        return cls(centre, eye.reshape(-1, *centre.shape) * radius, torch.zeros_like(radius))

    def constant(self, value: Tensor | float) -> "Form":
        """A form for the same perturbation that does not depend on it."""
        value = value.to(self.centre) if isinstance(value, Tensor) else self.centre.new_full((), value)
        return Form(value, value.new_zeros(len(self.slopes), *value.shape), torch.zeros_like(value))

    @property
    def radius(self) -> Tensor:
        return self.slopes.abs().sum(0) + self.error

    @property
    def interval(self) -> Interval:
        return self.centre - self.radius, self.centre + self.radius

    def _slopes_like(self, result: Tensor) -> Tensor:
        """With the axes that broadcasting to `result` adds."""
        return self.slopes.reshape(len(self.slopes), *[1] * (result.dim() - self.centre.dim()), *self.centre.shape)

    def plus(self, other: "Form", factor: float = 1) -> "Form":
        centre = self.centre + factor * other.centre
        slopes = self._slopes_like(centre) + factor * other._slopes_like(centre)
        return Form(centre, slopes, self.error + abs(factor) * other.error)

    def times(self, other: "Form") -> "Form":
        if not len(self.slopes):
            corners = torch.stack([one * two for one in self.interval for two in other.interval])
            return Form.of_box(corners.amin(0), corners.amax(0), linear=False)
        centre = self.centre * other.centre
        slopes = self._slopes_like(centre) * other.centre + other._slopes_like(centre) * self.centre
        error = self.error * other.centre.abs() + other.error * self.centre.abs() + self.radius * other.radius
        return Form(centre, slopes, error)

    def through(self, activation: Activation) -> "Form":
        """The activation's two lines are widened to a common slope."""
        lower, upper = self.interval
        if not len(self.slopes):
            return Form.of_box(*activation.interval(lower, upper), linear=False)
        lines, ends = activation.lines(lower, upper), torch.stack([lower, upper])
        slope = (lines.lower_slope + lines.upper_slope) / 2
        least = ((lines.lower_slope - slope) * ends).amin(0) + lines.lower_offset
        most = ((lines.upper_slope - slope) * ends).amax(0) + lines.upper_offset
        error = slope.abs() * self.error + (most - least) / 2
        return Form(slope * self.centre + (most + least) / 2, slope * self.slopes, error)


def mapped(function: Callable[..., Tensor], *forms: Form, sizes: Callable[..., Tensor] | None = None) -> Form:
    """`function` must be linear. `sizes` is the same with its coefficients' absolute values, if any is negative."""
    centre, error = function(*(form.centre for form in forms)), (sizes or function)(*(form.error for form in forms))
    slopes = torch.vmap(function)(*(form.slopes for form in forms)) if len(forms[0].slopes) else centre[None][:0]
    return Form(centre, slopes, error)
