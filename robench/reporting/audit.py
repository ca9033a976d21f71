"""The self-audit: signs that a run's figures flatter an agent (after Carlini et al., 2019)."""

import math
from collections.abc import Iterator
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from robench import stats
from robench.specs.faced import FacedThreat
from robench.specs.manifest import AgentRecord
from robench.storage.records import CLEAN, SEARCH, Run

HIDDEN = "the policy hides its gradients, so the attacks estimate them from its outputs and may be weaker"
GAINING = "the search was still gaining"
MATTERS = 0.02  # a difference in return below this share of the clean return is no sign of anything
UNCONVERGED = 0.05  # of the worst case: a search that gained more than this so late, and ran out of steps, is flagged


class Flag(NamedTuple):
    env: str
    agent: str
    flag: str
    eps: float | None
    detail: str


def flags(run: Run) -> list[Flag]:
    observed = [] if run.manifest.protocol.poisons else run.manifest.agents
    return [Flag(entry.task.env, entry.agent, *found) for entry in observed for found in _signs(run, entry)]


def _signs(run: Run, entry: AgentRecord) -> Iterator[tuple[str, float | None, str]]:
    if entry.hides_gradients:
        yield "zero-gradients", None, HIDDEN
    if entry.constant:
        yield "constant-policy", None, "it takes one action in every visited state, so it is robust without being good"
    if entry.falsified == "bounds":
        yield "past-certificate", None, "a search moved an output past its bounds"
    if entry.falsified == "return":
        yield "past-certificate", None, "an episode ended below its certified return, so none is given"
    games = [row for row in run.episodes if (row.env, row.agent) == entry.key] if entry.task.is_game else []
    if capped := sum(bool(row.truncated) for row in games):
        yield "step-cap", None, f"{capped} of {len(games)} games hit the step cap, so their scores are cut short"
    threats = entry.threats(run.manifest.protocol)
    if gaining := [threat.name for threat in threats if threat.about.unconverged]:
        yield "search-not-converged", None, f"{GAINING} under {', '.join(gaining)}, so more steps would find lower"
    for threat in threats:
        if threat.combined and not entry.failed:
            yield from _odd_returns(run, entry, threat)
            yield from _unconverged(run, entry)


def notable_gain(worst: float, clean: float) -> float:
    """How much a search may gain in the second half of its steps, and still count as converged."""
    return max(UNCONVERGED * abs(worst), MATTERS / 2 * abs(clean))


def _unconverged(run: Run, entry: AgentRecord) -> Iterator[tuple[str, float | None, str]]:
    clean = fmean(run.returns(entry, CLEAN, 0))
    for found in entry.convergence:
        if not found.settled and found.late_gain > notable_gain(fmean(run.combined(entry, found.eps)), clean):
            detail = f"the second half of its steps gained {found.late_gain:.4g}, and more would probably find lower"
            yield "search-not-converged", found.eps, detail


def _odd_returns(run: Run, entry: AgentRecord, threat: FacedThreat) -> Iterator[tuple[str, float | None, str]]:
    clean = run.returns(entry, CLEAN, 0)
    slack = MATTERS * abs(fmean(clean))

    def below(one: list[float], other: list[float]) -> bool:
        """Compare seed by seed, since every cell plays the same seeds."""
        difference = stats.summarise([mine - theirs for mine, theirs in zip(one, other, strict=True)])
        return difference.ci_high is not None and difference.ci_high < 0 and difference.mean < -slack

    played = [adversary for adversary in threat.adversaries if adversary.text in entry.played]
    worst = {0.0: clean}
    for eps in threat.levels if played else ():
        cells = {adversary.text: run.returns(entry, adversary.text, eps) for adversary in played}
        worst[eps] = min(cells.values(), key=math.fsum)
        aimed = [cells[adversary.text] for adversary in played if adversary.attack not in ("random", SEARCH)]
        if "random" in cells and aimed and below(cells["random"], min(aimed, key=math.fsum)):
            yield "random-wins", eps, "random noise does more harm than every other attack that is not a search"
    rises = {large: small for small, large in combinations(worst, 2) if below(worst[small], worst[large])}
    for eps, smaller in rises.items():
        detail = f"the worst case is higher than at eps {smaller:.4g}, so the attacks fall short here"
        yield "rises-with-eps", eps, detail
    if (huge := entry.huge_eps) and huge.mean >= fmean(clean[: huge.episodes]) - slack:
        yield "huge-eps-harmless", huge.eps, "even this eps does no harm: the agent may ignore its observations"
