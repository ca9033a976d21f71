"""From what a user asked for to the plans and settings of a run. All bad input is refused here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import nn

from robench import attacks as registry
from robench import envs, importers, plugins, runner, zoo
from robench.attacks import Attack
from robench.bounds import check_method
from robench.errors import InputError, RobenchError, RunError
from robench.importers import AgentLike, Context, EnvLike, StatisticsLike
from robench.progress import warn
from robench.runner import Plan, Workspace, threat_settings
from robench.runner.fault_settings import with_faults
from robench.runner.threat_settings import check_suite
from robench.specs.base import parse_eps, validate
from robench.specs.card import zoo_folders
from robench.specs.faults import FAULT_SUITE, FaultSuite, load_either
from robench.specs.manifest import RunSettings
from robench.specs.suite import MAX_EPS_VALUES, Budget, Suite
from robench.specs.task import Task
from robench.storage.files import StrPath
from robench.threats.faults import FAULTS, Fault

AttackLike = str | type[Attack] | type[Fault]
Files = StrPath | Sequence[StrPath] | None
Statistics = StatisticsLike | Sequence[StatisticsLike] | None


def many(value: Any) -> list[Any]:
    """One value or several, as a list."""
    if value is None:
        return []
    several = hasattr(type(value), "__len__") and not isinstance(value, str | nn.Module | type)
    return list(value) if several else [value]


def open_suite(name: StrPath) -> Suite:
    suite = load_either(name)
    try:
        for attack in (
            *suite.attacks,
            *suite.discrete_attacks,
            *(a for b in suite.budgets.values() for a in b.more_attacks),
        ):
            registry.find(attack)
        for method in suite.bounds:
            check_method(method)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    check_suite(suite, name)
    return suite


def protocol_of(
    suite: Suite,
    budget: str,
    episodes: int | None,
    seed: int,
    stochastic: bool,
    bounds: Sequence[str] = (),
    own_critics: bool = False,
    units: str = "task",
) -> RunSettings:
    for method in bounds:
        check_method(method)
    changes = {} if episodes is None else {"episodes": episodes}
    content: dict[str, Any] = {
        "suite": suite.name,
        "norm": suite.norm,
        "budget_name": budget,
        "budget": validate(Budget, suite.budget(budget).plain() | changes, "options"),
        "own_critics": own_critics,
        "units": units,
        "seed": seed,
        "action_mode": "stochastic" if stochastic else "deterministic",
        "bounds": list(dict.fromkeys(bounds or suite.bounds)),
    }
    if isinstance(suite, FaultSuite):
        if bounds:
            raise InputError(f"{suite.name} holds faults, which have no certificates; leave out the bound methods")
        if not content["budget"].search.steps:
            raise InputError(f"{suite.name}: the budget {budget} gives the search no steps; set search.steps above 0")
        own = content["budget"].model_copy(update={"includes": None, "more_attacks": ()})
        content |= {"faults": True, "norm": None, "bounds": (), "budget": own}
    return validate(RunSettings, content, "options")


def eps_of(values: Sequence[float | str]) -> list[float]:
    if len(values) > MAX_EPS_VALUES:
        raise InputError(f"{len(values)} values of eps; the limit is {MAX_EPS_VALUES}")
    try:
        return [parse_eps(value) for value in values]
    except ValueError as error:
        raise InputError(str(error)) from None


def open_agents(
    sources: Sequence[AgentLike],
    tasks: Sequence[EnvLike],
    suite: Suite,
    env_args: Mapping[str, Any] | None = None,
    config: Files = None,
    vecnormalize: Statistics = None,
) -> list[zoo.Agent]:
    """The named agents, or else the zoo's on the suite's tasks. `tasks` filters the zoo, and places checkpoints."""
    names = [importers.env_name(task) for task in tasks]
    if clash := next((name for name, task in zip(names, tasks, strict=True) if task != tasks[names.index(name)]), None):
        raise InputError(f"two different tasks are both called {clash}; give each a function with a name of its own")
    if not sources:
        if env_args or config or vecnormalize:
            raise InputError("--env-arg, --config and --vecnormalize describe an agent; give --agent too")
        return _zoo_agents(names, suite)
    own_tasks = [listed.env for listed in suite.tasks if ":" in listed.env]
    common = Context(None, env_args or {}, chosen_tasks=(*names, *own_tasks))
    contexts = importers.contexts(sources, common, many(config), many(vecnormalize))
    agents = []
    for index, (source, context) in enumerate(zip(sources, contexts, strict=True)):
        own = importers.open_agent(source, context) if importers.names_its_task(source) and len(tasks) != 1 else None
        if own and (not tasks or own.card.task.env in names):
            agents.append(own)
            continue
        if len(tasks) not in (0, 1, len(sources)):
            raise InputError(f"{len(tasks)} tasks for {len(sources)} agent(s); give one --env for all, or one for each")
        task = tasks[index % len(tasks)] if tasks else None
        agents.append(importers.open_agent(source, replace(context, env=task)))
    if idle := [name for name in names if all(agent.card.task.env != name for agent in agents)]:
        raise InputError(f"no --agent is on {idle[0]}; give one, or leave out that --env")
    return _named_apart(agents)


def _zoo_agents(names: Sequence[str], suite: Suite) -> list[zoo.Agent]:
    folders = [folder for folder in zoo_folders().values() if suite.plays(folder.name)]
    for name in names:
        if not any(folder.parent.name == name for folder in folders):
            envs.make(Task(env=name)).close()
            raise InputError(f"the zoo has no agent for {name}; give --agent, or see `robench list agents`")
    wanted = names or [listed.env for listed in suite.tasks if not listed.args]
    agents = [zoo.load(folder) for name in dict.fromkeys(wanted) for folder in folders if folder.parent.name == name]
    if not agents:
        raise InputError(f"the zoo has no agent for the tasks of {suite.name}; give --agent")
    if unplayed := [
        listed.env for listed in suite.tasks if not names and not any(listed.covers(a.card.task) for a in agents)
    ]:
        warn(f"the zoo has no agent for {', '.join(unplayed)}")
    for agent in agents:
        agent.check_fits_task()
    return agents


def _named_apart(agents: Sequence[zoo.Agent]) -> list[zoo.Agent]:
    """Agents that share a name on one task get the end of their path as a name, or failing that a number."""
    agents = list(agents)
    for depth in (2, 3, 4, None):
        counts = Counter((agent.card.task.env, agent.card.name) for agent in agents)
        for index, agent in enumerate(agents):
            if counts[agent.card.task.env, agent.card.name] > 1:
                name = "/".join(Path(agent.origin).parts[-depth:]) if depth else f"{agent.card.name} ({index + 1})"
                agents[index] = replace(agent, card=agent.card.model_copy(update={"name": name}))
    return agents


def plans_of(
    agents: Sequence[zoo.Agent], suite: Suite, workspace: Workspace, eps: Sequence[float], attacks: Sequence[AttackLike]
) -> list[Plan]:
    """`eps` and `attacks` replace the suite's, unless they are empty."""
    for agent in agents:
        runner.check_measurable(agent, workspace.settings)
    if isinstance(suite, FaultSuite):
        return _fault_plans(agents, suite, workspace, eps, attacks)
    chosen = {name_of(attack): attack_of(attack) for attack in attacks}
    threats = threat_settings.for_agents(
        agents, suite, eps, list(chosen), workspace.settings.attack_budget.more_attacks, workspace.settings.units
    )
    return [
        Plan(agent, threat, chosen or {name: registry.find(name) for name in threat.attacks}, workspace)
        for agent, threat in zip(agents, threats, strict=True)
    ]


