"""A suite: tasks with their scales and eps, attacks, and budgets."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, model_validator

from robench.errors import InputError, unknown
from robench.specs import names, versions
from robench.specs.base import (
    FORMAT_VERSION,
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
from robench.specs.facts import TaskFacts, declared
from robench.specs.task import ATARI, RESET_FIRST, NamedParts, Scale, Task, Termination
from robench.storage import files

MAX_EPISODES = 10_000
MAX_EPS_VALUES = 50
MAX_ATTACKS, MAX_TASKS, MAX_BUDGETS = 100, 1000, 100
SEARCHING_BUDGETS = ("quick", "standard", "full")
DEFAULT_SUITE = "mujoco-linf"
POISON_SUITE = "mujoco-poison"
FOR_SMOOTHING = "noisy"  # the name of a zoo agent
DEFAULT_TIMEOUT = 7200.0  # seconds for one job
Norm = Literal["linf", "l2"]


def _rising(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] >= span[1]:
        raise ValueError("give a random policy's return, and then a higher one for reference")
    return span


Span = Annotated[tuple[float, float], AfterValidator(_rising)]


Names = Annotated[tuple[str, ...], Field(max_length=MAX_ATTACKS)]


class SarsaBudget(Spec):
    """How Robust SARSA is prepared: one critic for each pair of `boxes` and `weights`, then trials to pick one."""

    steps: Annotated[int, Field(ge=100, le=10**7)]
    updates: Annotated[int, Field(ge=1, le=10**7)]
    boxes: Annotated[tuple[Weight, ...], Field(min_length=1, max_length=16)]
    weights: Annotated[tuple[Weight, ...], Field(min_length=1, max_length=16)]
    action_ratios: Annotated[tuple[Fraction, ...], Field(min_length=1, max_length=32)]
    trials: Annotated[int, Field(ge=1, le=100)]
    seed: Seed = 0


class BatteryBudget(Spec):
    """Simulator steps at each eps: those that the `learners` share, and those of each episode's look-ahead."""

    steps: Annotated[int, Field(ge=1000, le=10**9)] = 100_000
    learners: Annotated[tuple[Literal["director", "learned"], ...], Field(min_length=1, max_length=2)] = ("director",)
    lookahead_steps: Annotated[int, Field(ge=100, le=10**8)] = 5000
    seed: Seed = 0


class SearchBudget(Spec):
    """The simulator steps of `search` for each episode. With 0, a suite's budget leaves the search out."""

    steps: Annotated[int, Field(ge=0, le=10**7)] = 12_000
    seed: Seed = 0


class Budget(Spec):
    """How much work a run does. `more_attacks` join the suite's own, and all the work of `includes` is done too."""

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)]
    certified_states: Annotated[int, Field(ge=1, le=100_000)]
    sarsa: SarsaBudget
    battery: BatteryBudget = BatteryBudget()
    search: SearchBudget = SearchBudget()
    pgd_steps: Annotated[int, Field(ge=1, le=10_000)] = 20
    search_nodes: Annotated[int, Field(ge=0, le=10**7)] = 10_000  # for each certified return
    more_attacks: Names = ()
    includes: "Budget | None" = None


class RewardFloor(Spec):
    """By a task's rules: the least reward of one `step`, and the most that a whole episode's `losses` cost."""

    step: float
    losses: Weight | None = None

    def least_to_come(self, lost: float, steps_left: float) -> float:
        """Bound the return of the rest of an episode whose negative rewards so far have the size `lost`."""
        by_steps = self.step * (steps_left if self.step < 0 else 1)
        return by_steps if self.losses is None else max(by_steps, lost - self.losses)


class Published(Spec):
    """What a paper reports for an agent or a method: its clean return, and its worst case at `eps`."""

    clean: float | None = None
    worst: float | None = None
    eps: Eps | None = None  # by default the task's
    source: Annotated[str, Field(max_length=300)] = ""


class TaskLine(Spec):
    """A task in a suite, with the facts that the user declares of it."""

    env: str
    args: dict[str, Any] = {}
    step_seconds: Positive | None = None
    termination: Termination | None = None

    @property
    def task(self) -> Task:
        return Task(env=self.env, args=self.args)

    def covers(self, task: Task) -> bool:
        """Whether `task` is this one, whatever the agent's wrappers or preprocessing add to it."""
        args = {key: value for key, value in task.args.items() if key in self.args or key not in (ATARI, RESET_FIRST)}
        return (self.env, self.args) == (task.env, args)


