"""The recipe of the PPO trainer, and of the robust parts that can be added to it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from robench.plugins import is_reference
from robench.specs.base import Fraction, Positive, Spec, Weight
from robench.specs.recipe import (
    MAX_INPUTS,
    EnvCount,
    Iterations,
    Period,
    Recipe,
    RolloutSize,
    Schedule,
    StepNumber,
    Widths,
)

Clip = Annotated[float, Field(gt=0, lt=1)]


def _names_a_class(text: str) -> str:
    if not is_reference(text):
        raise ValueError(f"{text!r} names no class; write it as package.module:Class")
    return text


class OwnPart(Spec):
    """A class of the user's, as `package.module:Class`, and the keyword arguments that it is made with."""

    name: Annotated[str, AfterValidator(_names_a_class)]
    args: dict[str, Any] = {}


class StateAdversarial(Spec):
    """SA-PPO's regulariser (Zhang, Chen et al., NeurIPS 2020), which keeps the action steady within eps."""

    solver: Literal["convex", "sgld"] = "convex"
    kappa: Weight = 0.1
    sgld_steps: Iterations = 10


class Radial(Spec):
    """RADIAL (Oikarinen et al., NeurIPS 2021). `share` of the objective is its worst case within eps.

    The authors' code weighs that worst case by the `raw` advantages, and the rest by the standardised ones.
    """

    share: Fraction = 0.5
    advantages: Literal["raw", "standardised"] = "raw"


class Atla(Spec):
    """ATLA's adversary (Zhang et al., ICLR 2021). It learns by PPO, with these settings and otherwise the agent's."""

    lr: Positive = 3e-3
    value_lr: Positive = 3e-5
    entropy: Weight = 0.0
    clip: Clip = 0.2


class Drift(Spec):
    """An adversary that pushes the action in a random direction, and keeps that for `hold` steps on average."""

    hold: Iterations = 12


class Rehearsal(Drift):
    """`drift`, with episodes that begin where the search has led the agent, and with its pushes replayed."""

    every: Period = 32_768  # the steps of training between two sweeps of the search
    width: Annotated[int, Field(ge=3, le=256)] = 24  # a sweep's branches
    depth: Annotated[int, Field(ge=1, le=10_000)] = 500  # the most steps of each
    share: Fraction = 0.85  # of the episodes; the others begin at a reset
    length: Period = 160  # the steps for which an episode goes on after the replayed pushes, or after its reset


class Robust(Spec):
    """Regularisers follow the schedule `eps`. An adversary has its final value from the start.

    With `units = "task"`, eps multiplies `scale`, or else the suite's scale. With "agent" it multiplies the running
    standard deviation of each input, as in the papers.

    Training counts no step's reward above `reward_cap`, so that the agent spends on safety what more speed would cost.
    `excess_cost` times what lies above the cap is even taken off, so that it slows down.
    With `pessimism`, advantages below 0 weigh 1 + pessimism and the others 1 - pessimism, for the critic too.
    """

    eps: Schedule
    units: Literal["task", "agent"] = "task"
    scale: Annotated[tuple[Weight, ...], Field(min_length=1, max_length=MAX_INPUTS)] | None = None
    sa: StateAdversarial | None = None
    radial: Radial | None = None
    regulariser: OwnPart | None = None
    atla: Atla | None = None
    drift: Drift | None = None
    rehearsal: Rehearsal | None = None
    adversary: OwnPart | None = None
    reward_cap: float | None = None
    excess_cost: Weight = 0.0
    pessimism: Clip | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Robust":
        if not self.part_names:
            raise ValueError(
                "nothing robust is chosen; add sa, radial, regulariser, atla, drift, rehearsal or adversary"
            )
        perturbing = [name for name in ("atla", "drift", "rehearsal", "adversary") if getattr(self, name)]
        if len(perturbing) > 1:
            raise ValueError(f"{' and '.join(perturbing[:2])} would both perturb the observations; remove one")
        if self.scale and self.units == "agent":
            raise ValueError("scale belongs to units = 'task'; remove one of them")
        if self.scale and not any(self.scale):
            raise ValueError("scale is zero everywhere, so nothing would be perturbed; correct or remove it")
        return self

    @property
    def part_names(self) -> list[str]:
        own = [part.name.partition(":")[2] for part in (self.adversary, self.regulariser) if part]
        named = {
            "atla": self.atla,
            "drift": self.drift,
            "rehearsal": self.rehearsal,
            "sa": self.sa,
            "radial": self.radial,
        }
        named_aims = {"capped": self.reward_cap, "pessimistic": self.pessimism}
        return [name for name, part in (named | named_aims).items() if part is not None] + own


class PPORecipe(Recipe):
    """The defaults are those of the SA-MDP paper's PPO on Hopper, but for `envs`, which is 1 there."""

    hidden: Widths = (64, 64)
    lstm: bool = False  # then `hidden` is the size of a linear embedding, and that of the LSTM
    memory_steps: Iterations = 100  # how far back an LSTM's gradients reach
    log_std: Annotated[float, Field(ge=-10, le=5)] = 0.0
    final_log_std: Annotated[float, Field(ge=-10, le=5)] | None = None  # a ceiling moves from `log_std` to this
    batch_size: RolloutSize = 2048
    envs: EnvCount = 8
    epochs: Iterations = 10
    minibatches: Iterations = 32
    clip: Clip = 0.2
    entropy: Weight = 0.0
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    lr: Positive = 3e-4
    value_lr: Positive = 2.5e-4
    final_lr_fraction: Fraction = 0.0
    adam_eps: Positive = 1e-5
    critic_warmup: StepNumber | None = None  # the first steps, which only the critic learns from
    robust: Robust | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "PPORecipe":
        if self.minibatches > self.batch_size:
            raise ValueError("there are more minibatches than steps in a batch; lower minibatches")
        if (self.critic_warmup or 0) >= self.steps:
            raise ValueError("the run ends within critic_warmup, so the actor would learn nothing; raise steps")
        if self.lstm and len(self.hidden) != 2:
            raise ValueError("with lstm, hidden needs two sizes: the embedding's and the LSTM's")
        robust = self.robust
        if self.lstm and robust and (robust.radial or (robust.sa and robust.sa.solver == "convex")):
            raise ValueError("radial and the convex solver cannot bound an LSTM; use robust.sa.solver = 'sgld'")
        return self

    @property
    def method(self) -> str:
        if self.trainer != "ppo":  # a user's subclass
            return self.trainer
        parts = self.robust.part_names if self.robust else ["ppo"]
        name = "sa-ppo" if parts == ["sa"] else "-".join(parts)
        return f"{name}-lstm" if self.lstm else name

    @property
    def final_eps_step(self) -> int:
        return self.robust.eps.end_step if self.robust else 0
