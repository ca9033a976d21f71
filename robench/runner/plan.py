"""What is to be measured of one agent, and the keys under which its jobs are kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from robench.attacks import Attack, Target
from robench.attacks.gradient.masking import misleads
from robench.nn.weights import Tensors
from robench.planning import task_facts, threat_settings
from robench.runner.execution.jobs import JOBS, Attached, Job, open_store
from robench.runner.execution.workers import Resources, Workers
from robench.runner.provenance import software
from robench.runner.subject import Subject
from robench.runner.track_store import TrackStore
from robench.specs.faced import SEARCHED_TOGETHER
from robench.specs.facts import TaskFacts
from robench.specs.manifest import RunSettings, ThreatSettings
from robench.specs.suite import Budget
from robench.storage import code_fingerprint, files
from robench.threats.faults import Fault, find_fault
from robench.zoo import Agent

T = TypeVar("T")


@dataclass(frozen=True)
class Workspace:
    """What all jobs of a run share: its settings, the folder that keeps them, and where they are done."""

    settings: RunSettings
    folder: Path
    resources: Resources
    searched_together: int = SEARCHED_TOGETHER  # how many seeds share one search
    tracks: TrackStore | None = None  # if they are dropped at the end

    def with_budget(self, **changes: object) -> "Workspace":
        """Change some settings of the budget."""
        budget = self.settings.budget.model_copy(update=changes)
        return replace(self, settings=self.settings.model_copy(update={"budget": budget}))


@dataclass(frozen=True)
class Plan:
    subject: Subject
    threat: ThreatSettings
    attacks: Mapping[str, type[Attack]]
    workspace: Workspace
    borrowed: Mapping[str, Tensors] = field(default_factory=dict)  # attacks as they were prepared for the baseline
    cache_dirs: Sequence[Path] = ()  # further folders that may hold this agent's preparations
    prepared: Mapping[str, Tensors] = field(default_factory=dict)  # used in place of preparing these attacks
    rival: "Plan | None" = None  # another agent on the same seeds, whose worst episodes the search follows
    own_faults: Mapping[str, type[Fault]] = field(default_factory=dict)  # classes that were given as objects

    @property
    def agent(self) -> Agent:
        return self.subject.agent

    @property
    def seeds(self) -> range:
        return self.workspace.settings.seeds

    @cached_property
    def target(self) -> Target:
        """The agent under the observation threat, as attacks and certificates are given it."""
        settings = self.workspace.settings
        agent = replace(self.agent, released_sarsa={}) if settings.own_critics else self.agent
        agent = threat_settings.as_played(agent, self.threat)
        threat = threat_settings.threat_of(agent, self.threat, settings)
        grid = self.threat.eps or self.threat.prepared_eps
        return Target(
            agent,
            threat,
            threat_settings.action_scale_of(agent, self.threat),
            self.threat.eps,
            settings.attack_budget,
            settings.action_mode == "stochastic",
            self.subject.hides_gradients or misleads(agent, threat, grid),
            self.threat.prepared_eps,
        )

    @cached_property
    def task_facts(self) -> TaskFacts:
        return task_facts.gather(self.agent, self.threat, self.subject.branching)

    @cached_property
    def code(self) -> dict[str, dict[str, str]]:
        """A key for each file that the task and the user's attacks and faults use, by their names."""
        kinds: dict[str, type] = dict(self.attacks)
        for fault in self.threat.faults.values():
            kinds |= {part.fault: self.own_faults.get(part.fault) or find_fault(part.fault) for part in fault.parts}
        code = {name: code_fingerprint.used_by([kind]).files for name, kind in kinds.items()}
        code[self.agent.card.task.env] = self.subject.task_behaviour.files
        return {name: found for name, found in code.items() if found}

    @property
    def deterministic(self) -> bool:
        """Whether an episode seems to follow from its start and the adversary's moves alone."""
        agent_draws = self.target.stochastic or self.target.policy.draws is not None
        return not agent_draws and self.subject.branching.deterministic

    @cached_property
    def identity(self) -> str:
        """A key that changes with the task's behaviour, and with the agent's as it is played."""
        draws = self.target.policy.draws
        return self.subject.identity if draws is None else files.digest(self.subject.identity, draws.key)

    def moved(self, threat: str, levels: Sequence[float], seeds: range) -> "Plan":
        """Narrow the plan to one of its threats, at other levels and on other seeds. Its preparations stay valid."""
        workspace = self.workspace.with_budget(episodes=len(seeds))
        workspace = replace(workspace, settings=workspace.settings.model_copy(update={"seed": seeds.start}))
        return replace(self, threat=self.threat.only(threat, levels), workspace=workspace)

    def job(
        self,
        title: str,
        result: type[T],
        work: Callable[..., T | Attached],
        arguments: Sequence[Any],
        key: object,
        budget: Budget | None = None,
    ) -> Job:
        """Make a job that calls `work(target, device, *arguments)`, with the target's budget or with `budget`.

        `key` must tell any two `arguments` and budgets apart.
        """
        target = replace(self.target, budget=budget or self.target.budget)
        device = self.workspace.resources.device
        conditions = target.threat.key, self.threat.scale.action, target.stochastic, target.hidden_gradients
        name = files.digest(self.identity, conditions, device, software(), work.__name__, key)
        return Job(
            f"{'/'.join(self.subject.names)}, {title}",
            partial(work, target, device, *arguments),
            self.workspace.folder / JOBS / f"{name}.json",
            result,
            priority=self.subject.inputs,
        )


def workers_for(plans: Sequence[Plan]) -> Workers:
    """Open the workers and the store of finished jobs, for plans that share a workspace."""
    workspace = plans[0].workspace
    open_store(workspace.folder)
    return Workers(workspace.resources, (plan.agent.card.task.env for plan in plans))


def batches(items: Sequence[T], size: int) -> list[list[T]]:
    """Split `items` in order. Batches follow from the plan alone, since a row's last bits change with its batch."""
    return [list(items[first : first + size]) for first in range(0, len(items), size)]
