"""The jobs that certify an agent's return. Attacks tell them where to stop, and they tell the search where to look."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from robench.attacks import Target
from robench.certificates import maps, returns
from robench.certificates.maps import MapFiles
from robench.runner import certification
from robench.runner.certification import ReturnCertificates
from robench.runner.episodes import Episodes, StoredEpisode, reading
from robench.runner.execution.jobs import Attached, Chain
from robench.runner.plan import Plan, batches
from robench.specs.suite import Budget, RewardFloor
from robench.storage.records import ReturnRow


def certify_returns(plan: Plan, budget: Budget, known: Episodes) -> Chain[tuple[ReturnCertificates, MapFiles]]:
    """Certify each seed at each eps, and give the maps that the searches have drawn, unless there is any doubt.

    State that a task's snapshots miss may show in one job only. No seed or eps then gets a certificate.
    """
    settings = plan.workspace.settings
    floor = plan.threat.floor
    usable = known.under(plan.target.threat).where(lambda played: plan.deterministic and not played.drew)
    jobs = []
    files: MapFiles = {}
    for eps in plan.threat.eps:
        lowest = usable.worst_case(eps, per_seed=True)
        for seeds in batches(settings.seeds, certification.CERTIFIED_EPISODES):
            episodes = [episode for episode in lowest if episode.seed in seeds]
            arguments = eps, seeds, settings.bounds, floor
            given = [episode.key for episode in episodes]
            key = eps, seeds, settings.bounds, floor and floor.plain(), budget.search_nodes, given
            job = plan.job(f"certified return at {eps:.4g}", ReturnCertificates, _bound_returns, arguments, key, budget)
            job = reading(job, episodes, partial(_as_courses, episodes))
            seconds = len(seeds) * plan.subject.speed.of_certified_return(budget)
            attachment = job.file.with_suffix(".npz")
            jobs.append(replace(job, attachment=attachment, cost=seconds))
            files |= {(eps, seed): attachment for seed in seeds}
    results: list[ReturnCertificates] = yield jobs

    env, agent = plan.subject.names
    rows = [row._replace(env=env, agent=agent) for found in results for row in found.rows]
    note = next((found.hidden_state for found in results if found.hidden_state), "")
    if note:
        rows = [row._replace(certified_return=None, exhaustive=None, note=note) for row in rows]
    falsified = any(found.falsified for found in results)
    return ReturnCertificates(rows, falsified, note), {} if falsified or note else files


def _as_courses(episodes: Sequence[StoredEpisode]) -> tuple[list[returns.Course]]:
    return ([returns.Course.of(episode.track().actions, episode.outcome.total_reward) for episode in episodes],)


def _bound_returns(
    target: Target,
    device: str,
    eps: float,
    seeds: Sequence[int],
    methods: Sequence[str],
    floor: RewardFloor | None,
    attacked: Sequence[returns.Course],
) -> Attached:
    if target.stochastic or target.policy.draws is not None:
        note = certification.SAMPLED if target.stochastic else certification.DRAWN
        refused = [ReturnRow("", "", eps, seed, note=note) for seed in seeds]
        return Attached(ReturnCertificates(refused, False), maps.pack({}))
    policy, threat = certification.placed(target, device)
    agent = replace(target.agent, policy=policy)
    report = returns.certify(agent, threat, eps, seeds, methods, floor, target.budget.search_nodes, attacked)
    rows = [ReturnRow("", "", eps, seed, **row) for seed, row in zip(seeds, report.rows, strict=True)]
    drawn = maps.pack(dict(zip(seeds, report.maps, strict=False)))
    return Attached(ReturnCertificates(rows, report.falsified, report.hidden_state), drawn)
