"""The recipe of the SA-DQN trainer."""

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
from robench.specs.task import Atari, Task

Size = Annotated[int, Field(ge=1, le=1024)]
NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # the convolutions of Mnih et al., Nature 2015


class Priorities(Spec):
    """Prioritised replay (Schaul et al., ICLR 2016). `beta` rises from 0.4 to 1 over the run unless given."""

    alpha: Fraction = 0.5
    beta: Schedule | None = None


class Autoencoder(Spec):
    """A state auto-encoder that learns by reconstruction alone; Q is learned on its embedding."""

    embedding: Size
    hidden: Widths = (64, 64)
    lr: Positive = 1e-3


class Robust(Spec):
    """The robust terms of SA-DQN. `beta` falls from 1 to 0 as `eps` rises, unless given.

    The regulariser widens the lead of whichever action is chosen, so it can lock an agent into its commonest one.
    `anchor` prevents that: where the pretrained agent values the chosen action more than `anchor` below its best, the
    regulariser defends the pretrained agent's action instead.
    """

    eps: Schedule
    solver: Literal["convex", "pgd", "none"] = "convex"
    loss: Literal["hinge", "cross_entropy"] = "hinge"
    kappa: Weight = 0.005
    hinge: Weight = 1.0
    beta: Schedule | None = None
    anchor: Weight | None = None
    adv_ratio: Fraction = 0.0
    attack_steps: Iterations = 10
    attack_reach: Positive | None = None  # how far PGD's steps go in all, in multiples of eps; 2.5 unless given
    scale: Annotated[tuple[Weight, ...], Field(max_length=MAX_INPUTS)] | None = None
    penalty_rows: BatchSize | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Robust":
        if self.solver == "pgd" and self.loss != "hinge":
            raise ValueError("the pgd solver goes with the hinge loss; set loss = 'hinge', or solver = 'convex'")
        if self.solver == "none" and not self.adv_ratio:
            raise ValueError("nothing robust is left; choose a solver, or raise adv_ratio")
        if self.scale is not None and not any(self.scale):
            raise ValueError("scale is zero everywhere, so nothing would be perturbed; correct or remove it")
        if self.beta and self.beta.highest > 1:
            raise ValueError("beta mixes two bounds; keep it between 0 and 1")
        return self

    def beta_at(self, step: int) -> float:
        """The share of CROWN-IBP in the bounds."""
        return (self.beta or self.eps.falling()).at(step)


class DQNRecipe(Recipe):
    """Each of `convolutions` is (channels, kernel, stride); images get the Nature network's unless given."""

    atari: Atari | None = None
    convolutions: Annotated[tuple[tuple[Size, Size, Size], ...], Field(max_length=16)] | None = None
    hidden: Widths = (512,)
    width: Annotated[int, Field(ge=1, le=16)] = 1
    dueling: bool = True
    double: bool = True
    normalise: bool = False
    autoencoder: Autoencoder | None = None
    pretrained_part: Literal["all", "encoder"] = "all"
    loss: Literal["huber", "squared"] = "huber"
    lr: Positive = 6.25e-5
    final_lr_fraction: Fraction = 1.0
    adam_eps: Positive = 1.5e-4
    gradient_clip: Weight = 10.0
    gamma: Fraction = 0.99
    n_step: ReturnLength = 1
    reward_scale: Positive = 1.0
    clip_rewards: bool = False
    life_is_episode: bool = False
    target_every: Period = 2000
    batch_size: BatchSize = 32
    buffer_size: BufferSize = 200_000
    priorities: Priorities | None = None
    warmup_steps: StepNumber = 10_000
    envs: EnvCount = 1
    updates_per_round: UpdateCount | None = None
    exploration: Schedule = Schedule(start=1.0, end=0.02, steps=100_000)
    exploration_fades: bool = False
    robust: Robust | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "DQNRecipe":
        if self.pretrained_part == "encoder" and not (self.autoencoder and self.pretrained):
            raise ValueError("pretrained_part = 'encoder' needs pretrained, and an [autoencoder] table")
        if self.robust and self.robust.anchor is not None and not (self.pretrained and self.pretrained_part == "all"):
            raise ValueError("robust.anchor holds the agent to a pretrained one; give pretrained, or remove it")
        if self.priorities and self.priorities.beta and self.priorities.beta.highest > 1:
            raise ValueError("priorities.beta corrects in full at 1; keep it between 0 and 1")
        if self.exploration.highest > 1:
            raise ValueError("exploration is the chance of a random action; keep it between 0 and 1")
        return self

    @property
    def task(self) -> Task:
        return Task(env=self.env, args=self.env_args, atari=self.atari)

    @property
    def method(self) -> str:
        if self.robust is None:
            return "dqn"
        return "dqn-adv" if self.robust.solver == "none" else f"sa-dqn-{self.robust.solver}"

    @property
    def final_eps_step(self) -> int:
        return self.robust.eps.end_step if self.robust else 0

    def exploration_at(self, step: int) -> float:
        """With `exploration_fades`, it falls from the schedule's end to zero at the run's."""
        chance, settled = self.exploration.at(step), self.exploration.end_step
        if self.exploration_fades and step > settled:
            return chance * max(0, self.steps - step) / max(1, self.steps - settled)
        return chance

    def importance_at(self, step: int) -> float:
        """The exponent of prioritised replay's importance weights."""
        if self.priorities and self.priorities.beta:
            return self.priorities.beta.at(step)
        learning_steps = max(0, self.steps - self.warmup_steps)
        return Schedule(start=0.4, end=1.0, start_step=self.warmup_steps, steps=learning_steps).at(step)
