"""The recipe of the SA-DDPG trainer."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from robench.specs.base import Fraction, Positive, Spec, Weight
from robench.specs.recipe import (
    MAX_INPUTS,
    BatchSize,
    BufferSize,
    EnvCount,
    Iterations,
    Period,
    Recipe,
    ReturnLength,
    Schedule,
    StepNumber,
    UpdateCount,
    Widths,
)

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

    strategies: Annotated[tuple[Strategy, ...], Field(min_length=1, max_length=16)]
    eps: Schedule
    beta: Schedule | None = None
    adv_eps: Schedule | None = None
    scale_by: Literal["std", "range", "none"] = "std"
    state_std: Annotated[tuple[Weight, ...], Field(max_length=MAX_INPUTS)] | None = None
    state_range: Annotated[tuple[tuple[float, float], ...], Field(max_length=MAX_INPUTS)] | None = None
    solver: Literal["convex", "sgld"] = "convex"
    loss_fusion: bool = False
    full_backward: bool = False
    actor_weight: Weight = 3.0
    critic_weight: Weight = 0.01
    penalty_rows: BatchSize | None = None
    sgld_steps: Iterations = 5
    adv_ratio: Fraction = 1.0
    adv_steps: Iterations = 5

    @model_validator(mode="after")
    def _consistent(self) -> "Robust":
        only_l2 = set(self.strategies) & set(ACTOR_PENALTIES) == {"actor_l2_reg"}
        if (self.solver == "sgld" or self.loss_fusion) and not only_l2:
            raise ValueError("the sgld solver and loss_fusion need actor_l2_reg, and no other actor penalty")
        if self.solver == "sgld" and self.loss_fusion:
            raise ValueError("loss_fusion belongs to the convex solver; turn it off, or set solver = 'convex'")
        if self.beta and self.beta.highest > 1:
            raise ValueError("beta mixes two bounds; keep it between 0 and 1")
        if self.state_range and any(high < low for low, high in self.state_range):
            raise ValueError("each pair of state_range must be [low, high]")
        return self

    def beta_at(self, step: int) -> float:
        """The share of CROWN-IBP in the bounds."""
        return (self.beta or self.eps.falling()).at(step)


class DDPGRecipe(Recipe):
    """The defaults are the plain DDPG of the SA-MDP paper."""

    actor_hidden: Widths = (400, 300)
    critic_hidden: Widths = (400, 300)
    normalise: bool = False
    input_std: Annotated[tuple[Positive, ...], Field(max_length=MAX_INPUTS)] | None = None
    action_limit: Positive | None = None  # keeps the actions within ± this, where the task allows more
    actor_lr: Positive = 1e-4
    critic_lr: Positive = 1e-3
    final_lr_fraction: Fraction = 1.0
    gamma: Fraction = 0.99
    tau: Fraction = 1e-3
    n_step: ReturnLength = 1
    reward_scale: Positive = 1.0
    saturation_weight: Weight = 0.0
    batch_size: BatchSize = 64
    buffer_size: BufferSize = 1_000_000
    warmup_steps: StepNumber = 10_000
    critic_warmup_steps: StepNumber = 0
    envs: EnvCount = 1
    updates_per_round: UpdateCount | None = None
    twin_critics: bool = False
    policy_delay: Period = 1
    target_noise: Weight = 0.0
    target_noise_clip: Weight = 0.5
    noise: Noise = Noise()
    observation_noise: Positive | None = None  # the sigma of policy smoothing, on what the actor sees
    robust: Robust | None = None

    @property
    def method(self) -> str:
        if self.robust is None:
            return "ddpg-noisy" if self.observation_noise else "ddpg"
        return "ddpg-adv" if set(self.robust.strategies) == {"adv_training"} else f"sa-ddpg-{self.robust.solver}"

    @property
    def final_eps_step(self) -> int:
        if self.robust is None:
            return 0
        return max(self.robust.eps.end_step, (self.robust.adv_eps or self.robust.eps).end_step)
