"""What is to be measured of one agent, and the keys under which its jobs are kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from robench.attacks import Attack, Target
from robench.attacks.gradient.finite_differences import hides_gradients, saturates
from robench.envs import branching
from robench.nn.weights import Tensors
from robench.runner import task_facts, task_identity, threat_settings
from robench.runner.estimates import Pace, pace_of
from robench.runner.execution.jobs import JOBS, Attached, Job
from robench.runner.provenance import software
from robench.runner.workspace import Workspace
from robench.specs.facts import TaskFacts
from robench.specs.faults import FaultRecord
from robench.specs.manifest import ThreatSettings
from robench.storage import code_fingerprint, files
from robench.storage.records import INCLUDED
from robench.threats.faults import Fault, find_fault
from robench.zoo import Agent

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    agent: Agent
    threat: ThreatSettings
    attacks: Mapping[str, type[Attack]]
    workspace: Workspace
    borrowed: Mapping[str, Tensors] = field(default_factory=dict)  # attacks as they were prepared for another agent
    cache_dirs: Sequence[Path] = ()  # further folders that may hold this agent's preparations
    lender: str = "baseline"  # names the rows of the borrowed attacks, as in sarsa@baseline
    prepared: Mapping[str, Tensors] = field(default_factory=dict)  # used in place of preparing these attacks
    rival: "Plan | None" = None  # another agent on the same seeds, whose worst episodes the search follows
    own_faults: Mapping[str, type[Fault]] = field(default_factory=dict)  # classes that were given as objects

    @property
    def names(self) -> tuple[str, str]:
        """The `env` and `agent` of its rows."""
        return self.agent.card.task.env, self.agent.card.name

    @property
    def inputs(self) -> int:
        return int(np.prod(self.agent.policy.observation_shape))

    @cached_property
    def target(self) -> Target:
        settings = self.workspace.settings
        agent = replace(self.agent, released_sarsa={}) if settings.own_critics else self.agent
        threat = threat_settings.threat_of(agent, self.threat, settings)
        return Target(
            agent,
            threat,
            threat_settings.action_scale_of(agent, self.threat),
            self.threat.eps,
            settings.attack_budget,
            settings.action_mode == "stochastic",
            hides_gradients(agent) or saturates(agent, threat, self.threat.eps or self.threat.prepared_eps),
            self.threat.prepared_eps,
        )

    @cached_property
    def included(self) -> "Plan | None":
        """The plan that the smaller budget would give, where this one's includes that."""
        settings = self.workspace.settings
        if (smaller := settings.attack_budget.includes) is None:
            return None
        only_larger = set(settings.attack_budget.more_attacks) - set(smaller.more_attacks)
        attacks = {
            name: kind
            for name, kind in self.attacks.items()
            if name not in only_larger and not name.startswith(INCLUDED)
        }
        smaller = smaller.model_copy(update={"episodes": settings.budget.episodes})

        def unprefixed(tensors: Mapping[str, Tensors]) -> dict[str, Tensors]:
            return {name: found for name in attacks if (found := tensors.get(INCLUDED + name, tensors.get(name)))}

        workspace = replace(self.workspace, settings=settings.model_copy(update={"budget": smaller}))
        borrowed, prepared = unprefixed(self.borrowed), unprefixed(self.prepared)
        return replace(self, attacks=attacks, workspace=workspace, borrowed=borrowed, prepared=prepared)

    @cached_property
    def all_attacks(self) -> dict[str, type[Attack]]:
        """With those that the included budget plays in another way, named as in standard/search."""
        if self.included is None:
            return dict(self.attacks)
        larger, smaller = self.target.budget, self.included.target.budget
        attacks = self.included.attacks.items()
        repeated = {INCLUDED + name: kind for name, kind in attacks if kind.strength(larger) != kind.strength(smaller)}
        return {**self.attacks, **repeated}

    def owner_of(self, attack: str) -> tuple["Plan", str]:
        """The plan that plays one of `all_attacks`, and the attack's name there."""
        if self.included is not None and attack.startswith(INCLUDED):
            return self.included, attack.removeprefix(INCLUDED)
        return self, attack

    @cached_property
    def not_applicable(self) -> dict[str, str]:
        """The reason for each attack that cannot apply."""
        reasons = {kind: kind.obstacle(self.target) for kind in set(self.all_attacks.values())}
        return {name: why for name, kind in self.all_attacks.items() if (why := reasons[kind])}

    @property
    def playable(self) -> list[str]:
        return [name for name in self.all_attacks if name not in self.not_applicable] if self.threat.eps else []

    @property
    def playable_faults(self) -> dict[str, FaultRecord]:
        return {name: fault for name, fault in self.threat.faults.items() if not fault.why_not_applicable}

    def moved(self, eps: Sequence[float], seeds: range) -> "Plan":
        """The same plan on other seeds and at other eps, with the attacks as they are prepared for this one."""
        settings, threat = self.workspace.settings, self.threat
        budget = settings.budget.model_copy(update={"episodes": len(seeds)})
        settings = settings.model_copy(update={"seed": seeds.start, "budget": budget})
        threat = threat.model_copy(update={"eps": tuple(eps), "prepared_eps": threat.prepared_eps or threat.eps})
        return replace(self, threat=threat, workspace=replace(self.workspace, settings=settings))

    @cached_property
    def _branching(self) -> branching.Branching:
        return branching.probe(self.agent.make_env)

    @cached_property
    def task_facts(self) -> TaskFacts:
        return task_facts.gather(self.agent, self.threat, self._branching)

    @cached_property
    def deterministic(self) -> bool:
        """Whether an episode seems to follow from its start and its perturbations alone."""
        return not self.target.stochastic and self._branching.deterministic

    @cached_property
    def pace(self) -> Pace:
        return pace_of(self.agent.make_env, self.inputs)

    @cached_property
    def task_behaviour(self) -> task_identity.Behaviour:
        return task_identity.behaviour(self.agent.card.task, self.agent.env_factory)

    @cached_property
    def code(self) -> dict[str, dict[str, str]]:
        """A key for each file that the task and the user's attacks and faults use, by their names."""
        kinds: dict[str, type] = dict(self.attacks)
        for fault in self.threat.faults.values():
            kinds |= {part.fault: self.own_faults.get(part.fault) or find_fault(part.fault) for part in fault.parts}
        code = {name: code_fingerprint.used_by([kind]).files for name, kind in kinds.items()}
        code[self.agent.card.task.env] = self.task_behaviour.files
        return {name: found for name, found in code.items() if found}

    @cached_property
    def identity(self) -> str:
        """A key for the agent on its task."""
        return files.digest(self.agent.fingerprint(), self.agent.card.task.plain(), self.task_behaviour.key)

    def job(
        self, title: str, result: type[T], work: Callable[..., T | Attached], arguments: Sequence[Any], key: object
    ) -> Job:
        """A job that calls `work(target, device, *arguments)`. `key` must tell any two `arguments` apart."""
        target, device = self.target, self.workspace.resources.device
        conditions = target.threat.identity(), self.threat.scale.action, target.stochastic, target.hidden_gradients
        name = files.digest(self.identity, conditions, device, software(), work.__name__, key)
        return Job(
            f"{'/'.join(self.names)}, {title}",
            partial(work, target, device, *arguments),
            self.workspace.folder / JOBS / f"{name}.json",
            result,
            priority=self.inputs,
        )


def batches(items: Sequence[T], size: int) -> list[list[T]]:
    """Batches follow from the plan alone, since a row's last bits change with its batch."""
    return [list(items[first : first + size]) for first in range(0, len(items), size)]
