"""Finding the level at which an agent stops keeping a share of its clean return, by bisection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from robench.nn import weights
from robench.reporting.tolerances import trial_of
from robench.runner import playing
from robench.runner.execution.jobs import Chain, together
from robench.runner.probes import Probe, clean_returns
from robench.specs.faults import FaultRecord
from robench.storage.tolerances import NO_BETTER_THAN_RANDOM, Tolerance, Trial, bracket, conditions_of

REACH = 64  # levels are tried from the grid's lowest over this, to its highest times this
# For a level that is simply played, and for one that is searched: how near the two answers get, and the most seeds.
PRECISION, SEARCHED_PRECISION = 0.05, 0.1
MAX_EPISODES, SEARCHED_MAX_EPISODES = 80, 20
MOST_CONVINCING = 400  # episodes, which is enough for a share of 99%
MOST_DELAYS = 16  # up to this many steps, every shorter delay is tried
MOST_UNDECIDED = 2  # levels, after which a narrower gap would only show noise
CLEARLY = 0.5  # where the other attacks leave less than this share of what must be kept, nothing is searched


@dataclass(frozen=True)
class Goal:
    keep: float
    max_episodes: int | None = None

    @property
    def convincing(self) -> int:
        """With fewer episodes, an agent that falls too often has over a 2.5% chance to get through without a fall."""
        return min(math.ceil(math.log(0.025) / math.log(self.keep)), MOST_CONVINCING)


def find_tolerance(probe: Probe, goal: Goal) -> Chain[Tolerance]:
    """Levels are first decided on as few seeds as will do. The answer must then hold on `goal.convincing` of them."""
    trying, why_not, least = _Trying(probe, goal), (yield from _why_not(probe)), 0
    while not why_not:
        if (level := next_level(probe.fault, trying.trials)) is not None:
            yield from trying.decide(level, least)
        elif not (answer := trying.result().tolerated) or (yield from trying.decide(answer, goal.convincing)).held:
            break
        else:
            least = goal.convincing  # the first seeds were lucky ones
    return trying.result(why_not)


def try_level(probe: Probe, level: float, goal: Goal) -> Chain[Tolerance]:
    """Only whether `level` holds, with the levels below it."""
    trying, why_not = _Trying(probe, goal), (yield from _why_not(probe))
    for each in [] if why_not else [*levels_below(probe.fault, level), level]:
        if not (yield from trying.decide(each, goal.convincing if each == level else 0)).held:
            break
    return trying.result(why_not)


def _why_not(probe: Probe) -> Chain[str | None]:
    if probe.fault.why_not_applicable:
        return probe.fault.why_not_applicable
    clean = yield from clean_returns(probe.plan, probe.plan.workspace.settings.seeds)
    return NO_BETTER_THAN_RANDOM if fmean(clean) <= (yield from playing.random_level(probe.plan)) else None


def levels_below(fault: FaultRecord, level: float) -> list[float]:
    """Those that must hold too, since an agent may fail at 8% more mass and not at 10%.

    There are none for an adversary's fault, which can do at a level all that it can do at a lower one.
    """
    if fault.searched and len(fault.parts) <= 1:
        return []
    if fault.style == "steps":
        between = [float(math.ceil(level * part / MOST_DELAYS)) for part in range(1, MOST_DELAYS)]
    else:
        between = [float(f"{level * share:.3g}") for share in (0.25, 0.5, 0.75)]
    return sorted({other for other in (*fault.levels, *between) if 0 < other < level})


def next_level(fault: FaultRecord, trials: Sequence[Trial]) -> float | None:
    """The next level of the bisection, or else one below its answer that has not been tried. None once all is done."""
    held, broken = bracket(trials)
    untried = sorted(set(levels_below(fault, held)) - {trial.level for trial in trials})
    return _bisected(fault, trials, held, broken) or next(iter(untried), None)


def _bisected(fault: FaultRecord, trials: Sequence[Trial], held: float, broken: float) -> float | None:
    """Doubles or halves until one level has held and one has not, and then bisects. None once that is done."""
    grid, whole = [level for level in fault.levels if level], fault.style == "steps"
    if not trials:
        return 1.0 if whole else grid[0]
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


class _Trying:
    """The levels that one probe has played so far."""

    def __init__(self, probe: Probe, goal: Goal) -> None:
        self._probe, self._goal = probe, goal
        self._trials: dict[float, Trial] = {}
        self._returns: dict[float, tuple[list[float], list[float]]] = {}  # at each level, and the clean ones

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    def decide(self, level: float, least: int) -> Chain[Trial]:
        """The seeds double until they tell whether the level holds, or there are too many. To hold takes `least`."""
        probe, goal, first = self._probe, self._goal, self._probe.plan.workspace.settings.seeds
        most = max(goal.max_episodes or (SEARCHED_MAX_EPISODES if probe.fault.searched else MAX_EPISODES), least)
        if probe.fault.searched:  # one batch is one job, so a second keeps a second core busy
            first = range(first.start, first.start + max(len(first), min(2 * len(first), most)))
        random = yield from playing.random_level(probe.plan)
        enough = random + CLEARLY * goal.keep * (fmean((yield from clean_returns(probe.plan, first))) - random)
        returns, clean = self._returns.setdefault(level, ([], []))
        while True:
            if returns:
                trial = self._trials[level] = trial_of(level, returns, clean, random, goal.keep)
                if trial.held is False or (trial.held and len(returns) >= least) or len(returns) >= most:
                    return trial
            seeds = range(first.start + len(returns), first.start + min(2 * len(returns), most)) if returns else first
            more, more_clean = yield from together([probe.play(level, seeds, enough), clean_returns(probe.plan, seeds)])
            returns += more
            clean += more_clean

    def result(self, why_not: str | None = None) -> Tolerance:
        plan = self._probe.plan
        return Tolerance(
            env=plan.names[0],
            agent=plan.names[1],
            attack=self._probe.name,
            keep=self._goal.keep,
            trials=tuple(self.trials),
            fault=self._probe.fault,
            weights_sha256=weights.fingerprint(plan.agent.policy.state_dict()),
            conditions=conditions_of(plan.agent.card.task, plan.threat, plan.workspace.settings),
            norm=plan.workspace.settings.norm,
            why_not=why_not,
        )
