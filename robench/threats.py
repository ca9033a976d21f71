"""Threat sets: what an attacker may do to an observation. Attacks and certificates get the very same set."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Box:
    """One linf set per row: within `radius` of `centre`, and between `lower` and `upper`."""

    centre: Tensor
    radius: Tensor
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, centre: Tensor, radius: Tensor) -> "Box":
        return cls(centre, radius, centre - radius, centre + radius)

    def project(self, points: Tensor) -> Tensor:
        """The nearest points of the set."""
        return points.clamp(self.lower, self.upper)

    def contains(self, points: Tensor) -> bool:
        """Whether every row of `points` lies in its set. NaN lies in none."""
        return points.shape == self.centre.shape and bool(((self.lower <= points) & (points <= self.upper)).all())

    def sample(self, noise: Tensor, fraction: float = 1.0) -> Tensor:
        """Points within `fraction` of the radius, from `noise` that is uniform in ±1."""
        return self.project(torch.addcmul(self.centre, noise, self.radius, value=fraction))

    def step(self, points: Tensor, gradient: Tensor, fraction: float) -> Tensor:
        """The steepest step up `gradient` of `fraction` times the radius, kept in the set."""
        return self.project(torch.addcmul(points, gradient.sign(), self.radius, value=fraction))


@dataclass(frozen=True)
class Threat:
    """Each coordinate may move by eps × `scale`, and stays within `limits` where the task has a pixel range."""

    scale: Tensor
    limits: tuple[float, float] | None = None

    def around(self, observations: Tensor, eps: Tensor | float) -> Box:
        """The sets around a batch of observations, with one eps for all or one for each row."""
        rows = torch.as_tensor(eps, dtype=observations.dtype).reshape(-1, *[1] * (observations.dim() - 1))
        box = Box.around(observations, rows * self.scale)
        if self.limits is None:
            return box
        return Box(box.centre, box.radius, box.lower.clamp(*self.limits), box.upper.clamp(*self.limits))
