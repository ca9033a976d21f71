"""How a search spends its steps on sweeps. The seeds of a batch share the steps, and whatever any of them finds.

Where the agent can be made to fall, wide sweeps on one seed look for an earlier fall at the edge of the reachable
set, and narrow ones carry it over to the other seeds. Where it only slows down, a value function leads all seeds.
"""

import math
from itertools import count, cycle
from statistics import fmean

import numpy as np

from robench.attacks.search import guidance
from robench.attacks.search.branches import Lead
from robench.attacks.search.context import Context
from robench.attacks.search.paths import Path
from robench.attacks.search.sweep import Keep, Style, Sweep
from robench.envs.gym_stepper import Copying

EXPLORE = Style(
    keep=(Keep.EXTREME, Keep.FAR_APART, Keep.NEAR_GUIDE, Keep.LOW_TOTAL),
    leads={Lead.NOTHING: 1, Lead.GUIDE: 1, Lead.DIRECTOR: 0.2},
)
CARRY_OVER = Style(keep=(Keep.NEAR_GUIDE, Keep.LOW_VALUE), leads={Lead.NOTHING: 0.2, Lead.GUIDE: 3, Lead.DIRECTOR: 0.2})
DESCEND = Style(keep=(Keep.LOW_VALUE,), leads={Lead.NOTHING: 0.2, Lead.DIRECTOR: 1}, surviving=0.5)
REFINE = Style(
    keep=(Keep.EXACT, Keep.LOW_VALUE, Keep.LOW_TOTAL, Keep.EXTREME, Keep.FAR_APART),
    leads={Lead.NOTHING: 1, Lead.OWN_WORST: 1, Lead.RANDOM_POINT: 0.3, Lead.DIRECTOR: 0.5},
    partial_pushes=0.15,
)

SEGMENT = 6  # steps, in episodes that are long enough for 16 of them
EXPLORING_WIDTH, CARRYING_WIDTH, REFINING_WIDTH, MAX_WIDTH = 48, 8, 24, 256
BOOSTS = (1.5, 1.2, 1.0)  # a fall that is easy to find at a larger eps guides the search at the next smaller one
FIRST_LOOK = 0.2  # the share of the steps that looks for a fall where none is known
FITTING = 0.45  # the share that learns a value function where none is given
LEAST_FITTING_STEPS = 8000
MATTERS = 0.01  # a gain below this share of the return is none


