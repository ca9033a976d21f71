"""The jobs that certify a smoothed agent's return, and that attack the same agent within the same budgets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

import torch

from robench import stats
from robench.attacks import GradientAttack, Target
from robench.attacks.paced import Pace, Paced
from robench.certificates import smoothing
from robench.envs import snapshots
from robench.nn import weights
from robench.nn.weights import Tensors
from robench.rollout import HIDDEN_SEEDS, Episode, Outcome, play
from robench.runner import devices, preparing
from robench.runner.execution.jobs import Chain, Job, open_store
from robench.runner.execution.schedule import complete
from robench.runner.execution.workers import Workers
from robench.runner.plan import Plan, batches
from robench.runner.playing import BATCH_EPISODES, BATCH_INPUTS
from robench.specs.smoothing import Smoothing
from robench.storage.smoothing import BETWEEN_NOTES, SmoothingRow
from robench.threats.smoothed import Smoothed

ATTACKS = ("critic", "sarsa", "action", "pgd")  # those that apply to an agent pick the directions
PIECES = (1, 8, 64)
URGENCY_EPISODES = 4
NO_LEAST = "the mean needs the least possible return; give --least-return"
TOO_FEW = "the median needs more episodes, or a smaller eps"
FALSIFIED = "no certificate: attacked episodes fell below it, so the episodes may not be independent"


class _Attack(NamedTuple):
    name: str
    kind: type[GradientAttack]
    prepared: Tensors
    pace: Pace

    @property
    def key(self) -> list[object]:
        return [self.name, weights.fingerprint(self.prepared), self.pace]


class _Batch(NamedTuple):
    outcomes: list[Outcome]


class _Paces(NamedTuple):
    paces: list[Pace]


def certify(plans: Sequence[Plan], settings: Smoothing, budgets: Sequence[float]) -> list[SmoothingRow]:
    """A row for each plan and budget. The plans share a workspace, whose finished jobs are not done again."""
    workspace = plans[0].workspace
    open_store(workspace.folder)
    workers = Workers(workspace.resources, (plan.agent.card.task.env for plan in plans))
    chains = [_both_sides(plan, settings, budgets) for plan in plans]
    return [row for rows in complete(chains, workers, "smoothing") for row in rows]


def _both_sides(plan: Plan, settings: Smoothing, budgets: Sequence[float]) -> Chain[list[SmoothingRow]]:
    first, sigma, least = plan.workspace.settings.seed, settings.sigma, _least_return(plan, settings)
    noise_std = tuple(float(f"{sigma * weight:.9g}") for weight in plan.threat.scale.state)
    (outcomes,) = yield from _play(plan, sigma, [(None, 0.0)], range(first, first + settings.episodes))
    returns = _returns(outcomes)
    bounds = {eps: smoothing.certify(returns, eps / sigma, settings.confidence, least) for eps in budgets}

    count = settings.episodes if settings.attacked_episodes is None else settings.attacked_episodes
    attacked, name = {0.0: returns}, ""
    if count and (positive := [eps for eps in budgets if eps > 0]):
        steps = math.ceil(fmean(outcome.length for outcome in outcomes))
        candidates = yield from _candidates(plan, sigma, max(positive), steps)
        if candidates:
            best = yield from _most_harmful(plan, sigma, max(positive), candidates, count)
            played = yield from _play(plan, sigma, [(best, eps) for eps in positive], range(first, first + count))
            attacked |= dict(zip(positive, map(_returns, played), strict=True))
            name = f"{best.name}, on {best.pace.describe()}"
    for values in attacked.values():
        smoothing.check_least(values, least)
    falsified = any(smoothing.contradicts(attacked[eps], bounds[eps]) for eps in budgets if eps in attacked)

    def row(eps: float) -> SmoothingRow:
        certified = smoothing.SmoothedBounds(None, None) if falsified else bounds[eps]
        missing = [why for why, value in zip((NO_LEAST, TOO_FEW), certified, strict=True) if value is None]
        found = SmoothingRow(
            *plan.names,
            sigma=sigma,
            eps=eps,
            episodes=len(returns),
            confidence=settings.confidence,
            smoothed_return=fmean(returns),
            certified_mean=certified.mean,
            certified_median=certified.median,
            smoothed_median=median(returns),
            least_return=least,
            units=plan.workspace.settings.units,
            note=FALSIFIED if falsified else BETWEEN_NOTES.join(missing),
            noise_std=noise_std,
            limits=plan.threat.limits,
        )
        return _with_attack(found, attacked[eps], name if eps else "") if eps in attacked else found

    return list(map(row, budgets))


def _with_attack(row: SmoothingRow, returns: Sequence[float], attack: str) -> SmoothingRow:
    summary = stats.summarise(returns)
    return row._replace(
        attacked_episodes=len(returns),
        attacked_mean=summary.mean,
        attacked_ci_low=summary.ci_low,
        attacked_ci_high=summary.ci_high,
        attacked_median=median(returns),
        attack=attack,
    )


def _least_return(plan: Plan, settings: Smoothing) -> float | None:
    if settings.least_return is not None:
        return settings.least_return
    with plan.agent.make_env() as env:
        env.reset(seed=0)
        time_limit = snapshots.steps_left(env)
    return smoothing.least_return(plan.threat.floor, time_limit)


def _returns(outcomes: Sequence[Outcome]) -> list[float]:
    return [outcome.total_reward for outcome in outcomes]


def _candidates(plan: Plan, sigma: float, eps: float, steps: int) -> Chain[list[_Attack]]:
    """Each attack that applies, at each pace that suits episodes of about this many `steps`."""
    candidates = []
    for name, kind in plan.attacks.items():
        if name not in plan.not_applicable:
            assert issubclass(kind, GradientAttack)
            prepared = yield from preparing.prepare(plan, kind)
            watcher = _Attack(name, kind, prepared.tensors, Pace(1, math.inf, eps))
            key = [watcher.key[:-1], sigma, eps, steps]
            (found,) = yield [plan.job(f"pacing {name}", _Paces, _find_paces, (watcher, sigma, eps, steps), key)]
            candidates += [watcher._replace(pace=pace) for pace in found.paces]
    return candidates


def _most_harmful(plan: Plan, sigma: float, eps: float, candidates: list[_Attack], episodes: int) -> Chain[_Attack]:
    """Successive halving, in about this many `episodes`, on seeds that are never reported."""
    totals, left = [0.0] * len(candidates), list(range(len(candidates)))
    rounds, first = max(1, math.ceil(math.log(len(candidates), 3))), HIDDEN_SEEDS + URGENCY_EPISODES
    while len(left) > 1:
        seeds = range(first, first + max(2, episodes // (rounds * len(left))))
        played = yield from _play(plan, sigma, [(candidates[index], eps) for index in left], seeds)
        for index, outcomes in zip(left, played, strict=True):
            totals[index] += sum(_returns(outcomes))
        left, first = sorted(left, key=totals.__getitem__)[: math.ceil(len(left) / 3)], seeds.stop
    return candidates[left[0]]


def _play(
    plan: Plan, sigma: float, cells: Sequence[tuple[_Attack | None, float]], seeds: Sequence[int]
) -> Chain[list[list[Outcome]]]:
    """The outcomes on `seeds` for each attack and budget."""
    parts = batches(seeds, max(1, min(BATCH_EPISODES, BATCH_INPUTS // plan.inputs)))
    jobs: list[Job] = []
    for attack, eps in cells:
        title = f"smoothed, {attack.name}" if attack else "smoothed"
        key = attack and attack.key, plan.target.budget.pgd_steps, sigma, eps
        jobs += [plan.job(title, _Batch, _play_smoothed, (attack, sigma, eps, part), [key, part]) for part in parts]
    results = yield jobs
    return [[outcome for batch in own for outcome in batch.outcomes] for own in batches(results, len(parts))]


def _played(
    target: Target, device: str, attack: _Attack | None, sigma: float, eps: float, seeds: Sequence[int]
) -> tuple[list[Outcome], Paced | None]:
    model, episodes = Smoothed(target.threat, sigma), [Episode(seed, eps) for seed in seeds]
    target = replace(devices.ready(target, device)[0], threat=model.per_step)
    paced = Paced(attack.kind(target, attack.prepared), attack.pace, episodes) if attack else None
    return play(target.policy, target.agent.make_env, episodes, (paced, model), target.stochastic), paced


def _play_smoothed(
    target: Target, device: str, attack: _Attack | None, sigma: float, eps: float, seeds: Sequence[int]
) -> _Batch:
    return _Batch(_played(target, device, attack, sigma, eps, seeds)[0])


def _find_paces(target: Target, device: str, watcher: _Attack, sigma: float, eps: float, steps: int) -> _Paces:
    """A threshold lets through about twice as many steps as there are pieces, so that most episodes spend them all."""
    paced = _played(target, device, watcher, sigma, eps, range(HIDDEN_SEEDS, HIDDEN_SEEDS + URGENCY_EPISODES))[1]
    assert paced is not None
    falling = torch.cat(paced.urgencies).nan_to_num(0).sort(descending=True).values
    paces = [Pace(pieces) for pieces in (*PIECES[:2], steps) if pieces <= steps]
    thresholds = {pieces: falling[2 * pieces * len(falling) // steps] for pieces in PIECES if 2 * pieces < steps}
    paces += [Pace(pieces, float(threshold), watcher.pace.radius) for pieces, threshold in thresholds.items()]
    return _Paces(list(dict.fromkeys(paces)))
