"""The ranking of a run's agents, and the CSV files that are computed from its records."""

import math
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from robench.reporting import audit, breaking, captions, comparisons, details, methods
from robench.reporting.grouping import grouped
from robench.reporting.rows import AgentRows, LeaderboardRow, with_figures
from robench.specs.faced import COMBINED, FacedThreat
from robench.specs.manifest import AgentRecord
from robench.storage import csvfile
from robench.storage.records import CLEAN, LEADERBOARD, Cell, CertificateRow, Run

AUDIT = "audit.csv"
COSTS = "costs.csv"
FILTER = "filter.csv"
Curve = dict[float, LeaderboardRow]  # the clean row at 0, and a threat's row at each other level


class Standing(NamedTuple):
    """An agent's place on its task. `score` is its mean over the attacked returns."""

    entry: AgentRecord
    threats: list[FacedThreat]
    rows: dict[Cell, LeaderboardRow]
    only_falls: bool  # whether each of its failures is a fall, and none a goal that was missed in time
    rank: int | None = None
    score: float = 0.0

    @property
    def clean(self) -> LeaderboardRow:
        return self.rows[CLEAN, 0.0]

    def curve(self, name: str) -> Curve:
        return {0.0: self.clean} | {eps: row for (attack, eps), row in self.rows.items() if attack == name and eps}

    def has_failed(self, name: str) -> bool:
        """Tell whether work that the row `name` needs did not finish."""
        return name in self.entry.failed or (name == COMBINED and bool(captions.unfinished(self.entry)))

    def attacked_means(self) -> dict[Cell, float]:
        """Give its mean return under each threat and level above 0. Work that failed counts as the lowest."""
        means = {}
        for threat in self.threats:
            for level in filter(None, threat.levels):
                if (mean := self.rows[threat.name, level].mean) is not None:
                    means[threat.name, level] = mean
                elif self.has_failed(threat.name):
                    means[threat.name, level] = -math.inf
        return means


def standings(run: Run) -> dict[str, list[Standing]]:
    """List each task's agents, best first."""
    tasks: dict[str, list[Standing]] = {}
    missed = {(row.env, row.agent) for row in run.episodes if run.failed(row) and not run.fell(row)}
    for entry in run.manifest.agents:
        rows = {(row.attack, row.eps): row for row in AgentRows(run, entry)}
        agent = Standing(entry, entry.threats(run.manifest.protocol), rows, only_falls=entry.key not in missed)
        tasks.setdefault(entry.task.env, []).append(agent)
    return {env: _ranked_by_release(agents) for env, agents in tasks.items()}


def _ranked_by_release(agents: Sequence[Standing]) -> list[Standing]:
    """Order the agents. Each release has attacks of its own, so only that with most agents gets ranks."""
    releases = grouped(agents, lambda agent: agent.entry.release)
    ranks = {agent.entry.key: agent.rank for agent in _ranked(max(releases.values(), key=len))}
    return [agent._replace(rank=ranks.get(agent.entry.key)) for agent in _ranked(agents)]


def _ranked(agents: Sequence[Standing]) -> list[Standing]:
    """Rank by the mean over the threats and levels that all the agents met. The clean return only breaks ties."""
    means = [agent.attacked_means() for agent in agents]
    shared = [cell for cell in set().union(*means) if all(cell in own for own in means if own)]
    scores = [fmean(own[cell] for cell in shared or own) if own else -math.inf for own in means]
    cleans = [-math.inf if agent.clean.mean is None else agent.clean.mean for agent in agents]
    keys = list(zip(scores, cleans, strict=True))
    ranked = [
        agent._replace(rank=1 + sum(other > key for other in keys), score=key[0])
        for agent, key in zip(agents, keys, strict=True)
    ]
    return sorted(ranked, key=lambda agent: agent.rank or 0)


def threats_of(agents: Sequence[Standing]) -> list[FacedThreat]:
    """List the threats that any of these agents faced, each with all the levels and adversaries that it had."""
    found: dict[str, FacedThreat] = {}
    for agent in agents:
        for threat in agent.threats:
            known = found.get(threat.name, threat)
            levels = tuple(sorted({*known.levels, *threat.levels}))
            adversaries = tuple(dict.fromkeys(known.adversaries + threat.adversaries))
            about = threat.about.model_copy(update={"levels": levels})
            found[threat.name] = threat._replace(about=about, adversaries=adversaries)
    return list(found.values())


