"""The settings of a certificate by policy smoothing."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from robench.errors import InputError
from robench.specs.base import Spec

METHOD = "smoothing"
MAX_EPISODES = 100_000
MIN_BUDGET = 1e-12
DEFAULT_EPISODES = 1000
DEFAULT_CONFIDENCE = 0.95
DEFAULT_BUDGETS = (0.0, 0.5, 1.0, 1.5, 2.0)  # as multiples of sigma


class Smoothing(Spec):
    """`robench.certify` explains each setting."""

    sigma: Annotated[float, Field(ge=1e-4, le=1e4)]  # single precision would round a smaller noise away
    episodes: Annotated[int, Field(ge=2, le=MAX_EPISODES)] = DEFAULT_EPISODES
    attacked_episodes: Annotated[int, Field(ge=0, le=MAX_EPISODES)] | None = None
    confidence: Annotated[float, Field(ge=0.5, le=0.999999)] = DEFAULT_CONFIDENCE
    least_return: Annotated[float, Field(ge=-1e15, le=1e15)] | None = None

    def budgets(self, given: Sequence[float]) -> list[float]:
        """The `given` budgets in order, or the default ones if there are none."""
        if tiny := [eps for eps in given if 0 < eps < MIN_BUDGET]:
            raise InputError(f"an eps of {tiny[0]:g} is too small to spend; give 0, or at least {MIN_BUDGET:g}")
        return sorted(set(given)) or [float(f"{multiple * self.sigma:.12g}") for multiple in DEFAULT_BUDGETS]
