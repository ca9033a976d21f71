"""The jobs that play an agent's episodes, clean or under one attack."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from robench.attacks import Action, Attack, Target
from robench.nn import weights
from robench.nn.weights import Tensors
from robench.rollout import Episode, Outcome, play
from robench.runner import devices
from robench.runner.execution.jobs import Chain
from robench.runner.plan import Plan, batches
from robench.runner.samplers import Grid, Sampler
from robench.specs.manifest import HugeEps
from robench.storage import code_fingerprint
from robench.storage.records import EpisodeRow

BATCH_EPISODES, BATCH_INPUTS = 150, 1 << 19  # a batch holds no more episodes than this, nor observed values
HUGE_EPS, HUGE_EPISODES = 50, 2  # the self-audit plays this many episodes at this many times the largest eps


class Batch(NamedTuple):
    """One job's result. `simulated` counts the steps that the attack took beside the episodes' own."""

    outcomes: list[Outcome]
    simulated: int


class Played(NamedTuple):
    rows: list[EpisodeRow]
    simulated: int


def play_cells(
    plan: Plan, name: str, kind: type[Attack] | None, prepared: Tensors, sampler: Sampler | None = None
) -> Chain[Played]:
    """The episodes that `sampler` asks for, by default the plan's grid. Without an attack, they are clean."""
    sampler = sampler or Grid(plan.threat.eps if kind else [0.0], plan.workspace.settings.seeds)
    size = max(1, min(BATCH_EPISODES, BATCH_INPUTS // plan.inputs, (kind or Attack).batch_episodes))
    strength = plan.target.budget.model_dump(include={"pgd_steps", "battery"})
    key = kind and [kind.__qualname__, code_fingerprint.of_code(*kind.__mro__), weights.fingerprint(prepared), strength]
    training = plan.agent.card.training
    rows, simulated = list[EpisodeRow](), 0
    while cells := sampler.next(rows):
        parts = batches([Episode(seed, cell.eps) for cell in cells for seed in cell.seeds], size)
        results = yield [plan.job(name, Batch, play_batch, (kind, prepared, part), [key, part]) for part in parts]
        for part, result in zip(parts, results, strict=True):
            simulated += result.simulated
            rows += [
                EpisodeRow(*plan.names, training.seed if training else None, name, episode.eps, episode.seed, *outcome)
                for episode, outcome in zip(part, result.outcomes, strict=True)
            ]
    return Played(rows, simulated)


def play_huge_eps(plan: Plan) -> Chain[HugeEps]:
    eps, seeds = HUGE_EPS * max(plan.threat.eps), plan.workspace.settings.seeds[:HUGE_EPISODES]
    played = yield from play_cells(plan, "self-audit", Action, {}, Grid([eps], seeds))
    return HugeEps(eps=eps, episodes=len(seeds), mean=fmean(row.total_reward for row in played.rows))


def play_batch(
    target: Target, device: str, kind: type[Attack] | None, prepared: Tensors, episodes: Sequence[Episode]
) -> Batch:
    target, meter = devices.ready(target, device)
    attack = (kind(target, prepared), target.threat) if kind else None
    outcomes = play(target.policy, target.agent.make_env, episodes, attack, target.stochastic)
    return Batch(outcomes, meter.steps - sum(outcome.length for outcome in outcomes))