class Pooled(NamedTuple):
    """Agents that differ only in their training seed. The intervals of `curve` are over those seeds."""

    method: str
    members: list[AgentRecord]
    curve: Curve


def pooled(run: Run) -> Iterator[Pooled]:
    for (_, method), samples in methods.groups(run).items():
        entries = [sample.entry for sample in samples]
        seeds = {entry.train_seed for entry in entries} - {None}
        if len(seeds) == len(samples) > 1:
            yield Pooled(method, entries, {eps: _pooled_row(run, method, entries, eps) for eps in samples[0].curve})


def _pooled_row(run: Run, method: str, entries: Sequence[AgentRecord], eps: float) -> LeaderboardRow:
    name = COMBINED if eps else CLEAN
    rows = [AgentRows(run, entry).measured(name, eps, name, "each agent's own" if eps else "") for entry in entries]
    labelled = rows[0]._replace(
        agent=f"{method} ({len(rows)} seeds)",
        method=method,
        train_seeds=len(rows),
        episodes=sum(row.episodes for row in rows),
        unit=run.manifest.protocol.unit,
        reference=rows[0].reference if len({row.reference for row in rows}) == 1 else None,
    )
    return with_figures(labelled, run, entries, name, [row.mean or 0 for row in rows])


def leaderboard(run: Run) -> list[LeaderboardRow]:
    """List the rows of `leaderboard.csv`."""
    own = [row for agents in standings(run).values() for agent in agents for row in agent.rows.values()]
    return [*own, *(row for method in pooled(run) for row in method.curve.values())]


def tightest(run: Run, entry: AgentRecord, eps: float, methods: Collection[str] = ()) -> CertificateRow | None:
    """Pick the best certificate at `eps`, or failing that a row whose note says why there is none."""

    def looseness(row: CertificateRow) -> float:
        return -row.certified_rate if row.certified_rate is not None else float("inf") if row.l2 is None else row.l2

    rows = [row for row in run.certificates_of(entry, eps) if not methods or row.method in methods]
    return min(rows, key=looseness, default=None)


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def csv_tables(run: Run) -> dict[str, Table]:
    """Compute the tables that follow from the records, by the names of their files."""
    found = {
        LEADERBOARD: Table(LeaderboardRow._fields, leaderboard(run)),
        "methods.csv": Table(methods.MethodRow._fields, methods.by_task(run)),
        comparisons.COMPARISONS: Table(comparisons.ComparisonRow._fields, comparisons.rows(run)),
        "overall.csv": Table(methods.OverallRow._fields, methods.overall(run)),
        "reward_vs_eps.csv": _reward_vs_eps(run),
    }
    if run.manifest.protocol.poisons:
        found[FILTER] = Table(details.FilterRow._fields, details.filters(run))
    else:
        found[AUDIT] = Table(audit.Flag._fields, audit.flags(run))
        found[COSTS] = Table(details.CostRow._fields, details.costs(run))
    if any(entry.eps for entry in run.manifest.agents) and not run.manifest.protocol.poisons:
        found[breaking.BREAKING_CSV] = Table(breaking.Breaking._fields, breaking.rows(run))
    return found


def write(run: Run) -> None:
    for name, table in csv_tables(run).items():
        csvfile.write(run.folder / name, table.columns, table.rows)


def _reward_vs_eps(run: Run) -> Table:
    """Make a column for each eps of the run, in rising order, and one for each other threat and level."""
    agents = [agent for task in standings(run).values() for agent in task]
    means = [_means_by_column(agent) for agent in agents]
    grid = sorted({0.0, *(eps for agent in agents for eps in agent.entry.eps)})
    columns = list(dict.fromkeys([*(f"eps={eps:.12g}" for eps in grid), *(name for own in means for name in own)]))
    rows = []
    for agent, own in zip(agents, means, strict=True):
        rows.append([*agent.entry.key, agent.entry.method, agent.rank, *map(own.get, columns)])
    return Table(["env", "agent", "method", "rank", *columns], rows)


def _means_by_column(agent: Standing) -> dict[str, float | None]:
    prefixes = {CLEAN: "eps"} | {threat.name: "eps" if threat.combined else threat.name for threat in agent.threats}
    return {f"{prefixes[name]}={eps:.12g}": row.mean for (name, eps), row in agent.rows.items() if name in prefixes}
