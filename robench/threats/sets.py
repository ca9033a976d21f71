"""Threat sets: the observations that may be shown in place of the true one."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Box:
    """What may be shown in place of each true observation of a batch.

    Under the l2 norm it is the subclass `Ball`, which leaves out the corners. The methods suit both.

    Attributes:
        centre: The true observations.
        radius: How far each coordinate may move: eps times its scale.
        lower: The least value of each coordinate, which for images stays in the pixel range.
        upper: The largest value of each.
    """

    centre: Tensor
    radius: Tensor
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, centre: Tensor, radius: Tensor) -> Self:
        """The sets without any further limit.

        Args:
            centre: A batch of observations.
            radius: How far each coordinate may move.
        """
        return cls(centre, radius, centre - radius, centre + radius)

    def __getitem__(self, rows: Any) -> Self:
        """The sets of some rows."""
        return type(self)(
            self.centre[rows], self.radius.expand_as(self.centre)[rows], self.lower[rows], self.upper[rows]
        )

    def clone(self) -> Self:
        """A copy that shares no tensor."""
        return type(self)(self.centre.clone(), self.radius.clone(), self.lower.clone(), self.upper.clone())

    def project(self, points: Tensor) -> Tensor:
        """The nearest points of the set.

        Args:
            points: A batch shaped like `centre`.
        """
        return points.clamp(self.lower, self.upper)

    def contains(self, points: Tensor) -> bool:
        """Whether every row of `points` lies in its set. NaN lies in none.

        Args:
            points: A batch shaped like `centre`.
        """
        return points.shape == self.centre.shape and bool(((self.lower <= points) & (points <= self.upper)).all())

    def sample(self, noise: Tensor, fraction: float = 1.0) -> Tensor:
        """Random points of the sets.

        Args:
            noise: Uniform in ±1, as `Turn.noise` gives it.
            fraction: The share of the radius to stay within.
        """
        return self.project(torch.addcmul(self.centre, noise, self.radius, value=fraction))

    def direction(self, gradient: Tensor) -> Tensor:
        """The move of length one, in units of the radius, that climbs `gradient` most.

        Args:
            gradient: A batch shaped like `centre`.
        """
        return gradient.sign()

    def step(self, points: Tensor, gradient: Tensor, fraction: float | Tensor) -> Tensor:
        """The points after the steepest step up a gradient, kept in the set.

        Args:
            points: Where each row is now.
            gradient: The gradient there.
            fraction: The step's length as a share of the radius: one for all rows, or one for each.
        """
        if isinstance(fraction, Tensor):
            return self.project(
                torch.addcmul(points, self.direction(gradient), per_row(fraction, points) * self.radius)
            )
        return self.project(torch.addcmul(points, self.direction(gradient), self.radius, value=fraction))


class Ball(Box):
    """One l2 set per row: the points of the box whose change, in units of `radius`, has a length of at most one."""

    def _length(self, points: Tensor) -> Tensor:
        change = (points.double() - self.centre) / self.radius.where(self.radius > 0, 1)
        return per_row(change.flatten(1).norm(dim=1), points)

    def project(self, points: Tensor) -> Tensor:
        """Points outside are drawn towards the centre, and rounded towards it too."""
        points = super().project(points)
        length = self._length(points)
        drawn = (self.centre + (points.double() - self.centre) / (length * (1 + 1e-12))).to(points.dtype)
        return torch.where(length > 1, drawn.nextafter(self.centre), points)

    def contains(self, points: Tensor) -> bool:
        return super().contains(points) and bool((self._length(points) <= 1).all())

    def sample(self, noise: Tensor, fraction: float = 1.0) -> Tensor:
        """Points at `fraction` of the radius, where nearly all of a ball's volume lies."""
        return self.step(self.centre, noise / self.radius.where(self.radius > 0, 1), fraction)

    def direction(self, gradient: Tensor) -> Tensor:
        scaled = gradient.double() * self.radius  # the squares of a saturated network's gradients underflow
        return (scaled / per_row(scaled.flatten(1).norm(dim=1).clamp(min=1e-150), scaled)).to(gradient.dtype)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each row, shaped to multiply `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))
