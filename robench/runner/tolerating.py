"""Finding the level at which an agent stops keeping a share of its clean return, by bisection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from robench.nn import weights
from robench.runner import playing
from robench.runner.execution.jobs import Chain, together
from robench.runner.probes import Probe, clean_returns
from robench.specs.faults import FaultRecord
from robench.storage.tolerances import NO_BETTER_THAN_RANDOM, Tolerance, Trial

REACH = 64  # levels are tried from the grid's lowest over this, to its highest times this
# For a level that is simply played, and for one that is searched: how near the two answers get, and the most seeds.
PRECISION, SEARCHED_PRECISION = 0.05, 0.1
MAX_EPISODES, SEARCHED_MAX_EPISODES = 80, 20
MOST_UNDECIDED = 2  # levels, after which a narrower gap would only show noise
CLEARLY = 0.5  # where the other attacks leave less than this share of what must be kept, nothing is searched


@dataclass(frozen=True)
class Goal:
    keep: float
    max_episodes: int | None = None


def find_tolerance(probe: Probe, goal: Goal) -> Chain[Tolerance]:
    trials: list[Trial] = []
    why_not = yield from _why_not(probe)
    while not why_not and (level := next_level(probe.fault, trials)) is not None:
        trials.append((yield from _decide(probe, level, goal)))
    return _tolerance(probe, goal, trials, why_not)


def try_level(probe: Probe, level: float, goal: Goal) -> Chain[Tolerance]:
    """Only whether `level` holds. A fault that no adversary steers must also hold at its grid's lower levels."""
    trials: list[Trial] = []
    why_not = yield from _why_not(probe)
    lower = [] if probe.fault.searched else [other for other in probe.fault.levels if 0 < other < level]
    for each in [] if why_not else [*lower, level]:
        trials.append((yield from _decide(probe, each, goal)))
        if not trials[-1].held:
            break
    return _tolerance(probe, goal, trials, why_not)


def _why_not(probe: Probe) -> Chain[str | None]:
    if probe.fault.why_not_applicable:
        return probe.fault.why_not_applicable
    clean = yield from clean_returns(probe.plan, probe.plan.workspace.settings.seeds)
    return NO_BETTER_THAN_RANDOM if fmean(clean) <= (yield from playing.random_level(probe.plan)) else None


def _tolerance(probe: Probe, goal: Goal, trials: Sequence[Trial], why_not: str | None) -> Tolerance:
    env, agent = probe.plan.names
    return Tolerance(
        env=env,
        agent=agent,
        attack=probe.name,
        keep=goal.keep,
        trials=tuple(trials),
        fault=probe.fault,
        weights_sha256=weights.fingerprint(probe.plan.agent.policy.state_dict()),
        why_not=why_not,
    )


def next_level(fault: FaultRecord, trials: Sequence[Trial]) -> float | None:
    """Doubles or halves until one level has held and one has not, and then bisects. None once that is done."""
    grid, whole = [level for level in fault.levels if level], fault.style == "steps"
    if not trials:
        return 1.0 if whole else grid[0]
    broken = min((trial.level for trial in trials if not trial.held), default=math.inf)
    held = max((trial.level for trial in trials if trial.level < broken), default=0.0)
    if broken == math.inf:
        highest = min(fault.highest or math.inf, REACH * grid[-1])
        return min(2 * held, highest) if held < highest else None
    if whole:
        return float((held + broken) // 2) if broken - held > 1 else None
    if not held:
        return broken / 2 if broken > grid[0] / REACH else None
    narrow = broken <= held * (1 + (SEARCHED_PRECISION if fault.searched else PRECISION))
    if narrow or sum(trial.held is None for trial in trials if trial.level < 2 * held) >= MOST_UNDECIDED:
        return None
    return float(f"{math.sqrt(held * broken):.3g}")


def _decide(probe: Probe, level: float, goal: Goal) -> Chain[Trial]:
    """The seeds double until they tell whether the level holds, or there are too many."""
    seeds, returns, clean = probe.plan.workspace.settings.seeds, list[float](), list[float]()
    most = goal.max_episodes or (SEARCHED_MAX_EPISODES if probe.fault.searched else MAX_EPISODES)
    random = yield from playing.random_level(probe.plan)
    while True:
        enough = random + CLEARLY * goal.keep * (fmean(clean or (yield from clean_returns(probe.plan, seeds))) - random)
        more, more_clean = yield from together([probe.play(level, seeds, enough), clean_returns(probe.plan, seeds)])
        returns, clean = returns + more, clean + more_clean
        trial = Trial.of(level, returns, clean, random, goal.keep)
        if trial.held is not None or len(returns) >= most:
            return trial
        seeds = range(seeds.stop, seeds.stop + min(len(returns), most - len(returns)))
