"""The jobs that measure one agent. Their batches and keys follow from the protocol alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from robench import __version__, certificates, codeprint, files, weights
from robench.attacks import Attack, Target
from robench.records import CertificateRow, EpisodeRow
from robench.rollout import Episode, play
from robench.runner import exposure as exposures
from robench.runner import tasks
from robench.runner.jobs import Chain, Job
from robench.specs.manifest import REPLAY, Exposure, Protocol
from robench.weights import Tensors
from robench.zoo import Agent

JOBS = ".jobs"
BATCH_EPISODES, BATCH_INPUTS = 150, 1 << 20  # a batch holds no more episodes than this, nor observed values
CERTIFIED_EPISODES = 10


@cache
def versions() -> dict[str, str]:
    names = ("torch", "numpy", "gymnasium", "mujoco", "ale-py")
    return {"robench": __version__} | {name: metadata.version(name) for name in names}


@cache
def _code() -> str:
    """Changes with robench's own source, so that a checkout never serves results from before an edit."""
    return files.digest([path.read_bytes().hex() for path in sorted(Path(files.__file__).parent.rglob("*.py"))])


def _play(target: Target, kind: type[Attack] | None, prepared: Tensors, episodes: Sequence[Episode]) -> Any:
    attack = (kind(target, prepared), target.threat) if kind else None
    return play(target.policy, target.agent.make_env, episodes, attack, target.stochastic)


def _certify(target: Target, seeds: Sequence[int], grid: Sequence[float], methods: Sequence[str]) -> Any:
    states = certificates.visited(target.agent, seeds, target.budget.certified_states, target.stochastic)
    return certificates.report(target.policy, target.threat, states, grid, methods)


class Plan:
    """`shelves` are further folders that may hold prepared attacks."""

    def __init__(
        self, agent: Agent, exposure: Exposure, protocol: Protocol, out: Path, shelves: Sequence[Path] = ()
    ) -> None:
        agent = replace(agent, released_sarsa={}) if protocol.own_critics else agent
        self.agent, self.exposure, self.protocol, self.out = agent, exposure, protocol, out
        self.shelves = [*shelves, *([agent.folder / exposures.SHIPPED] if agent.folder else [])]
        self.target = Target(
            agent,
            exposures.threat_of(agent, exposure),
            exposures.action_scale_of(agent, exposure),
            exposure.prepared_eps,
            protocol.budget,
            protocol.action_mode == "stochastic",
        )
        self.names = agent.card.task.env, agent.card.name
        task_key, self.task_sample = tasks.behaviour(agent)
        self._identity = files.digest(agent.fingerprint(), agent.card.task.plain(), task_key)
        self._inputs = int(np.prod(agent.policy.observation_shape))

    def _job(self, what: str, work: partial[Any], *settings: object) -> Job:
        conditions = self.exposure.scale.plain(), self.exposure.limits, self.protocol.norm, self.protocol.action_mode
        key = files.digest(self._identity, conditions, versions(), _code(), settings)
        return Job(f"{'/'.join(self.names)}, {what}", work, self.out / JOBS / f"{key}.json", priority=self._inputs)

    def prepare(self, kind: type[Attack]) -> Chain[tuple[Tensors, tuple[str, ...]]]:
        """The attack's tensors, and the names of their files in the replay folder."""
        prepared: Tensors = {}
        names: tuple[str, ...] = ()
        for stage in kind.stages(self.target):
            inputs = weights.fingerprint(prepared), stage.settings, codeprint.of_code(stage.run)
            names += (f"{files.safe_name(stage.name)}-{files.digest(self._identity, names, inputs)}.safetensors",)
            title, work = f"{'/'.join(self.names)}, preparing {stage.name}", partial(stage.run, self.target, prepared)
            (added,) = yield [
                Job(title, work, self.out / REPLAY / names[-1], np.inf, self.shelves, files.cache_folder())
            ]
            prepared = prepared | added
        return prepared, names

    def cells(self, name: str, kind: type[Attack] | None, prepared: Tensors) -> Chain[list[EpisodeRow]]:
        """Every episode of one attack, or the clean ones."""
        episodes = [
            Episode(seed, eps) for eps in (self.exposure.eps if kind else [0.0]) for seed in self.protocol.seeds
        ]
        size = max(1, min(BATCH_EPISODES, BATCH_INPUTS // self._inputs))
        batches = [episodes[first : first + size] for first in range(0, len(episodes), size)]
        attack = kind and [
            kind.__qualname__,
            codeprint.of_code(*kind.__mro__),
            weights.fingerprint(prepared),
        ]
        outcomes = yield [self._job(name, partial(_play, self.target, kind, prepared, b), attack, b) for b in batches]
        seed = self.agent.card.training.seed if self.agent.card.training else None
        return [
            EpisodeRow(*self.names, seed, name, episode.eps, episode.seed, *outcome)
            for episode, outcome in zip(episodes, (outcome for batch in outcomes for outcome in batch), strict=True)
        ]

    def certify(self, grid: Sequence[float]) -> Chain[list[CertificateRow]]:
        settings = list(self.protocol.seeds[:CERTIFIED_EPISODES]), grid, self.protocol.bounds
        work = partial(_certify, self.target, *settings)
        (rows,) = yield [self._job("certificates", work, settings, self.protocol.budget.certified_states)]
        return [CertificateRow(*self.names, **row) for row in rows]
