"""The jobs that measure one agent. Their batches and keys follow from the protocol alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from robench import codeprint, files, weights
from robench.attacks import Attack, Stage, Target
from robench.attacks.divergence import Action
from robench.attacks.secants import hides_gradients, saturates
from robench.records import CertificateRow, EpisodeRow, ReturnRow
from robench.rollout import Episode
from robench.runner import exposure as exposures
from robench.runner import tasks, work
from robench.runner.jobs import JOBS, Chain, Job
from robench.runner.provenance import software
from robench.specs.manifest import REPLAY, Exposure, HugeEps, Protocol
from robench.weights import Tensors
from robench.zoo import Agent

BATCH_EPISODES, BATCH_INPUTS = 150, 1 << 19  # a batch holds no more episodes than this, nor observed values
CERTIFIED_EPISODES = 10  # that states are drawn from, and that one job searches
HUGE_EPS, HUGE_EPISODES = 50, 2  # the self-audit plays this many episodes at this many times the largest eps


class Played(NamedTuple):
    """`simulated` counts the steps that the attack took beside the episodes' own."""

    rows: list[EpisodeRow]
    simulated: int


class Certified(NamedTuple):
    rows: list[CertificateRow]
    constant: bool


def _batches(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [list(items[first : first + size]) for first in range(0, len(items), size)]


class Plan:
    """`shelves` are further folders that may hold prepared attacks."""

    def __init__(
        self,
        agent: Agent,
        exposure: Exposure,
        protocol: Protocol,
        out: Path,
        shelves: Sequence[Path] = (),
        device: str = "cpu",
    ) -> None:
        agent = replace(agent, released_sarsa={}) if protocol.own_critics else agent
        self.agent, self.exposure, self.protocol, self.out, self.device = agent, exposure, protocol, out, device
        self.shelves = [*shelves, *([agent.folder / exposures.SHIPPED] if agent.folder else [])]
        threat = exposures.threat_of(agent, exposure, protocol)
        self.target = Target(
            agent,
            threat,
            exposures.action_scale_of(agent, exposure),
            exposure.prepared_eps,
            protocol.attack_budget,
            protocol.action_mode == "stochastic",
            hides_gradients(agent) or saturates(agent, threat, exposure.eps),
            exposure.eps,
        )
        self.names = agent.card.task.env, agent.card.name
        task_key, self.task_sample = tasks.behaviour(agent.card.task, agent.env_factory)
        self._identity = files.digest(agent.fingerprint(), agent.card.task.plain(), task_key)
        self._inputs = int(np.prod(agent.policy.observation_shape))

    def _job(self, what: str, function: Callable[..., Any], arguments: Sequence[Any], *settings: object) -> Job:
        exposure, protocol = self.exposure, self.protocol
        conditions = exposure.scale.plain(), exposure.limits, protocol.norm, protocol.action_mode, self.device
        key = files.digest(
            self._identity, conditions, self.target.hidden_gradients, software(), function.__name__, settings
        )
        call = partial(function, self.target, self.device, *arguments)
        return Job(f"{'/'.join(self.names)}, {what}", call, self.out / JOBS / f"{key}.json", priority=self._inputs)

    def prepare(self, kind: type[Attack]) -> Chain[tuple[Tensors, tuple[str, ...]]]:
        """The attack's tensors, and the names of their files in the replay folder."""
        prepared: Tensors = {}
        names: tuple[str, ...] = ()
        stages = kind.stages(self.target)
        for group in [stages] if all(stage.alone for stage in stages) else [[stage] for stage in stages]:
            jobs = [self._stage(stage, prepared, names) for stage in group]
            for added in (yield jobs):
                prepared = prepared | added
            names += tuple(job.file.name for job in jobs)
        return prepared, names

    def _stage(self, stage: Stage, prepared: Tensors, earlier: tuple[str, ...]) -> Job:
        inputs = weights.fingerprint(prepared), stage.settings, codeprint.of_code(getattr(stage.run, "func", stage.run))
        name = f"{files.safe_name(stage.name)}-{files.digest(self._identity, earlier, inputs)}.safetensors"
        title, call = (
            f"{'/'.join(self.names)}, preparing {stage.name}",
            partial(work.prepare, self.target, self.device, stage, prepared),
        )
        return Job(title, call, self.out / REPLAY / name, np.inf, self.shelves, files.cache_folder())

    def _play(
        self, name: str, kind: type[Attack] | None, prepared: Tensors, episodes: Sequence[Episode]
    ) -> Chain[Played]:
        size = max(
            1, min(BATCH_EPISODES, BATCH_INPUTS // self._inputs, kind.batch_episodes if kind else BATCH_EPISODES)
        )
        strength = self.target.budget.model_dump(include={"pgd_steps", "battery"})
        attack = kind and [kind.__qualname__, codeprint.of_code(*kind.__mro__), weights.fingerprint(prepared), strength]
        results = yield [self._job(name, work.cell, (kind, prepared, b), attack, b) for b in _batches(episodes, size)]
        seed = self.agent.card.training.seed if self.agent.card.training else None
        rows = [
            EpisodeRow(*self.names, seed, name, episode.eps, episode.seed, *outcome)
            for episode, outcome in zip(episodes, (outcome for batch, _ in results for outcome in batch), strict=True)
        ]
        return Played(rows, sum(simulated for _, simulated in results))

    def cells(self, name: str, kind: type[Attack] | None, prepared: Tensors) -> Chain[Played]:
        """Every episode of one attack, or the clean ones."""
        grid = self.exposure.eps if kind else [0.0]
        return self._play(name, kind, prepared, [Episode(seed, eps) for eps in grid for seed in self.protocol.seeds])

    def huge_eps(self) -> Chain[HugeEps]:
        eps, seeds = HUGE_EPS * max(self.exposure.eps), self.protocol.seeds[:HUGE_EPISODES]
        played = yield from self._play("self-audit", Action, {}, [Episode(seed, eps) for seed in seeds])
        return HugeEps(eps=eps, episodes=len(seeds), mean=fmean(row.total_reward for row in played.rows))

    def certify(self, grid: Sequence[float]) -> Chain[Certified]:
        settings = list(self.protocol.seeds[:CERTIFIED_EPISODES]), grid, self.protocol.bounds
        job = self._job("certificates", work.certify, settings, settings, self.target.budget.certified_states)
        ((rows, constant),) = yield [job]
        return Certified([CertificateRow(*self.names, **row) for row in rows], constant)

    def certify_returns(self) -> Chain[list[ReturnRow]]:
        floor, methods = self.exposure.floor, self.protocol.bounds
        parts = [
            (eps, seeds) for eps in self.exposure.eps for seeds in _batches(self.protocol.seeds, CERTIFIED_EPISODES)
        ]
        settings = methods, floor and floor.plain(), self.target.budget.search_nodes
        results = yield [
            self._job("certified return", work.certify_return, (*p, methods, floor), p, settings) for p in parts
        ]
        return [
            ReturnRow(*self.names, eps, seed, **row)
            for (eps, seeds), rows in zip(parts, results, strict=True)
            for seed, row in zip(seeds, rows, strict=True)
        ]
