"""A poison suite: recipes that are trained while a fraction eps of each batch's rewards is corrupted."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from robench.errors import InputError, unknown
from robench.specs.base import FORMAT_VERSION, Spec, overlay, validate
from robench.specs.recipe import RolloutSize
from robench.specs.suite import MAX_EPISODES, MAX_EPS_VALUES, Span, read_suite
from robench.specs.trpo import Minority, Poison, TRPORecipe
from robench.storage import files

KEYS_SET_BY_THE_SUITE = {"env", "seed", "steps", "batch_size", "poison", "pretrained"}
RESERVED_NAMES = {"none", "worst"}  # rows with a meaning of their own in tables
MAX_ENTRIES = 100  # tasks, agents, poisons or budgets
MAX_RUNS = 10_000
MAX_ROWS = 10_000_000  # of episodes.csv, and of learning_curves.csv
Names = Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_ENTRIES)]


class PoisonBudget(Spec):
    """Each run trains on `batches` of `batch_size` steps, and its last policy plays `episodes`.

    `envs` and `agents` choose a part of the suite; without them all of it is run.
    """

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)]
    train_seeds: Annotated[int, Field(ge=1, le=100)]
    batches: Annotated[int, Field(ge=1, le=100_000)]
    batch_size: RolloutSize
    fractions: Annotated[tuple[Minority, ...], Field(min_length=1, max_length=MAX_EPS_VALUES)]
    envs: Names | None = None
    agents: Names | None = None

    @model_validator(mode="after")
    def _poisons_a_step(self) -> "PoisonBudget":
        if small := [fraction for fraction in self.fractions if fraction and not round(fraction * self.batch_size)]:
            raise ValueError(f"a fraction of {small[0]:g} is no step of a batch of {self.batch_size}; raise it")
        return self

    def check_size(self, tasks: int, agents: int, poisons: int) -> None:
        """Refuse a grid with too many training runs, or whose tables would not fit in memory."""
        poisoned_fractions = len(set(self.fractions) - {0})
        runs = tasks * agents * self.train_seeds * (1 + poisons * poisoned_fractions)
        if runs > MAX_RUNS:
            raise InputError(
                f"this would take {runs:,} training runs, and the limit is {MAX_RUNS:,}; "
                "choose fewer tasks, agents, poisons, fractions or train_seeds"
            )
        if (rows := runs * max(self.batches, self.episodes)) > MAX_ROWS:
            raise InputError(
                f"a table would have {rows:,} rows, and the limit is {MAX_ROWS:,}; "
                "lower batches, episodes or train_seeds"
            )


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
    agents: Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=MAX_ENTRIES)]
    poisons: Annotated[dict[str, Poison], Field(max_length=MAX_ENTRIES)]
    attacks: Names
    tasks: Annotated[tuple[PoisonTask, ...], Field(min_length=1, max_length=MAX_ENTRIES)]
    budgets: Annotated[dict[str, PoisonBudget], Field(max_length=MAX_ENTRIES)]

    @model_validator(mode="after")
    def _consistent(self) -> "PoisonSuite":
        if taken := self.poisons.keys() & RESERVED_NAMES:
            raise ValueError(f"the tables use the name {taken.pop()!r} themselves; rename that poison")
        if marked := [name for name in self.poisons if "@" in name or name.startswith("standard/")]:
            raise ValueError(f"@ and standard/ mark attacks of other runs and budgets; rename the poison {marked[0]!r}")
        for settings in (self.settings, *self.agents.values(), *(task.settings for task in self.tasks)):
            if fixed := settings.keys() & KEYS_SET_BY_THE_SUITE:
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
    """Only a poison suite has `agents`, so one whose `kind` is missing or misspelt is told so when it is loaded."""
    content, _ = read_suite(name)
    return content.get("kind") == "poison" or "agents" in content


def load_poison_suite(name: files.StrPath) -> PoisonSuite:
    """Whatever a file leaves out of its poisons and budgets is the built-in suite's."""
    content, path = read_suite(name)
    builtin, _ = read_suite("mujoco-poison")
    budgets = {  # without the built-in suite's own tasks and agents
        budget: {key: value for key, value in settings.items() if key not in ("envs", "agents")}
        for budget, settings in builtin["budgets"].items()
    }
    defaults = {"poisons": builtin["poisons"], "attacks": builtin["attacks"], "budgets": budgets}
    return validate(PoisonSuite, overlay(defaults, content), path)
