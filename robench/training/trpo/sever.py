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
    """A mask of the samples that stay, and a start for the solver of the policy's step."""

    kept: Tensor
    direction: Tensor | None = None


def suspicious(advantages: Tensor, settings: Sever) -> bool:
    """Whether robustly standardised `advantages` call for the filter."""
    magnitudes = advantages.abs()
    return bool(magnitudes.max() > (settings.trigger or 0) * magnitudes.quantile(TYPICAL_QUANTILE))


def outlier_scores(gradients: Gradients, residuals: Tensor, kept: Tensor) -> Tensor:
    """The squared projections of the kept samples' centred gradients on their top singular vector."""

    def projected(direction: Tensor) -> Tensor:
        along = residuals * gradients.times(direction / direction.norm().clamp(min=1e-30)) * kept
        return (along - along.sum() / kept.sum()) * kept

    # Power iteration, from a start that leans towards the largest residuals.
    largest = residuals.abs().max().clamp(min=1e-10)
    projections = projected(gradients.weighted(residuals**3 * kept / largest**2))
    for _ in range(POWER_STEPS):
        projections = projected(gradients.weighted(residuals * projections / len(kept)))
    return projections.square()


def sever(gradients: Gradients, advantages: Tensor, segments: Tensor, settings: Sever, damping: float) -> Filtered:
    """Which samples to keep, and the last round's natural gradient. `segments` numbers each row's episode."""
    kept, direction = torch.ones_like(advantages, dtype=torch.bool), None
    released = settings.solver == "released"
    half_of_assumed = len(kept) * settings.assumed / 2
    quota = round(half_of_assumed) if released else math.ceil(half_of_assumed)
    for _ in range(settings.rounds if quota else 0):
        direction = _regression(
            gradients, advantages, kept, damping, summed=released, start=direction if released else None
        )
        scores = outlier_scores(gradients, gradients.times(direction) - advantages, kept)
        highest, rows = scores.masked_fill(~kept, -1).topk(quota)
        if settings.standout:
            rows = rows[highest > settings.standout * scores[kept].quantile(TYPICAL_QUANTILE)]
        remaining = kept.index_fill(0, _with_neighbours(rows, segments, settings.neighbours), False)
        if not len(rows) or remaining.sum() < len(kept) / 10:  # an update needs some samples
            break
        kept = remaining
    return Filtered(kept, direction)


def _regression(
    gradients: Gradients, advantages: Tensor, kept: Tensor, damping: float, summed: bool, start: Tensor | None
) -> Tensor:
    """Solves (M + damping) x = mean(g A) over the kept samples. M is the mean of g gᵀ, or their sum if `summed`.

    The sum makes x smaller by about the batch's size, so that the residuals are nearly the advantages themselves.
    """
    mean = kept / kept.sum()
    weights = kept.to(mean) if summed else mean

    def product(x: Tensor) -> Tensor:
        return gradients.weighted(weights * gradients.times(x)) + damping * x

    return conjugate_gradient(product, gradients.weighted(mean * advantages), SOLVER_STEPS, start)


def _with_neighbours(rows: Tensor, segments: Tensor, reach: int) -> Tensor:
    """`rows`, and those up to `reach` steps from one of them in the same episode."""
    near = (rows[:, None] + torch.arange(-reach, reach + 1).to(rows)).clamp(0, len(segments) - 1)
    return near[segments[near] == segments[rows, None]]