_DECLARABLE = TaskLine.model_fields.keys() & TaskFacts.model_fields.keys()


class SuiteTask(TaskLine):
    """A task as a suite lists it; `eps` is what the suite's multiples multiply.

    The overall rank counts the first return of `span`, a random policy's, as 0, and the second as 1. `published`
    holds figures by the name of an agent, or else of a method.
    """

    eps: Eps
    scale: Scale
    floor: RewardFloor | None = None
    span: Span | None = None
    published: Annotated[dict[str, Published], Field(max_length=MAX_TASKS)] = {}


class Suite(Spec):
    """`default_eps` serves tasks for which neither the suite nor the agent's card gives an eps.

    With `breaking`, a run that searches this grid adds eps to it, until it knows where each agent breaks.
    `zoo` holds patterns of the zoo's agents that it plays by default. `unscaled_tasks` holds those of the file's
    `tasks` that only declare facts.
    """

    format_version: int = FORMAT_VERSION
    name: str
    description: str = ""
    kind: Literal["observation"] = "observation"
    norm: Norm = "linf"
    attacks: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_ATTACKS)]
    discrete_attacks: Names = ()
    bounds: Annotated[tuple[str, ...], Field(min_length=1, max_length=16)] = ("ibp", "crown")
    eps_multiples: Annotated[tuple[Weight, ...], Field(min_length=1, max_length=MAX_EPS_VALUES)] = (0, 0.5, 1, 2)
    default_eps: Positive = 0.1
    breaking: bool = False
    tasks: Annotated[tuple[SuiteTask, ...], Field(max_length=MAX_TASKS)] = ()
    unscaled_tasks: Annotated[tuple[TaskLine, ...], Field(max_length=MAX_TASKS)] = ()
    budgets: Annotated[dict[str, Budget], Field(max_length=MAX_BUDGETS)]
    zoo: Names = ()
    sensors: NamedParts = {}
    motors: NamedParts = {}

    @model_validator(mode="after")
    def _tasks_differ(self) -> "Suite":
        for index, line in enumerate(self.lines):
            if any(line.covers(other.task) for other in self.lines[:index]):
                raise ValueError(f"the task {line.env} is listed twice; keep one")
        return self

    @property
    def lines(self) -> tuple[TaskLine, ...]:
        return (*self.tasks, *self.unscaled_tasks)

    def declared_facts(self, task: Task) -> TaskFacts:
        """Give what the line for `task` declares. Other arguments may change such facts, so that line must be exact."""
        line = next((line for line in self.lines if line.covers(task)), None)
        stated = line.model_dump(include=_DECLARABLE, exclude_none=True) if line else {}
        facts = {name: declared(value, f"the suite {self.name}") for name, value in stated.items()}
        return TaskFacts.model_validate(facts)

    def find(self, task: Task) -> SuiteTask | None:
        """The entry for `task`, if the suite lists it."""
        return next((entry for entry in self.tasks if entry.covers(task)), None)

    def plays(self, agent: str) -> bool:
        """Whether a zoo agent is one of its own. Without `zoo`, those are all that are not meant for other work."""
        if self.zoo:
            return any(fnmatchcase(agent, pattern) for pattern in self.zoo)
        return not any(fnmatchcase(agent, pattern) for pattern in _claimed())

    def budget(self, name: str) -> Budget:
        """The budget called `name`. `search` joins the usual ones, and `full` includes `standard`."""
        if name not in self.budgets:
            raise unknown("budget", name, self.budgets)
        budget = self.budgets[name]
        included = self.budget("standard") if name == "full" and "standard" in self.budgets else None
        attacks = [*budget.more_attacks, *(included.more_attacks if included else ())]
        attacks = [attack for attack in dict.fromkeys(attacks) if attack != "search"]
        if budget.search.steps and (name in SEARCHING_BUDGETS or "search" in budget.more_attacks):
            attacks.append("search")
        return budget.model_copy(update={"more_attacks": tuple(attacks), "includes": included})


S = TypeVar("S", bound=Suite)


def builtin_suites() -> dict[str, Path]:
    """The suites that ship with robench, by name."""
    return {path.stem: path for path in sorted(files.data_folder("threat_models").glob("*.toml"))}


