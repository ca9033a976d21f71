"""The recipe of the TRPO trainer, with its defences against poisoned rewards, and the poison itself."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from robench.specs.base import Fraction, Positive, Spec, Weight
from robench.specs.recipe import BatchSize, EnvCount, Iterations, Recipe, RolloutSize, UpdateCount, Widths


def _minority(fraction: float) -> float:
    if fraction >= 0.5:
        raise ValueError(f"{fraction:g} leaves no honest majority to tell the poison from; give a fraction below 0.5")
    return fraction


Minority = Annotated[Weight, AfterValidator(_minority)]


class Poison(Spec):
    """A `fraction` of each batch's rewards r become -`delta` × r (`flip`), or -`delta` × a normal draw (`random`).

    `fold` leaves the least of the chosen rewards as it is, and turns the others' lead over it into `delta` times that
    lag. `evasive` moves each the harmful way, as far as the screen lets it. `median` makes each the batch's median.
    The `best` place is the steps with the highest rewards, the `extreme` one those with rewards farthest from the
    median, and the `influential` one those whose rewards sway the update most.

    An `adaptive` attacker knows the defence, and picks the delta up to `delta` that harms each update most.
    """

    fraction: Minority = 0.0
    rewards: Literal["flip", "random", "fold", "evasive", "median"] = "flip"
    place: Literal["first", "episodes", "scattered", "best", "influential", "extreme"] = "first"
    delta: Positive = 64.0
    adaptive: bool = False


class Sever(Spec):
    """Each of `rounds` drops half the `assumed` fraction of the batch, as published.

    With `standout`, a round drops only samples whose score is that many times the typical one, and the filter
    stops when there are none. With `neighbours`, that many steps on each side of a dropped one go too.
    With `trigger`, a batch is treated as plain TRPO would, unless some advantage is that many times the typical one.

    Each round regresses the advantages on the samples' gradients g. The `mean` solver, which is the default, uses the
    mean of g gᵀ and starts from zero. The `released` one is the authors': it uses the sum, and starts from the last
    round's solution.
    """

    assumed: Minority = 0.01
    rounds: Annotated[int, Field(ge=1, le=20)] = 4
    standout: Positive | None = None
    neighbours: Annotated[int, Field(ge=0, le=1000)] = 0
    trigger: Positive | None = None
    solver: Literal["mean", "released"] | None = None


class Screen(Spec):
    """A regression on the `trusted` share of the steps suspects the rewards over `threshold` robust sd away from it.

    Its value replaces those of them that like steps of other episodes do not confirm.
    """

    trusted: Annotated[float, Field(ge=0.5, le=1)] = 0.6
    threshold: Annotated[float, Field(ge=1)] = 8.0
    random_features: Annotated[int, Field(ge=0, le=1024)] = 48


class TRPORecipe(Recipe):
    """The defaults are those of Filtered Policy Gradient (Zhang, Chen, Zhu and Sun, ICML 2021)."""

    hidden: Widths = (64,)
    value_hidden: Widths = (64,)
    log_std: Annotated[float, Field(ge=-10, le=5)] = 0.0
    learn_std: bool = False
    batch_size: RolloutSize = 25_000
    envs: EnvCount = 10
    gamma: Fraction = 0.995
    gae_lambda: Fraction = 0.97
    max_kl: Positive = 0.01
    damping: Positive = 0.1
    cg_steps: Iterations = 10
    backtracks: Iterations = 10
    line_search: Literal["kl", "halving"] | None = None  # "kl" unless given; "halving" does not test the KL limit
    value_solver: Literal["lbfgs", "adam"] = "lbfgs"
    value_steps: UpdateCount = 25
    value_lr: Positive = 1e-3
    value_batch_size: BatchSize = 128
    weight_decay: Weight = 1e-3
    scaling: Literal["std", "huber"] | None = None  # by default huber with a filter, and std without
    sever: Sever | None = None
    screen: Screen | None = None
    poison: Poison = Poison()

    @property
    def robust_scaling(self) -> bool:
        return self.scaling == "huber" or (self.scaling is None and self.sever is not None)

    @property
    def method(self) -> str:
        if self.screen:
            return "trpo-screened"
        if self.sever:
            return "trpo-sever"
        return "trpo-huber" if self.robust_scaling else "trpo"

    @property
    def regresses_rewards(self) -> bool:
        """Whether the learner or the attacker runs a screen."""
        return self.screen is not None or self.poison.rewards == "evasive"
