"""The Sever filter (Diakonikolas et al., ICML 2019), as Filtered Policy Gradient applies it to a batch.

The natural gradient x solves the regression of advantages A on the samples' gradients g. Poisoned samples stand
out along the top singular direction of that regression's own gradients, g (g · x - A).
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from robench.nn.natural import conjugate_gradient
from robench.specs.trpo import Sever

SOLVER_STEPS = 10
POWER_STEPS = 8
TYPICAL_QUANTILE = 0.8  # of the scores: a few poisoned samples cannot move it


class Gradients(Protocol):
    """See `robench.nn.natural.Scores`."""

    def times(self, direction: Tensor) -> Tensor: ...

    def weighted(self, weights: Tensor) -> Tensor: ...


class Filtered(NamedTuple):
    kept: Tensor
    direction: Tensor | None = None


def suspicious(advantages: Tensor, settings: Sever) -> bool:
    """Whether robustly standardised `advantages` call for the filter."""
    sizes = advantages.abs()
    return bool(sizes.max() > (settings.trigger or 0) * sizes.quantile(TYPICAL_QUANTILE))


def outlier_scores(gradients: Gradients, residuals: Tensor, kept: Tensor) -> Tensor:
    """The squared projections of the kept samples' centred gradients on their top singular vector."""

    def projected(direction: Tensor) -> Tensor:
        along = residuals * gradients.times(direction / direction.norm().clamp(min=1e-30)) * kept
        return (along - along.sum() / kept.sum()) * kept

    projections = projected(gradients.weighted(residuals**3 * kept / residuals.abs().max().clamp(min=1e-10) ** 2))
    for _ in range(POWER_STEPS):
        projections = projected(gradients.weighted(residuals * projections / len(kept)))
    return projections.square()


def sever(gradients: Gradients, advantages: Tensor, segments: Tensor, settings: Sever, damping: float) -> Filtered:
    """Which samples to keep, and the last round's natural gradient. `segments` numbers each row's episode."""
    kept, direction = torch.ones_like(advantages, dtype=torch.bool), None
    quota = math.ceil(len(kept) * settings.assumed / 2)
    for _ in range(settings.rounds if quota else 0):
        weights = kept / kept.sum()
        direction = conjugate_gradient(
            lambda x, weights=weights: gradients.weighted(weights * gradients.times(x)) + damping * x,  # type: ignore[misc]
            gradients.weighted(weights * advantages),
            SOLVER_STEPS,
        )
        scores = outlier_scores(gradients, gradients.times(direction) - advantages, kept)
        highest, rows = scores.masked_fill(~kept, -1).topk(quota)
        if settings.standout:
            rows = rows[highest > settings.standout * scores[kept].quantile(TYPICAL_QUANTILE)]
        near = (rows[:, None] + torch.arange(-settings.neighbours, settings.neighbours + 1).to(rows)).clamp(
            0, len(kept) - 1
        )
        remaining = kept.index_fill(0, near[segments[near] == segments[rows, None]], False)
        if not len(rows) or remaining.sum() < len(kept) / 10:
            break
        kept = remaining
    return Filtered(kept, direction)
