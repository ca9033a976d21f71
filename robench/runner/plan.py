"""What is to be measured of one agent, and the keys under which its jobs are kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from robench.attacks import Attack, Target
from robench.attacks.gradient.finite_differences import hides_gradients, saturates
from robench.nn.weights import Tensors
from robench.runner import task_identity, threat_settings
from robench.runner.execution.jobs import JOBS, Job
from robench.runner.provenance import software
from robench.runner.workspace import Workspace
from robench.specs.manifest import ThreatSettings
from robench.storage import files
from robench.zoo import Agent

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """`borrowed` holds attacks as they were prepared for another agent, and `cache_dirs` may hold this agent's own."""

    agent: Agent
    threat: ThreatSettings
    attacks: Mapping[str, type[Attack]]
    workspace: Workspace
    borrowed: Mapping[str, Tensors] = field(default_factory=dict)
    cache_dirs: Sequence[Path] = ()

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
            hides_gradients(agent) or saturates(agent, threat, self.threat.eps),
            self.threat.prepared_eps,
        )

    @cached_property
    def not_applicable(self) -> dict[str, str]:
        """The reason for each attack that cannot apply."""
        return {name: why for name, kind in self.attacks.items() if (why := kind.obstacle(self.target))}

    @cached_property
    def task_behaviour(self) -> task_identity.Behaviour:
        return task_identity.behaviour(self.agent.card.task, self.agent.env_factory)

    @cached_property
    def identity(self) -> str:
        """A key for the agent on its task."""
        return files.digest(self.agent.fingerprint(), self.agent.card.task.plain(), self.task_behaviour.key)

    def job(self, title: str, result: type[T], work: Callable[..., T], arguments: Sequence[Any], key: object) -> Job:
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
