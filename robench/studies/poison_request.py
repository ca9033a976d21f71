"""From what a user asked of a poison suite to the run's settings and agents. All bad input is refused here."""

from collections.abc import Sequence
from typing import Any

import torch

from robench.envs import make
from robench.errors import InputError, unknown
from robench.planning import task_facts
from robench.runner import task_identity
from robench.specs.base import validate
from robench.specs.facts import TaskFacts
from robench.specs.manifest import AgentRecord, RunSettings
from robench.specs.poison import PoisonBudget, PoisonSuite, PoisonTask
from robench.specs.trpo import TRPORecipe
from robench.studies.request import RunOptions
from robench.training.trpo import TRPO


def settings_of(suite: PoisonSuite, options: RunOptions, eps: Sequence[float]) -> RunSettings:
    """Make a run's settings, with the user's `eps` and episodes in place of the budget's own."""
    changes: dict[str, object] = {}
    if options.episodes is not None:
        changes["episodes"] = options.episodes
    if eps:
        changes["fractions"] = sorted(set(eps))
    content = {
        "suite": suite.name,
        "budget_name": options.budget,
        "budget": validate(PoisonBudget, suite.budget(options.budget).plain() | changes, "options"),
        "seed": options.seed,
        "action_mode": "stochastic" if options.stochastic or suite.stochastic else "deterministic",
    }
    return validate(RunSettings, content, "options")


def _check_trainable(recipe: TRPORecipe) -> None:
    """The trainer refuses a task or a size that it cannot take. One environment is enough to find out."""
    TRPO(recipe.model_copy(update={"envs": 1}), torch.device("cpu"), None).close()


def entries_of(
    suite: PoisonSuite, protocol: RunSettings, agents: Sequence[Any], envs: Sequence[Any], attacks: Sequence[Any]
) -> list[AgentRecord]:
    """A record for each agent on each task. A task that the suite does not list gets its general settings."""
    budget, listed = protocol.budget, {task.env: task for task in suite.tasks}
    assert isinstance(budget, PoisonBudget)
    if not all(isinstance(name, str) for name in (*agents, *envs, *attacks)):
        raise InputError(f"{suite.name} trains its own agents; give agents, tasks and attacks by name")
    envs = list(dict.fromkeys(envs or budget.envs or listed))
    agents = list(dict.fromkeys(agents or budget.agents or suite.agents))
    attacks = list(dict.fromkeys(attacks or suite.attacks))
    for attack in attacks:
        if attack not in suite.poisons:
            raise unknown("poison", attack, suite.poisons)
    budget.check_size(len(envs), len(agents), len(attacks))
    entries = []
    for env in envs:
        task = listed.get(env, PoisonTask(env=env))
        for agent in agents:
            recipe = suite.recipe(task, agent, budget)
            _check_trainable(recipe)
            with make(recipe.task) as made:
                facts = TaskFacts(termination=task_facts.termination(recipe.task, made))
            task_code = task_identity.behaviour(recipe.task).files
            entries.append(
                AgentRecord(
                    agent=agent,
                    method=agent,
                    task=recipe.task,
                    task_facts=facts,
                    code={env: task_code} if task_code else None,
                    recipe=recipe.plain(),
                    train_seeds=tuple(range(protocol.seed, protocol.seed + budget.train_seeds)),
                    eps=tuple(sorted({fraction for fraction in budget.fractions if fraction > 0})),
                    attacks=tuple(attacks),
                    poisons={attack: suite.poisons[attack] for attack in attacks},
                    informed=suite.informed,
                    span=task.span,
                    deterministic=False,  # a return also depends on the training seed
                )
            )
    return entries
