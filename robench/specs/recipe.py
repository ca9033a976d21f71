"""Training recipes: the settings that every trainer shares."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from robench.specs.base import FORMAT_VERSION, Eps, Seed, Spec
from robench.specs.task import Task
from robench.storage import files

RECIPE = "recipe.toml"
MAX_STEPS = 10**10
MAX_INPUTS = 1_000_000  # entries of a list that has one for each input

StepNumber = Annotated[int, Field(ge=0, le=MAX_STEPS)]
Period = Annotated[int, Field(ge=1, le=MAX_STEPS)]
Iterations = Annotated[int, Field(ge=1, le=1000)]  # of a solver or an attack, within one update
UpdateCount = Annotated[int, Field(ge=1, le=100_000)]
BatchSize = Annotated[int, Field(ge=1, le=65_536)]
RolloutSize = Annotated[int, Field(ge=16, le=10**6)]  # the steps of an on-policy batch
BufferSize = Annotated[int, Field(ge=1000, le=10**8)]
EnvCount = Annotated[int, Field(ge=1, le=256)]
ReturnLength = Annotated[int, Field(ge=1, le=100)]
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(min_length=1, max_length=16)]


def builtin_recipes() -> dict[str, Path]:
    """The recipes that ship with robench, by `<env>/<name>`: each zoo agent's, and the published settings."""
    zoo = {path.parent: path for path in files.data_folder("agents").glob(f"*/*/{RECIPE}")}
    published = {path.with_suffix(""): path for path in files.data_folder("recipes").glob("*/*.toml")}
    return dict(sorted((f"{name.parent.name}/{name.name}", path) for name, path in (zoo | published).items()))


class Schedule(Spec):
    """`start` until `start_step`, then a curve that reaches `end` after `steps` more.

    `smooth` rises as a fourth power over the first quarter and then straight on; `exponential` begins steeply.
    """

    start: Eps = 0.0
    end: Eps
    start_step: StepNumber = 0
    steps: StepNumber = 0
    shape: Literal["linear", "smooth", "exponential"] = "linear"

    @property
    def end_step(self) -> int:
        return self.start_step + self.steps

    def at(self, step: int) -> float:
        if step >= self.end_step:
            return self.end
        if step <= self.start_step:
            return self.start
        done = (step - self.start_step) / self.steps
        if self.shape == "smooth":  # the two pieces meet with the same value and slope
            done = ((4 * done) ** 4 if done < 0.25 else 16 * done - 3) / 13
        elif self.shape == "exponential":
            done = math.expm1(-5 * done) / math.expm1(-5)
        return self.start + (self.end - self.start) * done

    def falling(self) -> "Schedule":
        """The same timing and shape, from 1 down to 0."""
        return self.model_copy(update={"start": 1.0, "end": 0.0})

    @property
    def highest(self) -> float:
        return max(self.start, self.end)


class Recipe(Spec):
    """What every trainer needs. `pretrained` is a zoo name, or a path from the recipe's folder."""

    format_version: int = FORMAT_VERSION
    trainer: str
    name: str | None = None
    env: str
    env_args: dict[str, Any] = {}
    training_env_args: dict[str, Any] = {}
    seed: Seed = 0
    steps: Period = 1_000_000
    pretrained: str | None = None
    eval_every: Period = 10_000
    eval_episodes: Annotated[int, Field(ge=1, le=1000)] = 10
    card_episodes: Annotated[int, Field(ge=1, le=1000)] = 50
    checkpoint_every: Period = 50_000
    keep_best_from: StepNumber | None = None

    @model_validator(mode="after")
    def _reaches_final_eps(self) -> "Recipe":
        if self.final_eps_step > self.steps:
            raise ValueError(
                f"eps reaches its final value at step {self.final_eps_step}, after the run's {self.steps} steps; "
                "raise steps, or lower robust.eps.start_step and robust.eps.steps"
            )
        return self

    def rate_factor(self, step: int, final: float) -> float:
        """What multiplies the learning rates at `step`: it falls linearly from 1 to `final` over the run."""
        return 1 - (1 - final) * min(1, step / self.steps)

    @property
    def task(self) -> Task:
        return Task(env=self.env, args=self.env_args)

    @property
    def training_task(self) -> Task:
        """The task that steps are collected in. Evaluation and the card keep to `task`."""
        return self.task.model_copy(update={"args": self.env_args | self.training_env_args})

    @property
    def method(self) -> str:
        """How the agent is trained, as the leaderboard names it."""
        return self.trainer

    @property
    def final_eps_step(self) -> int:
        """The step at which a robust run's eps has reached its final value."""
        return 0

    @property
    def selectable_from(self) -> int:
        """The first step whose weights may be kept as the agent. The last step's always may."""
        return max(self.final_eps_step, min(self.keep_best_from or 0, self.steps))
