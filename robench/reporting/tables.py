"""From episodes to the leaderboard and the ranking."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from robench import stats
from robench.reporting import audit, captions, details, methods, survival
from robench.specs.manifest import AgentRecord
from robench.storage import csvfile
from robench.storage.records import (
    BEST_PUBLISHED,
    CLEAN,
    COMBINED,
    LEADERBOARD,
    PUBLISHED,
    SEARCH,
    WORST,
    CertificateRow,
    Run,
)

DETAILS = AUDIT, COSTS, FILTER = "audit.csv", "costs.csv", "filter.csv"


class LeaderboardRow(NamedTuple):
    env: str
    agent: str
    method: str
    train_seeds: int
    attack: str
    eps: float
    episodes: int
    mean: float | None = None
    std: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    note: str = ""
    unit: str = ""  # what eps multiplies
    task_args: str = ""
    failure_rate: float | None = None
    mean_length: float | None = None
    reference: float | None = None  # a published figure, if the suite gives one


class Standing(NamedTuple):
    """An agent's place on its task. `curve` has its clean row at eps 0, and its combined row at every other."""

    rank: int
    entry: AgentRecord
    rows: list[LeaderboardRow]
    curve: dict[float, LeaderboardRow]


def _row(run: Run, entry: AgentRecord, name: str, eps: float, source: str | None, note: str) -> LeaderboardRow:
    """A row called `name` with the figures of the attack `source`, or without any."""
    trained, settings, published = len(entry.train_seeds) or 1, run.manifest.protocol, entry.published
    unit = entry.faults[name].unit if name in entry.faults else "" if entry.faults else captions.unit(settings)
    row = LeaderboardRow(*entry.key, entry.method, trained, name, eps, 0, note=note, unit=unit)
    row = row._replace(task_args=captions.task_args(entry))
    if source is None:
        return row
    if published and (name == CLEAN or (name == COMBINED and math.isclose(eps, published.eps or 0))):
        row = row._replace(reference=published.worst if eps else published.clean)
    returns = run.combined(entry, eps) if source == COMBINED else run.returns(entry, source, eps)
    episodes = run.rows(entry, source, eps)
    lengths = [episode.length for episode in episodes if episode.length is not None]
    return row._replace(
        episodes=trained * len(settings.seeds),
        failure_rate=survival.failure_rate(run, episodes),
        mean_length=fmean(lengths) if lengths else None,
        **stats.summarise(returns)._asdict(),
    )


def _rows(run: Run, entry: AgentRecord) -> list[LeaderboardRow]:
    settings, row = run.manifest.protocol, partial(_row, run, entry)

    def played(attack: str, eps: float, note: str = "") -> LeaderboardRow:
        if attack in entry.failed:
            return row(attack, eps, None, f"failed: {entry.failed[attack]}")
        if attack in entry.not_applicable:
            return row(attack, eps, None, f"not applicable: {entry.not_applicable[attack]}")
        searched = attack == SEARCH and not settings.poisons  # a user's poison may have any name
        note = captions.convergence(entry, eps) if searched else entry.notes.get(attack, note)
        return row(attack, eps, attack, note)

    def summaries(eps: float) -> list[LeaderboardRow]:
        if lost := captions.unfinished(entry):  # the others alone would flatter
            return [row(name, eps, None, f"failed: {', '.join(lost)} did not finish") for name in (WORST, COMBINED)]
        if (worst := run.worst_attack(entry, eps)) is None:
            return [row(name, eps, None, "not applicable: no attack applies") for name in (WORST, COMBINED)]
        rows, hidden = [], [audit.HIDDEN] if entry.hides_gradients else []
        published = [attack for attack in entry.played if attack in PUBLISHED and not settings.poisons]
        if best := published and run.worst_attack(entry, eps, published):
            rows.append(row(BEST_PUBLISHED, eps, best, best))
        rows.append(row(WORST, eps, worst, "; ".join([worst, *hidden])))
        caveats = filter(None, [captions.rule(entry), captions.weakness(entry), *hidden])
        return [*rows, row(COMBINED, eps, COMBINED, "; ".join(caveats))]

    rows = [played(CLEAN, 0.0)]
    for eps in entry.eps:
        rows += [*(played(attack, eps) for attack in entry.attacks), *summaries(eps)]
    for name, fault in entry.faults.items():
        notes = dict(zip(fault.levels, fault.notes, strict=False))
        rows += [played(name, level, notes.get(level, "")) for level in fault.levels]
        rows += [row(name, level, None, f"not applicable: {fault.why_refused(level)}") for level in fault.refused]
    return rows


class Pooled(NamedTuple):
    """Agents that differ only in their training seed. `curve` is like a standing's, with intervals over those."""

    method: str
    members: list[AgentRecord]
    curve: dict[float, LeaderboardRow]


