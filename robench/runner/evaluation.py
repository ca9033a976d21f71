"""The jobs that play an agent's episodes, clean or under one attack."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from robench.attacks import Action, Attack, Target
from robench.envs import random_action
from robench.nn import weights
from robench.nn.weights import Tensors
from robench.rollout import HIDDEN_SEEDS, MAX_EPISODE_STEPS, Episode, Outcome, record
from robench.runner import devices
from robench.runner.execution.jobs import Attached, Chain, Job
from robench.runner.plan import Plan, batches
from robench.runner.samplers import Grid, Sampler
from robench.specs.manifest import HugeEps
from robench.storage import code_fingerprint, tracks
from robench.storage.records import EpisodeRow
from robench.storage.tracks import Track

BATCH_EPISODES, BATCH_INPUTS = 150, 1 << 19  # a batch holds no more episodes than this, nor observed values
HUGE_EPS, HUGE_EPISODES = 50, 2  # the self-audit plays this many episodes at this many times the largest eps
RANDOM_EPISODES, RANDOM_STEPS = 100, 10_000  # a random policy plays until it reaches either


class Batch(NamedTuple):
    """One job's result. Its episodes' tracks are attached."""

    outcomes: list[Outcome]
    simulated: int  # the steps that the attack took beside the episodes' own
    drew: bool  # whether the task drew at random after a reset


class StoredTrack(NamedTuple):
    file: Path
    place: int

    @property
    def key(self) -> tuple[str, int]:
        return self.file.name, self.place

    def load(self) -> Track:
        with np.load(self.file) as arrays:
            return tracks.from_arrays(arrays, str(self.place))


@dataclass
class Played:
    """Episodes, with the track of each."""

    rows: list[EpisodeRow] = field(default_factory=list)
    tracks: list[StoredTrack] = field(default_factory=list)
    simulated: int = 0
    drew: bool = False

    def add(self, plan: Plan, name: str, episodes: Sequence[Episode], job: Job, batch: Batch) -> None:
        assert job.attachment is not None
        train_seed = plan.agent.card.known_train_seed
        for place, (episode, outcome) in enumerate(zip(episodes, batch.outcomes, strict=True)):
            cell = (*plan.names, train_seed, name, episode.eps)
            self.rows.append(EpisodeRow(*cell, episode.seed, *outcome))
            self.tracks.append(StoredTrack(job.attachment, place))
        self.simulated += batch.simulated
        self.drew |= batch.drew

    def __add__(self, other: "Played") -> "Played":
        simulated, drew = self.simulated + other.simulated, self.drew or other.drew
        return Played(self.rows + other.rows, self.tracks + other.tracks, simulated, drew)


def with_tracks(job: Job, cost: float) -> Job:
    return replace(job, attachment=job.file.with_suffix(".npz"), cost=cost)


def batch_size(plan: Plan, kind: type[Attack] | None) -> int:
    return max(1, min(BATCH_EPISODES, BATCH_INPUTS // plan.inputs, (kind or Attack).batch_episodes))


def play_cells(
    plan: Plan, name: str, kind: type[Attack] | None, prepared: Tensors, sampler: Sampler | None = None
) -> Chain[Played]:
    """The episodes that `sampler` asks for, by default the plan's grid. Without an attack, they are clean."""
    sampler = sampler or Grid(plan.threat.eps if kind else [0.0], plan.workspace.settings.seeds)
    strength = plan.target.budget.model_dump(include={"pgd_steps", "battery"})
    key = kind and [kind.__qualname__, code_fingerprint.of_code(*kind.__mro__), weights.fingerprint(prepared), strength]
    played = Played()
    while cells := sampler.next(played.rows):
        parts = batches([Episode(seed, cell.eps) for cell in cells for seed in cell.seeds], batch_size(plan, kind))
        jobs = [
            with_tracks(
                plan.job(name, Batch, play_batch, (kind, prepared, part), [key, part]),
                plan.pace.playing(len(part), attacked=kind is not None),
            )
            for part in parts
        ]
        for part, job, batch in zip(parts, jobs, (yield jobs), strict=True):
            played.add(plan, name, part, job, batch)
    return played


def play_huge_eps(plan: Plan) -> Chain[HugeEps]:
    eps, seeds = HUGE_EPS * max(plan.threat.eps), plan.workspace.settings.seeds[:HUGE_EPISODES]
    played = yield from play_cells(plan, "self-audit", Action, {}, Grid([eps], seeds))
    return HugeEps(eps=eps, episodes=len(seeds), mean=fmean(row.total_reward for row in played.rows))


def random_level(plan: Plan) -> Chain[float]:
    """A random policy's mean return: the suite's figure for the task, or else one that is measured."""
    if plan.threat.span:
        return plan.threat.span[0]
    (mean,) = yield [plan.job("a random policy", float, _random_return, (), None)]
    return float(mean)


def _random_return(target: Target, device: str) -> float:
    totals, steps = list[float](), 0
    with target.agent.make_env() as env:
        env.action_space.seed(0)
        while len(totals) < RANDOM_EPISODES and steps < RANDOM_STEPS:
            (_, info), total = env.reset(seed=HIDDEN_SEEDS + len(totals)), 0.0
            for _ in range(MAX_EPISODE_STEPS):
                _, reward, terminated, truncated, info = env.step(random_action(env, info))
                total, steps = total + float(reward), steps + 1
                if terminated or truncated:
                    break
            totals.append(total)
    return fmean(totals)


def play_batch(
    target: Target, device: str, kind: type[Attack] | None, prepared: Tensors, episodes: Sequence[Episode]
) -> Attached:
    target, meter = devices.ready(target, device)
    attack = kind(target, prepared) if kind else None
    played, drew = record(target.policy, target.agent.make_env, target.threat, attack, episodes, target.stochastic)
    outcomes = [track.outcome for track in played]
    simulated = meter.steps - sum(outcome.length for outcome in outcomes)
    return Attached(Batch(outcomes, simulated, drew), tracks.pack(played))
