"""The recipe of the SA-DDPG trainer."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from robench.specs.base import Count, Fraction, Positive, Spec, Steps, Weight
from robench.specs.recipe import Recipe, Schedule, Widths

Strategy = Literal[
    "adv_training",
    "critic_minimax",
    "critic_reg",
    "critic_reg_no_act",
    "actor_minimax",
    "actor_reg",
    "actor_tv_reg",
    "actor_l2_reg",
]
ACTOR_PENALTIES = ("actor_reg", "actor_tv_reg", "actor_l2_reg")


class Noise(Spec):
    """Exploration noise, on actions in ±1. `theta` and `dt` shape the Ornstein-Uhlenbeck process."""

    kind: Literal["gaussian", "ou"] = "ou"
    std: Weight = 0.2
    theta: Weight = 0.15
    dt: Positive = 0.01


class Robust(Spec):
    """The robust terms of SA-DDPG. `beta` and `adv_eps` follow the timing of `eps` unless given."""

    strategies: Annotated[tuple[Strategy, ...], Field(min_length=1)]
    eps: Schedule
    beta: Schedule | None = None
    adv_eps: Schedule | None = None
    scale_by: Literal["std", "range", "none"] = "std"
    state_std: tuple[Weight, ...] | None = None
    state_range: tuple[tuple[float, float], ...] | None = None
    solver: Literal["convex", "sgld"] = "convex"
    loss_fusion: bool = False
    full_backward: bool = False
    actor_weight: Weight = 3.0
    critic_weight: Weight = 0.01
    penalty_rows: Count | None = None
    sgld_steps: Count = 5
    adv_ratio: Fraction = 1.0
    adv_steps: Count = 5

    @model_validator(mode="after")
    def _consistent(self) -> "Robust":
        only_l2 = set(self.strategies) & set(ACTOR_PENALTIES) == {"actor_l2_reg"}
        if (self.solver == "sgld" or self.loss_fusion) and not only_l2:
            raise ValueError("the sgld solver and loss_fusion need actor_l2_reg, and no other actor penalty")
        if self.solver == "sgld" and self.loss_fusion:
            raise ValueError("loss_fusion belongs to the convex solver; turn it off, or set solver = 'convex'")
        if self.beta and max(self.beta.start, self.beta.end) > 1:
            raise ValueError("beta mixes two bounds; keep it between 0 and 1")
        if self.state_range and any(high < low for low, high in self.state_range):
            raise ValueError("each pair of state_range must be [low, high]")
        return self

    def beta_at(self, step: int) -> float:
        return (self.beta or self.eps.model_copy(update={"start": 1.0, "end": 0.0})).at(step)


class DDPGRecipe(Recipe):
    """The defaults are the plain DDPG of the SA-MDP paper."""

    actor_hidden: Widths = (400, 300)
    critic_hidden: Widths = (400, 300)
    normalise: bool = False
    input_std: tuple[Positive, ...] | None = None
    actor_lr: Positive = 1e-4
    critic_lr: Positive = 1e-3
    final_lr_fraction: Fraction = 1.0
    gamma: Fraction = 0.99
    tau: Fraction = 1e-3
    n_step: Annotated[int, Field(ge=1, le=100)] = 1
    reward_scale: Positive = 1.0
    saturation_weight: Weight = 0.0
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    buffer_size: Annotated[int, Field(ge=1000, le=10**8)] = 1_000_000
    warmup_steps: Steps = 10_000
    critic_warmup_steps: Steps = 0
    envs: Annotated[int, Field(ge=1, le=256)] = 1
    updates_per_round: Count | None = None
    twin_critics: bool = False
    policy_delay: Count = 1
    target_noise: Weight = 0.0
    target_noise_clip: Weight = 0.5
    noise: Noise = Noise()
    robust: Robust | None = None

    @property
    def method(self) -> str:
        if self.robust is None:
            return "ddpg"
        return "ddpg-adv" if set(self.robust.strategies) == {"adv_training"} else f"sa-ddpg-{self.robust.solver}"

    @property
    def selectable_from(self) -> int:
        if self.robust is None:
            return 0
        return max(self.robust.eps.end_step, (self.robust.adv_eps or self.robust.eps).end_step)