def name_of(attack: AttackLike) -> str:
    return attack if isinstance(attack, str) else f"{attack.__module__}:{attack.__name__}"


def attack_of(attack: AttackLike) -> type[Attack]:
    if is_fault(attack):
        raise InputError(f"{name_of(attack)} is a fault, and no attack; give --suite {FAULT_SUITE}")
    return registry.find(attack) if isinstance(attack, str) else cast(type[Attack], attack)


def is_fault(attack: AttackLike) -> bool:
    kind = plugins.resolve(attack) if isinstance(attack, str) and plugins.is_reference(attack) else attack
    return issubclass(kind, Fault) if isinstance(kind, type) else attack in FAULTS


def _fault_plans(
    agents: Sequence[zoo.Agent],
    suite: FaultSuite,
    workspace: Workspace,
    eps: Sequence[float],
    asked: Sequence[AttackLike],
) -> list[Plan]:
    own = {name_of(kind): kind for kind in asked if isinstance(kind, type) and issubclass(kind, Fault)}
    threats = threat_settings.for_agents(agents, suite, (), (), (), workspace.settings.units)
    names = list(map(name_of, asked))
    unit = workspace.settings.unit
    return [
        Plan(agent, with_faults(agent, threat, suite, names, eps, own, unit), {}, workspace, own_faults=own)
        for agent, threat in zip(agents, threats, strict=True)
    ]


def raise_failures(errors: Sequence[RobenchError], folder: Path) -> None:
    """After a run has written what it could."""
    if errors:
        causes = list(dict.fromkeys(map(str, errors)))
        others = f" (and {len(causes) - 1} more)" if causes[1:] else ""
        kind = InputError if all(isinstance(error, InputError) for error in errors) else RunError
        advice = f"{folder} has the rest of the results, and running again redoes only what failed"
        raise kind(f"{causes[0]}{others}; {advice}") from errors[0].__cause__
