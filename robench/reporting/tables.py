"""From episodes to the leaderboard and the ranking."""

from collections.abc import Collection, Iterator
from statistics import fmean
from typing import NamedTuple

from robench import stats
from robench.reporting import audit, captions, details, methods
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


class Standing(NamedTuple):
    """An agent's place on its task. `curve` has its clean row at eps 0, and its combined row at every other."""

    rank: int
    entry: AgentRecord
    rows: list[LeaderboardRow]
    curve: dict[float, LeaderboardRow]


def _rows(run: Run, entry: AgentRecord) -> list[LeaderboardRow]:
    trained, settings = len(entry.train_seeds) or 1, run.manifest.protocol

    def row(attack: str, eps: float, returns: list[float] | None, note: str) -> LeaderboardRow:
        empty = LeaderboardRow(*entry.key, entry.method, trained, attack, eps, 0)
        empty = empty._replace(note=note, unit=captions.unit(settings), task_args=captions.task_args(entry))
        if returns is None:
            return empty
        return empty._replace(episodes=trained * len(settings.seeds), **stats.summarise(returns)._asdict())

    def played(attack: str, eps: float) -> LeaderboardRow:
        if attack in entry.failed:
            return row(attack, eps, None, f"failed: {entry.failed[attack]}")
        if attack in entry.not_applicable:
            return row(attack, eps, None, f"not applicable: {entry.not_applicable[attack]}")
        searched = attack == SEARCH and not settings.poisons  # a user's poison may have any name
        note = captions.convergence(entry, eps) if searched else entry.notes.get(attack, "")
        return row(attack, eps, run.returns(entry, attack, eps), note)

    def summaries(eps: float) -> list[LeaderboardRow]:
        if lost := captions.unfinished(entry):  # the others alone would flatter
            return [row(name, eps, None, f"failed: {', '.join(lost)} did not finish") for name in (WORST, COMBINED)]
        if (worst := run.worst_attack(entry, eps)) is None:
            return [row(name, eps, None, "not applicable: no attack applies") for name in (WORST, COMBINED)]
        rows, hidden = [], [audit.HIDDEN] if entry.hides_gradients else []
        published = [attack for attack in entry.played if attack in PUBLISHED and not settings.poisons]
        if best := published and run.worst_attack(entry, eps, published):
            rows.append(row(BEST_PUBLISHED, eps, run.returns(entry, best, eps), best))
        rows.append(row(WORST, eps, run.returns(entry, worst, eps), "; ".join([worst, *hidden])))
        caveats = filter(None, [captions.rule(entry), captions.weakness(entry), *hidden])
        return [*rows, row(COMBINED, eps, run.combined(entry, eps), "; ".join(caveats))]

    rows = [played(CLEAN, 0.0)]
    for eps in entry.eps:
        rows += [*(played(attack, eps) for attack in entry.attacks), *summaries(eps)]
    return rows


def _pooled(run: Run) -> Iterator[LeaderboardRow]:
    """Clean and combined rows over the agents that differ only in their training seed, with intervals over those."""
    members = methods.members(run)
    for (env, method), samples in methods.groups(run).items():
        seeds = [entry.train_seed for entry in members[env, method]]
        if len(samples) > 1 and None not in seeds and len(set(seeds)) == len(samples):
            start, episodes = (
                (env, f"{method} ({len(seeds)} seeds)", method, len(seeds)),
                len(run.manifest.protocol.seeds),
            )
            for eps in samples[0].curve:
                summary = stats.summarise([sample.curve[eps] for sample in samples])
                yield LeaderboardRow(
                    *start,
                    COMBINED if eps else CLEAN,
                    eps,
                    len(seeds) * episodes,
                    *summary,
                    "each agent's own" if eps else "",
                    captions.unit(run.manifest.protocol),
                    captions.task_args(members[env, method][0]),
                )


def standings(run: Run) -> dict[str, list[Standing]]:
    """For each task its agents, best first, by their worst-case return averaged over the eps grid."""
    tasks: dict[str, list[Standing]] = {}
    for entry in run.manifest.agents:
        rows = _rows(run, entry)
        curve = {row.eps: row for row in rows if row.attack in (CLEAN, COMBINED)}
        tasks.setdefault(entry.task.env, []).append(Standing(0, entry, rows, curve))
    for env, agents in tasks.items():
        shared = set.intersection(*(set(agent.curve) for agent in agents))
        scores = [_score(agent, shared) for agent in agents]
        ranked = (
            agent._replace(rank=1 + sum(s > own for s in scores)) for agent, own in zip(agents, scores, strict=True)
        )
        tasks[env] = sorted(ranked, key=lambda agent: agent.rank)
    return tasks


def _score(agent: Standing, grid: set[float]) -> float:
    means = [agent.curve[eps].mean for eps in sorted(grid)]
    return fmean(-float("inf") if mean is None else mean for mean in means)


def leaderboard(run: Run) -> list[LeaderboardRow]:
    """The rows of `leaderboard.csv`."""
    return [*(row for agents in standings(run).values() for agent in agents for row in agent.rows), *_pooled(run)]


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
    values = grid(agents)
    csvfile.write(
        run.folder / "reward_vs_eps.csv",
        ["env", "agent", "method", "rank", *(f"eps={eps:.12g}" for eps in values)],
        [
            [*agent.entry.key, agent.entry.method, agent.rank]
            + [agent.curve[eps].mean if eps in agent.curve else None for eps in values]
            for agent in agents
        ],
    )
