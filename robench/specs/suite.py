"""A suite: tasks with their scales and eps, attacks, and budgets."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from robench import files
from robench.errors import InputError, unknown
from robench.specs.base import (
    FORMAT_VERSION,
    Count,
    Eps,
    Fraction,
    Positive,
    Seed,
    Spec,
    Weight,
    overlay,
    read_toml,
    validate,
)
from robench.specs.task import Scale, Task

MAX_EPISODES = 10_000
MAX_EPS_VALUES = 50
DEFAULT_SUITE = "mujoco-linf"


class SarsaBudget(Spec):
    """How Robust SARSA is prepared: one critic per pair of `boxes` and `weights`, then a search."""

    steps: Annotated[int, Field(ge=100, le=10**7)]
    updates: Count
    boxes: Annotated[tuple[Weight, ...], Field(min_length=1)]
    weights: Annotated[tuple[Weight, ...], Field(min_length=1)]
    action_ratios: Annotated[tuple[Fraction, ...], Field(min_length=1)]
    trials: Count
    seed: Seed = 0


class Budget(Spec):
    """How much work a run does."""

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)]
    certified_states: Annotated[int, Field(ge=1, le=100_000)]
    sarsa: SarsaBudget


class SuiteTask(Spec):
    """A task as a suite lists it; `eps` is what the suite's multiples multiply."""

    env: str
    args: dict[str, Any] = {}
    eps: Eps
    scale: Scale

    def covers(self, task: Task) -> bool:
        """Whether `task` is this one, whatever the agent's wrappers add to it."""
        return (self.env, self.args) == (task.env, task.args)


class Suite(Spec):
    """`default_eps` serves tasks for which neither the suite nor the agent's card gives an eps."""

    format_version: int = FORMAT_VERSION
    name: str
    description: str = ""
    kind: Literal["observation"] = "observation"
    norm: Literal["linf"] = "linf"
    attacks: Annotated[tuple[str, ...], Field(min_length=1)]
    discrete_attacks: tuple[str, ...] = ()
    bounds: Annotated[tuple[str, ...], Field(min_length=1)] = ("ibp", "crown")
    eps_multiples: Annotated[tuple[Weight, ...], Field(min_length=1, max_length=MAX_EPS_VALUES)] = (0, 0.5, 1, 2)
    default_eps: Positive = 0.1
    tasks: tuple[SuiteTask, ...] = ()
    budgets: dict[str, Budget]

    @model_validator(mode="after")
    def _tasks_differ(self) -> "Suite":
        for index, task in enumerate(self.tasks):
            if any((task.env, task.args) == (other.env, other.args) for other in self.tasks[:index]):
                raise ValueError(f"the task {task.env} is listed twice; keep one")
        return self

    def find(self, task: Task) -> SuiteTask | None:
        """The entry for `task`, if the suite lists it."""
        return next((entry for entry in self.tasks if entry.covers(task)), None)

    def budget(self, name: str) -> Budget:
        """The budget called `name`."""
        if name not in self.budgets:
            raise unknown("budget", name, self.budgets)
        return self.budgets[name]


def builtin_suites() -> dict[str, Path]:
    """The suites that ship with robench, by name."""
    return {path.stem: path for path in sorted(files.data_folder("threat_models").glob("*.toml"))}


def load_suite(name: files.StrPath) -> Suite:
    """A built-in suite by name, or a suite file. Budgets that a file leaves out are the default suite's."""
    builtin = builtin_suites()
    path = builtin.get(str(name), Path(name))
    if not path.is_file():
        raise InputError(f"unknown suite {str(name)!r}; give a TOML file or one of: {', '.join(builtin)}")
    content = read_toml(path)
    budgets = read_toml(builtin[DEFAULT_SUITE])["budgets"]
    if isinstance(content.get("budgets"), dict):
        budgets = dict.fromkeys(content["budgets"], budgets["standard"]) | budgets
    return validate(Suite, overlay({"name": path.stem, "budgets": budgets}, content), path)
