"""From what a user asked of a poison suite to its entries and protocol. All bad input is refused here."""

from collections.abc import Sequence
from typing import Any

import torch

from robench.errors import InputError, unknown
from robench.specs.base import validate
from robench.specs.manifest import AgentRecord, RunSettings
from robench.specs.poison import PoisonBudget, PoisonSuite, PoisonTask
from robench.training.trpo import TRPO


def protocol_of(
    suite: PoisonSuite, name: str, eps: Sequence[float], episodes: int | None, seed: int, stochastic: bool
) -> RunSettings:
    changes = ({} if episodes is None else {"episodes": episodes}) | ({"fractions": sorted(set(eps))} if eps else {})
    budget = validate(PoisonBudget, suite.budget(name).plain() | changes, "options")
    mode = "stochastic" if stochastic or suite.stochastic else "deterministic"
    content = {"suite": suite.name, "budget_name": name, "budget": budget, "seed": seed, "action_mode": mode}
    return validate(RunSettings, content, "options")


def entries_of(
    suite: PoisonSuite, protocol: RunSettings, agents: Sequence[Any], envs: Sequence[Any], attacks: Sequence[Any]
) -> list[AgentRecord]:
    """A task that the suite does not list gets its general settings."""
    budget, listed = protocol.budget, {task.env: task for task in suite.tasks}
    assert isinstance(budget, PoisonBudget)
    if not all(isinstance(name, str) for name in (*agents, *envs, *attacks)):
        raise InputError(f"{suite.name} trains its own agents; give agents, tasks and attacks by name")
    for attack in (attacks := list(dict.fromkeys(attacks or suite.attacks))):
        if attack not in suite.poisons:
            raise unknown("poison", attack, suite.poisons)
    entries = []
    for task in (listed.get(env, PoisonTask(env=env)) for env in dict.fromkeys(envs or budget.envs or listed)):
        for agent in dict.fromkeys(agents or budget.agents or suite.agents):
            recipe = suite.recipe(task, agent, budget)
            TRPO(recipe.model_copy(update={"envs": 1}), torch.device("cpu"), None).close()
            entries.append(
                AgentRecord(
                    agent=agent,
                    method=agent,
                    task=recipe.task,
                    recipe=recipe.plain(),
                    train_seeds=tuple(range(protocol.seed, protocol.seed + budget.train_seeds)),
                    eps=tuple(sorted({fraction for fraction in budget.fractions if fraction > 0})),
                    attacks=tuple(attacks),
                    poisons={attack: suite.poisons[attack] for attack in attacks},
                    informed=suite.informed,
                    span=task.span,
                )
            )
    return entries
