"""A poison suite: recipes that are trained while a fraction eps of each batch's rewards is corrupted."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from robench.errors import InputError, unknown
from robench.specs.base import FORMAT_VERSION, Count, Spec, overlay, validate
from robench.specs.suite import MAX_EPISODES, MAX_EPS_VALUES, Span, read_suite
from robench.specs.trpo import Minority, Poison, TRPORecipe
from robench.storage import files

SUITES_OWN = {"env", "seed", "steps", "batch_size", "poison", "pretrained"}
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class PoisonBudget(Spec):
    """Each run trains on `batches` of `batch_size` steps, and its last policy plays `episodes`.

    `envs` and `agents` choose a part of the suite; without them all of it is run.
    """

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)]
    train_seeds: Annotated[int, Field(ge=1, le=100)]
    batches: Annotated[int, Field(ge=1, le=100_000)]
    batch_size: Count
    fractions: Annotated[tuple[Minority, ...], Field(min_length=1, max_length=MAX_EPS_VALUES)]
    envs: Names | None = None
    agents: Names | None = None

    @model_validator(mode="after")
    def _poisons_a_step(self) -> "PoisonBudget":
        if small := [fraction for fraction in self.fractions if fraction and not round(fraction * self.batch_size)]:
            raise ValueError(f"a fraction of {small[0]:g} is no step of a batch of {self.batch_size}; raise it")
        return self


class PoisonTask(Spec):
    """`settings` are recipe keys for every agent on this task."""

    env: str
    settings: dict[str, Any] = {}
    span: Span | None = None


class PoisonSuite(Spec):
    """`agents` holds each one's recipe keys. With `informed`, a filter assumes the true fraction if that is higher.

    `poisons` names the kinds of poison, of which `attacks` are run unless others are asked for.
    """

    format_version: int = FORMAT_VERSION
    name: str
    description: str = ""
    kind: Literal["poison"]
    informed: bool = False
    stochastic: bool = False  # whether the last policy's actions are sampled, as they were in training
    settings: dict[str, Any] = {}
    agents: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]
    poisons: dict[str, Poison]
    attacks: Names
    tasks: Annotated[tuple[PoisonTask, ...], Field(min_length=1)]
    budgets: dict[str, PoisonBudget]

    @model_validator(mode="after")
    def _consistent(self) -> "PoisonSuite":
        if taken := self.poisons.keys() & {"none", "worst"}:
            raise ValueError(f"the tables use the name {taken.pop()!r} themselves; rename that poison")
        for settings in (self.settings, *self.agents.values(), *(task.settings for task in self.tasks)):
            if fixed := settings.keys() & SUITES_OWN:
                raise ValueError(f"the suite and its budget decide the recipe key {fixed.pop()!r}; remove it")
        return self

    def budget(self, name: str) -> PoisonBudget:
        if name not in self.budgets:
            raise unknown("budget", name, self.budgets)
        return self.budgets[name]

    def recipe(self, task: PoisonTask, agent: str, budget: PoisonBudget) -> TRPORecipe:
        """The agent's recipe on clean batches."""
        if agent not in self.agents:
            raise InputError(f"{self.name} trains its own agents: {unknown('agent', agent, self.agents)}")
        sizes = {"batch_size": budget.batch_size, "steps": budget.batches * budget.batch_size}
        content = overlay(overlay(self.settings, task.settings), self.agents[agent])
        return validate(TRPORecipe, content | sizes | {"trainer": "trpo", "env": task.env}, f"{self.name}, {agent}")


def is_poison(name: files.StrPath) -> bool:
    return read_suite(name)[0].get("kind") == "poison"


def load_poison_suite(name: files.StrPath) -> PoisonSuite:
    """Whatever a file leaves out of its poisons and budgets is the built-in suite's, less its choice of a part."""
    (content, path), (builtin, _) = read_suite(name), read_suite("mujoco-poison")
    budgets = {
        key: {k: v for k, v in b.items() if k not in ("envs", "agents")} for key, b in builtin["budgets"].items()
    }
    defaults = {"poisons": builtin["poisons"], "attacks": builtin["attacks"], "budgets": budgets}
    return validate(PoisonSuite, overlay(defaults, content), path)