def find_listed(task: Task) -> SuiteTask | None:
    """`task` as a built-in linf suite lists it. Another version with the same inputs gets its eps and scale alone."""
    entries = [listed for suite in _linf_suites() for listed in suite.tasks]
    if exact := next((listed for listed in entries if listed.covers(task)), None):
        return exact
    for listed in entries:
        if scale := versions.carried_over(listed.scale, listed.task, task):
            return SuiteTask(env=task.env, args=task.args, eps=listed.eps, scale=scale)
    return None


@cache
def _linf_suites() -> list[Suite]:
    return [load_suite(name) for name in builtin_suites() if name.endswith("-linf")]


@cache
def _claimed() -> list[str]:
    """The zoo's agent for policy smoothing, and those that a built-in suite names."""
    return [FOR_SMOOTHING, *(pattern for name in builtin_suites() for pattern in read_suite(name)[0].get("zoo", ()))]


def read_suite(name: files.StrPath) -> tuple[dict[str, Any], Path]:
    """The content and the file of a built-in suite by name, or of a suite file."""
    builtin = builtin_suites()
    path = builtin.get(str(name), Path(name))
    if not path.is_file():
        raise InputError(f"unknown suite {str(name)!r}; give a TOML file or one of: {', '.join(builtin)}")
    content = read_toml(path)
    if str(name) not in builtin:
        _refuse_mistyped_tables(content, path)
    return {"name": path.stem} | content, path


@cache
def _table_names(builtin: str, kind: str) -> tuple[str, ...]:
    content, _ = read_suite(builtin)
    return tuple(content.get(kind, ()))


def _refuse_mistyped_tables(content: dict[str, Any], path: Path) -> None:
    """Refuse a table that was meant to change a built-in one, and under its name would be left unused."""
    builtin = POISON_SUITE if "agents" in content else DEFAULT_SUITE
    played = content.get("attacks")
    for kind in ("budgets", "poisons"):
        tables = content.get(kind)
        for name in tables if isinstance(tables, dict) else ():
            if kind == "poisons" and isinstance(played, list) and name in played:
                continue
            if known := names.meant(name, _table_names(builtin, kind)):
                raise InputError(
                    f"{path}: [{kind}.{name}] would leave {known!r} as it is; write [{kind}.{known}], or give your "
                    "own a name that differs more"
                )


def load_suite(name: files.StrPath) -> Suite:
    """An observation suite. Budgets that it leaves out are the default suite's, and scales those of built-in ones.

    Beside `search`, only `full` adds attacks to those that the file names, unless it says otherwise. A budget of any
    name searches if the file gives it a `search` table.
    """
    content, path = read_suite(name)
    if content.get("kind") == "poison":
        raise InputError(f"{name}: a poison suite trains its own agents, and serves only `robench run`; choose another")
    if content.get("kind") == "faults":
        raise InputError(f"{name}: holds faults, and this needs a suite of observation attacks; choose another")
    suite = suite_from(Suite, content, path, {})
    searching = {
        name: budget.model_copy(update={"more_attacks": (*budget.more_attacks, "search")})
        for name, budget in suite.budgets.items()
        if name not in SEARCHING_BUDGETS and "search" in content.get("budgets", {}).get(name, {})
    }
    return suite.model_copy(update={"budgets": suite.budgets | searching})


def suite_from(model: type[S], content: dict[str, Any], path: Path, own_budgets: dict[str, Any]) -> S:
    """The file's budgets are laid over `own_budgets`, and those over the default suite's."""
    budgets = overlay(read_suite(DEFAULT_SUITE)[0]["budgets"], own_budgets)
    budgets["standard"]["more_attacks"] = []
    if isinstance(content.get("budgets"), dict):
        budgets = dict.fromkeys(content["budgets"], budgets["standard"]) | budgets
    if isinstance(tasks := content.get("tasks"), list):
        lines = list(map(_completed, tasks))
        content["tasks"] = [line for line in lines if not _only_declares(line)]
        content["unscaled_tasks"] = [
            validate(TaskLine, line, f"{path}, the task {line.get('env')}") for line in lines if _only_declares(line)
        ]
    return validate(model, overlay({"budgets": budgets}, content), path)


def _only_declares(line: Any) -> bool:
    return isinstance(line, dict) and bool(line.keys() & _DECLARABLE) and line.keys() <= TaskLine.model_fields.keys()


def _completed(task: Any) -> Any:
    if not isinstance(task, dict) or "scale" in task or not isinstance(args := task.get("args", {}), dict):
        return task
    listed = find_listed(Task(env=str(task.get("env")), args=args))
    return listed.model_dump(include={"eps", "scale", "floor", "span"}) | task if listed else task
