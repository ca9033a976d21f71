"""Training methods, over the agents that share one: on each task, and ranked over all tasks."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from robench import stats
from robench.reporting import captions
from robench.specs.manifest import AgentRecord
from robench.storage.records import CLEAN, Run

UNKNOWN_METHODS = ("user", "ddpg-imported")  # labels that say nothing of how an agent was trained


class Sample(NamedTuple):
    """One training run: its clean mean return at eps 0, and its worst at every other."""

    agent: str
    curve: dict[float, float]


class MethodRow(NamedTuple):
    """The interval is the IQM's, over training runs. The median agent is that of the worst cases' average over eps."""

    env: str
    method: str
    train_seeds: int
    eps: float
    median_agent: str
    median_agent_mean: float
    iqm: float
    ci_low: float | None
    ci_high: float | None


class OverallRow(NamedTuple):
    """`score` is the mean over tasks of the normalised worst case. A method that lacks a task has no rank."""

    rank: int | None
    method: str
    tasks: int
    agents: int
    score: float
    iqm: float
    ci_low: float | None
    ci_high: float | None


def _samples(run: Run, entry: AgentRecord) -> Iterator[Sample]:
    samples = {0.0: run.returns(entry, CLEAN, 0)} | {eps: run.combined(entry, eps) for eps in entry.eps}
    means = samples if entry.train_seeds else {eps: [fmean(returns)] for eps, returns in samples.items()}
    names = [f"{entry.agent}, seed {seed}" for seed in entry.train_seeds] or [entry.agent]
    yield from (Sample(name, {eps: means[eps][index] for eps in means}) for index, name in enumerate(names))


def members(run: Run) -> dict[tuple[str, str], list[AgentRecord]]:
    """The agents of each task and method. Recipes that differ in more than the seed count as different methods."""
    found: dict[tuple[str, str], list[AgentRecord]] = {}
    for entry in run.manifest.agents:
        peers = [e for e in run.manifest.agents if (e.task.env, e.method) == (entry.task.env, entry.method)]
        method = entry.agent if entry.method in UNKNOWN_METHODS else entry.method
        if entry.train_settings and len({peer.train_settings for peer in peers} - {None}) > 1:
            method += f" (recipe {entry.train_settings[:6]})"
        if any(peer.task.args != entry.task.args for peer in peers):
            method += f" ({captions.task_args(entry) or 'no task arguments'})"
        found.setdefault((entry.task.env, method), []).append(entry)
    return found


def groups(run: Run) -> dict[tuple[str, str], list[Sample]]:
    """The training runs of each task and method, over the values of eps that all of that task's agents met.

    A method is left out if any of its agents lacks results, since the others alone might flatter it. Faults have
    no one worst case, so a run of them has no groups.
    """
    found: dict[tuple[str, str], list[Sample]] = {}
    for (env, method), entries in () if run.manifest.protocol.faults else members(run).items():
        shared = sorted(set.intersection(*({0.0, *e.eps} for e in run.manifest.agents if e.task.env == env)))
        if not any(entry.failed or (entry.eps and not entry.played) for entry in entries):
            samples = (sample for entry in entries for sample in _samples(run, entry))
            found[env, method] = [Sample(name, {eps: curve[eps] for eps in shared}) for name, curve in samples]
    return found


def _median(samples: Sequence[Sample]) -> Sample:
    return samples[median_low((fmean(sample.curve.values()), index) for index, sample in enumerate(samples))[1]]


def by_task(run: Run) -> list[MethodRow]:
    return [
        MethodRow(env, method, len(samples), eps, (median := _median(samples)).agent, median.curve[eps], *figures)
        for (env, method), samples in groups(run).items()
        for eps in samples[0].curve
        for figures in [stats.stratified_iqm([[sample.curve[eps] for sample in samples]])]
    ]


def overall(run: Run) -> list[OverallRow]:
    """Over the tasks whose suite gives a random policy's return and a reference."""
    spans = {entry.task.env: entry.span for entry in run.manifest.agents if entry.span}
    scores: dict[str, list[list[float]]] = {}
    for (env, method), samples in groups(run).items():
        if env in spans:
            low, high = spans[env]
            scores.setdefault(method, []).append([(fmean(s.curve.values()) - low) / (high - low) for s in samples])
    means = {method: fmean(map(fmean, tasks)) for method, tasks in scores.items()}
    whole = [means[method] for method, tasks in scores.items() if len(tasks) == len(spans)]
    rows = [
        OverallRow(
            1 + sum(other > means[method] for other in whole) if len(tasks) == len(spans) else None,
            method, len(tasks), sum(map(len, tasks)), means[method], *stats.stratified_iqm(tasks),
        )
        for method, tasks in scores.items()
    ]  # fmt: skip
    return sorted(rows, key=lambda row: (row.rank is None, -row.score))