class Schedule:
    """`clean_length` is that of a typical clean episode, and `steps` the budget."""

    def __init__(self, context: Context, steps: int, clean_length: float, copying: Copying) -> None:
        self.context, self._steps, self._clean_length, self._copying = context, steps, clean_length, copying
        self._first_step = context.meter.steps
        self._history = [(0, self._mean())]  # the steps spent, and the mean worst return by then
        self._explorers = cycle(range(len(context.seeds)))
        self._misses = [0] * len(context.seeds)  # how often each seed has failed to follow the present worst fall

    def run(self) -> None:
        if not self._falls():
            self._look_for_a_fall()
        if self._falls():
            self._fall_earlier()
        else:
            self._slow_down()

    @property
    def late_gain(self) -> float:
        """How far the mean worst return fell in the second half of the steps."""
        halfway = [mean for spent, mean in self._history if spent <= self._spent / 2][-1]
        return halfway - self._mean()

    @property
    def _spent(self) -> int:
        return self.context.meter.steps - self._first_step

    @property
    def _left(self) -> int:
        return self._steps - self._spent

    def _mean(self) -> float:
        return fmean(path.total for path in self.context.worst)

    def _lowest(self) -> Path:
        return min(self.context.worst, key=lambda path: path.total)

    def _falls(self) -> bool:
        """Whether the lowest episode is low because it ends early."""
        return len(self._lowest().rewards) < 0.9 * self._clean_length

    def _margin(self) -> float:
        """The least difference in return that matters."""
        return MATTERS * fmean(float(np.abs(path.rewards).sum()) for path in self.context.worst)

    def _finished(self) -> bool:
        """Out of steps, or without any gain over the last half of the budget."""
        earlier = [mean for spent, mean in self._history if spent <= self._spent - self._steps / 2]
        return self._left <= 0 or (bool(earlier) and earlier[-1] - self._mean() <= self._margin() / 2)

    def _segment(self, length: int) -> int:
        if self._copying is Copying.REPLAY:  # each fork costs the steps so far, so there must be few
            return max(1, length // 12)
        return max(1, min(SEGMENT, length // 16))

    def _cost(self, length: int) -> float:
        """The steps that one branch takes in an episode of this length."""
        replayed = length / self._segment(length) / 3 if self._copying is Copying.REPLAY else 0
        return length * (1 + replayed)

    def _sweep(
        self,
        seeds: list[int],
        style: Style,
        width: int,
        length: int,
        steps: float | None = None,
        ceiling: float = math.inf,
        guide: Path | None = None,
        boost: float = 1.0,
    ) -> dict[int, Path]:
        context = self.context
        last_step = context.meter.steps + (self._left if steps is None else steps)
        found = Sweep(context, seeds, style, width, self._segment(length), last_step, ceiling, guide, boost).run()
        for seed, path in found.items() if boost == 1 else ():
            context.worst[seed] = path
        self._history.append((self._spent, self._mean()))
        return found

    def _explore(self, steps: float, ceiling: float, guide: Path | None = None, boost: float = 1.0) -> Path | None:
        length = len(self._lowest().rewards)
        width = int(np.clip(steps / self._cost(length), EXPLORING_WIDTH // 2, EXPLORING_WIDTH))
        found = self._sweep([next(self._explorers)], EXPLORE, width, length, steps, ceiling, guide, boost)
        return next(iter(found.values()), None)

    def _look_for_a_fall(self) -> None:
        """A larger eps tells soonest whether the agent can fall at all."""
        guide, until = None, self._spent + FIRST_LOOK * self._steps
        for boost in (BOOSTS[0], 1.0):
            steps = until - self._spent if guide is None else 2 * FIRST_LOOK * self._steps
            guide = self._explore(steps, math.inf, guide, boost)
            if guide is None or len(guide.rewards) >= 0.9 * self._clean_length:
                return

    def _fall_earlier(self) -> None:
        for attempt in count():
            self._carry_over()
            if self._finished():
                return
            lowest, spent = self._lowest(), self._spent
            # What is left after exploring must do to carry a new fall over to the other seeds.
            reserve = min(self._steps / 3, CARRYING_WIDTH * (len(self.context.seeds) - 1) * len(lowest.rewards))
            if attempt % 3 == 2 or self._left - reserve < EXPLORING_WIDTH / 2 * len(lowest.rewards):
                self._refine(self._left if attempt % 3 != 2 else self._left / 3, attempt)
            elif attempt % 3 == 0:
                self._explore(self._left - reserve, lowest.total)
            else:
                guide = None
                for boost in BOOSTS:
                    ceiling = lowest.total - (10 * self._margin() if boost > 1 else 0)
                    if (guide := self._explore(self._left - reserve, ceiling, guide, boost)) is None:
                        break
            if self._lowest().total < lowest.total - 10 * self._margin():
                self._misses = [0] * len(self._misses)
            if self._spent == spent:
                return

    def _carry_over(self) -> None:
        """Lead the seeds that last longer into the lowest fall. A seed that resists gets wider sweeps, but few."""
        while self._left > 0:
            worst, lowest = self.context.worst, self._lowest()
            size = float(np.abs(lowest.rewards).sum())
            behind = [seed for seed, path in enumerate(worst) if path.total > lowest.total + 0.1 * size]
            misses = min((self._misses[seed] for seed in behind), default=math.inf)
            if misses >= 4:
                return
            seeds, length = [seed for seed in behind if self._misses[seed] == misses], len(lowest.rewards)
            affordable = int(self._left / (1.3 * len(seeds) * self._cost(length)))
            width = min(affordable, CARRYING_WIDTH * 2 ** int(misses // 2))
            if width < 3:
                return
            arrived = [path for seed, path in enumerate(worst) if seed not in behind]
            guide = arrived[self.context.rng.integers(len(arrived))]
            # At the last try a later fall will do, for a seed that may be unable to fall so early.
            later = sorted(path.total for seed, path in enumerate(worst) if seed in behind)
            if misses == 3 and later[0] < later[-1] - 0.1 * size:
                guide = next(path for path in worst if path.total == later[0])
            ceiling = guide.total + 0.3 * float(np.abs(guide.rewards).sum())
            self._sweep(seeds, CARRY_OVER, width, len(guide.rewards), ceiling=ceiling, guide=guide)
            for seed in seeds:
                self._misses[seed] += 1

    def _refine(self, steps: float, attempt: int) -> bool:
        """One sweep of all seeds that fits into `steps`. False if none does."""
        worst, seeds = self.context.worst, list(range(len(self.context.seeds)))
        lengths = [len(path.rewards) for path in worst]
        width = min(MAX_WIDTH, int(steps / sum(map(self._cost, lengths))))
        if width < 2:
            return False
        style = REFINE if width >= REFINING_WIDTH or self._falls() else DESCEND
        # Sweeps take turns at holding directions for shorter times, which finds finer manoeuvres.
        length = max(lengths) // (1 + attempt % 3) if style is REFINE and not self._falls() else max(lengths)
        self._sweep(seeds, style, width, length if self._copying is not Copying.REPLAY else max(lengths))
        return True

    def _slow_down(self) -> None:
        context, cost = self.context, sum(self._cost(len(path.rewards)) for path in self.context.worst)
        short = self._left >= 2 * REFINING_WIDTH * cost  # then several wide sweeps fit, which need no value function
        if context.guidance.value is None and not short and FITTING * self._left >= LEAST_FITTING_STEPS:
            fitting = int(FITTING * self._left)
            context.guidance = guidance.fitted(
                context.guidance, context.target, context.eps, fitting, context.meter, context.rng
            )
        for attempt in count():
            several = self._left >= 2 * REFINING_WIDTH * cost
            steps = max(self._steps / 4, REFINING_WIDTH * cost) if several else self._left
            if self._finished() or not self._refine(min(steps, self._left), attempt):
                return
