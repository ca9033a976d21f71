"""The self-audit: signs that a run's figures flatter an agent (after Carlini et al., 2019)."""

import math
from collections.abc import Iterator
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from robench import stats
from robench.records import CLEAN, PAST_BOUNDS, PAST_RETURN, ReturnRow, Run
from robench.specs.manifest import Entry

HIDDEN = "the policy hides its gradients, so the attacks estimate them from its outputs and may be weaker"
MATTERS = 0.02  # a difference in return below this share of the clean return is no sign of anything


class Flag(NamedTuple):
    env: str
    agent: str
    flag: str
    eps: float | None
    detail: str


def flags(run: Run) -> list[Flag]:
    observed = [] if run.manifest.protocol.poisons else run.manifest.agents
    return [Flag(entry.task.env, entry.agent, *found) for entry in observed for found in _signs(run, entry)]


def upheld_returns(run: Run) -> list[ReturnRow]:
    """The certified returns, without those of any agent for which one certificate has turned out false."""
    false: dict[tuple[str, str], str] = {}
    claims = {(row.env, row.agent, row.seed): list[ReturnRow]() for row in run.certified_returns}
    for row in run.certified_returns:
        claims[row.env, row.agent, row.seed].append(row)
        if row.note == PAST_RETURN:
            false[row.env, row.agent] = PAST_RETURN
    for episode in run.episodes:
        reached = episode.total_reward + 1e-6 * (1 + abs(episode.total_reward))
        for row in claims.get((episode.env, episode.agent, episode.seed), ()):
            if episode.eps <= row.eps and row.certified_return is not None and reached < row.certified_return:
                false[row.env, row.agent] = PAST_RETURN
    false |= {(row.env, row.agent): PAST_BOUNDS for row in run.certificates if row.note == PAST_BOUNDS}
    return [
        row._replace(certified_return=None, note=note) if (note := false.get((row.env, row.agent))) else row
        for row in run.certified_returns
    ]


def _signs(run: Run, entry: Entry) -> Iterator[tuple[str, float | None, str]]:
    if entry.hides_gradients:
        yield "zero-gradients", None, HIDDEN
    if entry.constant:
        yield "constant-policy", None, "it takes one action in every visited state, so it is robust without being good"
    for eps in entry.eps:
        if any(row.note == PAST_BOUNDS for row in run.certificates_of(entry, eps)):
            yield "past-certificate", eps, "a search moved an output past its bounds"
    if any(row.note == PAST_RETURN for eps in entry.eps for row in run.returns_certified(entry, eps)):
        yield "past-certificate", None, "an episode ended below its certified return, so none is given"
    if not entry.failed:
        yield from _odd_returns(run, entry)


def _odd_returns(run: Run, entry: Entry) -> Iterator[tuple[str, float | None, str]]:
    clean = run.returns(entry, CLEAN, 0)
    slack = MATTERS * abs(fmean(clean))

    def below(one: list[float], other: list[float]) -> bool:
        high, low = stats.summarise(one).ci_high, stats.summarise(other).ci_low
        return high is not None and low is not None and high < low and fmean(one) + slack < fmean(other)

    worst = {0.0: clean}
    for eps in entry.eps if entry.played else ():
        cells = {attack: run.returns(entry, attack, eps) for attack in entry.played}
        worst[eps], others = min(cells.values(), key=math.fsum), [cells[a] for a in cells if a != "random"]
        if "random" in cells and others and below(cells["random"], min(others, key=math.fsum)):
            yield "random-wins", eps, "random noise does more harm than every other attack"
    for eps, smaller in {
        large: small for small, large in combinations(worst, 2) if below(worst[small], worst[large])
    }.items():
        yield (
            "rises-with-eps",
            eps,
            f"the worst case is higher than at eps {smaller:.4g}, so the attacks fall short here",
        )
    if (huge := entry.huge_eps) and huge.mean >= fmean(clean[: huge.episodes]) - slack:
        yield "huge-eps-harmless", huge.eps, "even this eps does no harm: the agent may ignore its observations"
