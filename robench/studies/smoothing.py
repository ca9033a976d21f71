"""The jobs that certify a smoothed agent's return, and that attack the same agent within the same budgets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median

import torch

from robench import stats
from robench.attacks import Target
from robench.attacks.paced import Pace, Paced
from robench.certificates import smoothing
from robench.envs import snapshots
from robench.rollout import HIDDEN_SEEDS, Episode, play
from robench.runner import Adversary, Cell, devices, evaluate, preparation, workers_for
from robench.runner.execution.jobs import Chain, together
from robench.runner.execution.schedule import complete
from robench.runner.line_up import batteries_of
from robench.runner.plan import Plan
from robench.specs.faced import RowName
from robench.specs.smoothing import Smoothing
from robench.storage.smoothing import BETWEEN_NOTES, SmoothingRow
from robench.threats.smoothed import Smoothed

ATTACKS = ("critic", "sarsa", "action", "pgd")  # those that apply to an agent pick the directions
PIECES = (1, 8, 64)
URGENCY_EPISODES = 4
NO_LEAST = "the mean needs the least possible return; give --least-return"
TOO_FEW = "the median needs more episodes, or a smaller eps"
FALSIFIED = "no certificate: attacked episodes fell below it, so the episodes may not be independent"


@dataclass(frozen=True, eq=False)
class PacedAdversary(Adversary):
    """A gradient attack that spends one budget over the episode, at a `pace`."""

    pace: Pace = field(kw_only=True)

    def key(self) -> object:
        return [super().key(), self.pace]

    def begin(self, target: Target, episodes: Sequence[Episode]) -> Paced:
        per_step = replace(target, threat=replace(target.threat, norm="l2"))
        return Paced(super().begin(per_step, episodes), self.pace, episodes)


def certify(plans: Sequence[Plan], settings: Smoothing, budgets: Sequence[float]) -> list[SmoothingRow]:
    """A row for each plan and budget. The plans share a workspace, whose finished jobs are not done again."""
    chains = [_both_sides(plan, settings, budgets) for plan in plans]
    return [row for rows in complete(chains, workers_for(plans), "smoothing") for row in rows]


def _both_sides(plan: Plan, settings: Smoothing, budgets: Sequence[float]) -> Chain[list[SmoothingRow]]:
    first = plan.seeds.start
    sigma = settings.sigma
    least = _least_return(plan, settings)
    threat = Smoothed(plan.target.threat, sigma)
    nobody = Adversary(RowName("smoothed"), None, plan.target.budget)
    noise_std = tuple(float(f"{sigma * weight:.9g}") for weight in plan.threat.scale.state)
    (clean,) = yield from evaluate(plan, [Cell(threat, 0.0, nobody, range(first, first + settings.episodes))])
    returns = clean.returns
    bounds = {eps: smoothing.certify(returns, eps / sigma, settings.confidence, least) for eps in budgets}

    count = settings.episodes if settings.attacked_episodes is None else settings.attacked_episodes
    attacked = {0.0: returns}
    name = ""
    if count and (positive := [eps for eps in budgets if eps > 0]):
        steps = math.ceil(fmean(episode.outcome.length for episode in clean.episodes))
        candidates = yield from _candidates(plan, threat, max(positive), steps)
        if candidates:
            best = yield from _most_harmful(plan, threat, max(positive), candidates, count)
            seeds = range(first, first + count)
            chains = [evaluate(plan, [Cell(threat, eps, best, seeds)]) for eps in positive]
            for (played,) in (yield from together(chains)):
                attacked[played.cell.level] = played.returns
            name = f"{best.row.text}, on {best.pace.describe()}"
    for values in attacked.values():
        smoothing.check_least(values, least)
    falsified = any(smoothing.contradicts(attacked[eps], bounds[eps]) for eps in budgets if eps in attacked)

    def row(eps: float) -> SmoothingRow:
        certified = smoothing.SmoothedBounds(None, None) if falsified else bounds[eps]
        missing = [why for why, value in zip((NO_LEAST, TOO_FEW), certified, strict=True) if value is None]
        found = SmoothingRow(
            *plan.subject.names,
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


def _candidates(plan: Plan, threat: Smoothed, eps: float, steps: int) -> Chain[list[PacedAdversary]]:
    """List each attack that applies, at each pace that suits episodes of about this many `steps`."""
    candidates = []
    (battery,) = batteries_of(plan)
    for adversary in battery.adversaries:
        if adversary.obstacle or adversary.row.included:
            continue
        adversary = yield from preparation.prepare(plan, adversary)
        watcher = PacedAdversary(**vars(adversary), pace=Pace(1, math.inf, eps))
        key = [adversary.key(), threat.key, eps, steps]
        job = plan.job(f"pacing {adversary.row.text}", list[Pace], _find_paces, (watcher, threat, steps), key)
        (paces,) = yield [job]
        candidates += [replace(watcher, pace=pace) for pace in paces]
    return candidates


def _most_harmful(
    plan: Plan, threat: Smoothed, eps: float, candidates: Sequence[PacedAdversary], episodes: int
) -> Chain[PacedAdversary]:
    """Choose by successive halving, in about this many `episodes`, on seeds that are never reported."""
    totals: dict[Adversary, float] = dict.fromkeys(candidates, 0.0)
    left = list(candidates)
    rounds = max(1, math.ceil(math.log(len(candidates), 3)))
    first = HIDDEN_SEEDS + URGENCY_EPISODES
    while len(left) > 1:
        seeds = range(first, first + max(2, episodes // (rounds * len(left))))
        for played in (yield from evaluate(plan, [Cell(threat, eps, candidate, seeds) for candidate in left])):
            totals[played.cell.adversary] += sum(played.returns)
        left = sorted(left, key=totals.__getitem__)[: math.ceil(len(left) / 3)]
        first = seeds.stop
    return left[0]


def _find_paces(target: Target, device: str, watcher: PacedAdversary, threat: Smoothed, steps: int) -> list[Pace]:
    """Find paces from how urgent the `watcher` finds each step.

    A threshold lets through about twice as many steps as there are pieces, so that most episodes spend them all.
    """
    target, _ = devices.ready(target, device)
    episodes = [Episode(HIDDEN_SEEDS + index, watcher.pace.radius) for index in range(URGENCY_EPISODES)]
    paced = watcher.begin(target, episodes)
    play(target.policy, target.agent.make_env, episodes, (paced, threat), target.stochastic)
    falling = torch.cat(paced.urgencies).nan_to_num(0).sort(descending=True).values
    paces = [Pace(pieces) for pieces in (*PIECES[:2], steps) if pieces <= steps]
    thresholds = {pieces: falling[2 * pieces * len(falling) // steps] for pieces in PIECES if 2 * pieces < steps}
    paces += [Pace(pieces, float(threshold), watcher.pace.radius) for pieces, threshold in thresholds.items()]
    return list(dict.fromkeys(paces))