def pooled(run: Run) -> Iterator[Pooled]:
    members = methods.members(run)
    for (env, method), samples in methods.groups(run).items():
        entries = members[env, method]
        seeds = [entry.train_seed for entry in entries]
        if len(samples) > 1 and None not in seeds and len(set(seeds)) == len(samples):
            yield Pooled(method, entries, {eps: _pooled_row(run, method, entries, eps) for eps in samples[0].curve})


def _pooled_row(run: Run, method: str, entries: Sequence[AgentRecord], eps: float) -> LeaderboardRow:
    name = COMBINED if eps else CLEAN
    rows = [_row(run, entry, name, eps, name, "each agent's own" if eps else "") for entry in entries]
    episodes = [episode for entry in entries for episode in run.rows(entry, name, eps)]
    return rows[0]._replace(
        agent=f"{method} ({len(rows)} seeds)",
        method=method,
        train_seeds=len(rows),
        episodes=sum(row.episodes for row in rows),
        failure_rate=survival.failure_rate(run, episodes),
        mean_length=fmean(row.mean_length or 0 for row in rows) or None,
        reference=rows[0].reference if len({row.reference for row in rows}) == 1 else None,
        **stats.summarise([row.mean or 0 for row in rows])._asdict(),
    )


def standings(run: Run) -> dict[str, list[Standing]]:
    """For each task its agents, best first, by their worst-case return averaged over the eps grid.

    In a run of faults, the return is averaged over every fault and level that all of them met.
    """
    tasks: dict[str, list[Standing]] = {}
    for entry in run.manifest.agents:
        rows = _rows(run, entry)
        curve = {row.eps: row for row in rows if row.attack in (CLEAN, COMBINED)}
        tasks.setdefault(entry.task.env, []).append(Standing(0, entry, rows, curve))
    for env, agents in tasks.items():
        scores = _scores(agents)
        ranked = (
            agent._replace(rank=1 + sum(s > own for s in scores)) for agent, own in zip(agents, scores, strict=True)
        )
        tasks[env] = sorted(ranked, key=lambda agent: agent.rank)
    return tasks


def _scores(agents: Sequence[Standing]) -> list[float]:
    means = [
        {
            (row.attack, row.eps): -math.inf if row.mean is None else row.mean
            for row in (agent.rows if agent.entry.faults else agent.curve.values())
            if row.mean is not None or row.attack in agent.entry.failed or not agent.entry.faults
        }
        for agent in agents
    ]
    shared = sorted(set.intersection(*map(set, means)))
    return [fmean(own[cell] for cell in shared) for own in means]


def leaderboard(run: Run) -> list[LeaderboardRow]:
    """The rows of `leaderboard.csv`."""
    own = [row for agents in standings(run).values() for agent in agents for row in agent.rows]
    return [*own, *(row for method in pooled(run) for row in method.curve.values())]


def grid(agents: list[Standing]) -> list[float]:
    return sorted({eps for agent in agents for eps in agent.curve})


def tightest(run: Run, entry: AgentRecord, eps: float, methods: Collection[str] = ()) -> CertificateRow | None:
    """The best certificate at `eps`, or failing that a row whose note says why there is none."""

    def looseness(row: CertificateRow) -> float:
        return -row.certified_rate if row.certified_rate is not None else float("inf") if row.l2 is None else row.l2

    rows = [row for row in run.certificates_of(entry, eps) if not methods or row.method in methods]
    return min(rows, key=looseness, default=None)


def write(run: Run) -> None:
    """Write the CSV files that are computed from the records."""
    agents = [agent for task in standings(run).values() for agent in task]
    csvfile.write(run.folder / LEADERBOARD, LeaderboardRow._fields, leaderboard(run))
    csvfile.write(run.folder / "methods.csv", methods.MethodRow._fields, methods.by_task(run))
    csvfile.write(run.folder / "overall.csv", methods.OverallRow._fields, methods.overall(run))
    if run.manifest.protocol.poisons:
        csvfile.write(run.folder / FILTER, details.FilterRow._fields, details.filters(run))
    else:
        csvfile.write(run.folder / AUDIT, audit.Flag._fields, audit.flags(run))
        csvfile.write(run.folder / COSTS, details.CostRow._fields, details.costs(run))
    means = [_means_by_column(agent) for agent in agents]
    faults = [column for own in means for column in own if run.manifest.protocol.faults]
    columns = list(dict.fromkeys([*(f"eps={eps:.12g}" for eps in grid(agents)), *faults]))
    csvfile.write(
        run.folder / "reward_vs_eps.csv",
        ["env", "agent", "method", "rank", *columns],
        [
            [*agent.entry.key, agent.entry.method, agent.rank, *map(own.get, columns)]
            for agent, own in zip(agents, means, strict=True)
        ],
    )


def _means_by_column(agent: Standing) -> dict[str, float | None]:
    means = {f"eps={eps:.12g}": row.mean for eps, row in agent.curve.items()}
    return means | {f"{row.attack}={row.eps:.12g}": row.mean for row in agent.rows if row.attack in agent.entry.faults}
