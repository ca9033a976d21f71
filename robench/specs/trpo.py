"""The recipe of the TRPO trainer, with its defences against poisoned rewards, and the poison itself."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from robench.specs.base import Count, Fraction, Positive, Spec, Weight
from robench.specs.recipe import Recipe, Widths


def _minority(fraction: float) -> float:
    if fraction >= 0.5:
        raise ValueError(f"{fraction:g} leaves no honest majority to tell the poison from; give a fraction below 0.5")
    return fraction


Minority = Annotated[Weight, AfterValidator(_minority)]


class Poison(Spec):
    """A `fraction` of each batch's rewards r become -`delta` × r (`flip`), or -`delta` × a normal draw (`random`).

    An `adaptive` attacker knows the defence, and picks the delta up to `delta` that harms each update most.
    """

    fraction: Minority = 0.0
    rewards: Literal["flip", "random"] = "flip"
    place: Literal["first", "episodes", "scattered"] = "first"
    delta: Positive = 64.0
    adaptive: bool = False


class Sever(Spec):
    """Each of `rounds` drops half the `assumed` fraction of the batch, as published.

    With `standout`, a round drops only samples whose score is that many times the typical one, and the filter
    stops when there are none. With `neighbours`, that many steps on each side of a dropped one go too.
    With `trigger`, a batch is treated as plain TRPO would, unless some advantage is that many times the typical one.
    """

    assumed: Minority = 0.01
    rounds: Annotated[int, Field(ge=1, le=20)] = 4
    standout: Positive | None = None
    neighbours: Annotated[int, Field(ge=0, le=1000)] = 0
    trigger: Positive | None = None


class TRPORecipe(Recipe):
    """The defaults are those of Filtered Policy Gradient (Zhang, Chen, Zhu and Sun, ICML 2021)."""

    hidden: Widths = (64,)
    value_hidden: Widths = (64,)
    log_std: Annotated[float, Field(ge=-10, le=5)] = 0.0
    learn_std: bool = False
    batch_size: Annotated[int, Field(ge=16, le=10**6)] = 25_000
    envs: Annotated[int, Field(ge=1, le=256)] = 10
    gamma: Fraction = 0.995
    gae_lambda: Fraction = 0.97
    max_kl: Positive = 0.01
    damping: Positive = 0.1
    cg_steps: Count = 10
    backtracks: Count = 10
    value_solver: Literal["lbfgs", "adam"] = "lbfgs"
    value_steps: Count = 25
    value_lr: Positive = 1e-3
    value_batch_size: Count = 128
    weight_decay: Weight = 1e-3
    scaling: Literal["std", "huber"] | None = None  # by default huber with a filter, and std without
    sever: Sever | None = None
    poison: Poison = Poison()

    @property
    def robust_scaling(self) -> bool:
        return self.scaling == "huber" or (self.scaling is None and self.sever is not None)

    @property
    def method(self) -> str:
        return "trpo-sever" if self.sever else "trpo-huber" if self.robust_scaling else "trpo"
