"""The search where the agent can be made to fall, which ends its episode early.

Wide sweeps on one seed at a time look for the earliest fall, at the edge of what can be reached. Narrow sweeps then
lead the other seeds into the falls that are known.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from robench.attacks.search.branches import Lead
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.paths import Path
from robench.attacks.search.problem import Above
from robench.attacks.search.sharpening import Sharpening, can_sharpen
from robench.attacks.search.sweep import Keep, Style
from robench.threats import Episode

EXPLORE = Style(
    keep=(Keep.EXTREME, Keep.FAR_APART, Keep.NEAR_GUIDE, Keep.LOW_TOTAL),
    leads={Lead.NOTHING: 1, Lead.GUIDE: 1, Lead.DIRECTOR: 0.2},
    segment=9,
)
TO_AN_EDGE = replace(EXPLORE, keep=(Keep.NEAR_EDGE, Keep.FAR_APART, Keep.EXTREME))
CARRY_OVER = Style(keep=(Keep.NEAR_GUIDE,), leads={Lead.NOTHING: 0.2, Lead.GUIDE: 3}, segment=3, surviving=0.5)

EXPLORING_WIDTH, BOOSTED_WIDTH, CARRYING_WIDTH = 42, 21, 8
USUAL_STEPS = 120_000  # the budget for which those widths hold. A larger one gives both wider sweeps and more
BOOSTS = (2.0, 1.5, 1.2, 1.0)  # a fall that is easy to find at a higher level guides the search at the next one
SMALL_BOOSTS = (1.25, 1.0)
FIRST_LOOK = 0.12  # the share of the steps that looks for a fall where none is known
WIDE_LOOK, FIRST_WIDTH = 0.35, 96  # the share that then looks with one wide sweep, and its width
PATIENCE = 0.55  # the share that may explore without finding a clearly earlier one
# Where the edges are known, only boosted sweeps are narrow. One wide sweep finds falls that many narrow ones miss.
BOOSTED_PATIENCE, WIDE_SHARE, WIDTHS = 0.2, 0.4, (140, 240)
MOST_TRIES_PER_STEP = 2e-4  # of the budget: where episodes are short, patience ends after this many tries
# A fall that is followed down from a higher level may end this share of its return above it, or of the clean one.
LATER, LEAST_LATER = 1.0, 0.35
ALIKE = 0.1  # two falls whose returns differ by less than this share count as one
NEARLY = 0.7  # a fall is sharpened again if the seeds came this share of the way
FEW = 4  # for so few seeds, a second narrow sweep costs much less than sharpening
MOST_MISSES = 12  # seeds in a row that fail to follow a fall, after which it is given up
LEAST_GAIN, LEAST_GAIN_IN_OVERTIME = 0.002, 0.01  # of the clean return, for which a fall is worth following
MUCH_LEFT = 0.1  # a fall that leaves so much of the clean return may hide far earlier ones
EARLY = 0.9  # an episode below this share of the clean length has ended in a fall


class _Try(NamedTuple):
    """A look for a fall below this `share` of the lowest return. Early falls cost least."""

    share: float
    style: Style
    boosts: tuple[float, ...] = (1.0,)


TRIES = (
    _Try(0.5, EXPLORE),
    _Try(0.9, TO_AN_EDGE, SMALL_BOOSTS),
    _Try(0.85, EXPLORE, BOOSTS),
    _Try(0.95, TO_AN_EDGE),
    _Try(0.6, TO_AN_EDGE, SMALL_BOOSTS),
    _Try(0.6, EXPLORE),
    _Try(0.8, EXPLORE, SMALL_BOOSTS),
    _Try(0.6, TO_AN_EDGE),
    _Try(0.95, EXPLORE),
)
BOOSTED_TRIES = tuple(each for each in TRIES if len(each.boosts) > 1)


@dataclass
class _Fall:
    """One way to fall: the episodes that end so, and how many tries in a row have failed to repeat it."""

    paths: list[Path]
    enough: float | None  # the problem's
    misses: int = 0
    tries: int = 0  # of single seeds, in all

    @property
    def bar(self) -> float:
        """A return below this is as good as the fall's."""
        alike = self.paths[0].total + ALIKE * self.paths[0].size
        return alike if self.enough is None else max(alike, self.enough)

    @property
    def ceiling(self) -> float:
        """A seed that is led into the fall may end a little later."""
        return self.bar + 2 * ALIKE * self.paths[0].size

    def is_like(self, path: Path) -> bool:
        return abs(path.total - self.paths[0].total) <= ALIKE * path.size


class Falls:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._context = ledger.context
        clean = ledger.context.aim.problem.clean
        self._clean_length = ledger.context.clean_length
        self._clean_return = max(abs(track.total) for track in clean)
        self._enough = ledger.context.aim.problem.enough
        self._explorers = cycle(range(len(self._context.seeds)))
        self._falls: list[_Fall] = []
        self._sharpened: list[Path] = []  # to no avail
        self.remember(self._context.worst)

    @property
    def _aims_at_edges(self) -> bool:
        """Whether wide sweeps look for falls. An agent with model-based directors needs its steps for those."""
        return bool(self._context.edges) and not self._context.aim.guidance.models

    def is_fall(self, path: Path) -> bool:
        return len(path.rewards) < EARLY * self._clean_length

    def remember(self, paths: Iterable[Path]) -> None:
        """Keep those that end in a fall, as guides."""
        for path in sorted(filter(self.is_fall, paths), key=lambda path: path.total):
            alike = [fall for fall in self._falls if fall.is_like(path)]
            if alike:
                alike[0].paths.append(path)
            else:
                self._falls.append(_Fall([path], self._enough))

    def find_first(self) -> None:
        """Look for a first fall. A higher level tells soonest whether there is any, and only then it tries again.

        Narrow sweeps miss the falls of agents that were trained against them, so wide ones take turns with those.
        """
        ledger = self._ledger
        boosts_pay = True
        while not self._falls and ledger.spent < PATIENCE * ledger.steps:
            if boosts_pay:
                boosts_pay = self._explore_with_boosts(math.inf, FIRST_LOOK * ledger.steps)
            if self._aims_at_edges and not self._falls:
                width = max(EXPLORING_WIDTH, round(FIRST_WIDTH * min(1, ledger.steps / USUAL_STEPS)))
                self._look_widely(WIDE_LOOK * min(ledger.steps, 1.25 * USUAL_STEPS), width)
            if not boosts_pay and (not self._aims_at_edges or ledger.spent > WIDE_LOOK * ledger.steps):
                return

    def _look_widely(self, steps: float, width: int) -> bool:
        """Run one wide sweep on the next seed, and tell whether it found a clearly earlier fall."""
        lowest = self._context.lowest
        ceiling = lowest.total if self._falls else math.inf
        found = self._ledger.sweep([next(self._explorers)], TO_AN_EDGE, width, len(lowest.rewards), steps, ceiling)
        self.remember(found.values())
        return self._has_beaten(lowest)

    def _look_before_the_lowest(self) -> bool:
        """Look as widely as the steps allow up to the lowest fall. A sweep that would be too narrow stops short of it."""
        steps = WIDE_SHARE * self._ledger.steps
        fitting = steps / self._ledger.cost(TO_AN_EDGE, len(self._context.lowest.rewards))
        return self._look_widely(steps, int(np.clip(fitting, *np.multiply(WIDTHS, self._width_factor))))

    @property
    def _width_factor(self) -> float:
        return max(0.5, math.sqrt(self._ledger.steps / USUAL_STEPS))

    def _has_beaten(self, before: Path) -> bool:
        return self._context.lowest.total < before.total - ALIKE * before.size

    def find_earlier(self) -> bool:
        """Explore until that stops paying. False if the steps ran out before."""
        if not self._aims_at_edges:
            return self._take_tries(TRIES, PATIENCE)
        self._take_tries(BOOSTED_TRIES, BOOSTED_PATIENCE)
        self._look_before_the_lowest()
        return self._ledger.left > 0

    def _take_tries(self, kinds: Sequence[_Try], patience: float) -> bool:
        """Run narrow sweeps until they have gained nothing for that share of the steps. False if those ran out."""
        ledger = self._ledger
        tries = 0
        gained_at = ledger.spent
        for share, style, boosts in cycle(kinds):
            out_of_tries = tries >= max(2 * len(kinds), MOST_TRIES_PER_STEP * ledger.steps)
            if out_of_tries or ledger.spent - gained_at >= patience * ledger.steps:
                return True
            if ledger.left <= 0:
                break
            lowest = self._context.lowest
            ceiling = lowest.total - (1 - share) * lowest.size
            if len(boosts) > 1:
                self._explore_with_boosts(ceiling, ledger.left / 2, boosts, style)
            else:
                self._explore(ceiling, share, ledger.left, style=style)
            tries += 1
            if self._has_beaten(lowest):
                # A new fall renews the tries, but only half of the patience, since the other seeds have yet to follow.
                tries = 0
                gained_at = ledger.spent - int(patience * ledger.steps / 2)
        return False

    def _explore(
        self,
        ceiling: float,
        share: float,
        steps: float,
        guide: Path | None = None,
        boost: float = 1.0,
        style: Style = EXPLORE,
    ) -> Path | None:
        """Run one sweep on the next seed, whose branches last for about `share` of the lowest episode."""
        ledger = self._ledger
        style = style if self._context.edges else EXPLORE
        length = len((guide or self._context.lowest).rewards)
        widest = (BOOSTED_WIDTH if boost > 1 else EXPLORING_WIDTH) * self._width_factor
        width = int(np.clip(steps / ledger.cost(style, max(1, round(share * length))), 6, widest))
        found = ledger.sweep([next(self._explorers)], style, width, length, steps, ceiling, guide, boost)
        self.remember(found.values() if boost == 1 else ())
        return next(iter(found.values()), None)

    def _explore_with_boosts(
        self,
        ceiling: float,
        steps: float,
        boosts: Sequence[float] = BOOSTS,
        style: Style = EXPLORE,
        guide: Path | None = None,
    ) -> bool:
        """Follow a fall down the boosts, and tell whether there was any. A guided sweep may take twice the `steps`."""
        for boost in boosts:
            if guide is None:
                found = self._explore(ceiling, 1.0, steps, None, boost, style)
            else:
                lost = guide.total + max(LATER * guide.size, LEAST_LATER * self._clean_return)
                found = self._explore(min(ceiling, lost), 1.0, 2 * steps, guide, boost)
            if found is None or not self.is_fall(found):
                if guide is not None and boost == 1:
                    self._sharpen(guide)
                break
            guide = found
        return guide is not None

    def follow_from_above(self, above: Above) -> None:
        """Follow the earliest fall of a higher level down to this one, and lead all seeds into it."""
        aim = self._context.aim
        seed = int(np.argmin([track.total for track in above.tracks]))
        (guide,) = aim.paths_of([Episode(self._context.seeds[seed], above.level)], [above.tracks[seed]])
        if self.is_fall(guide):
            boosts = math.sqrt(above.level / aim.problem.level), 1.0
            self._explore_with_boosts(math.inf, FIRST_LOOK * self._ledger.steps, boosts, guide=guide)
            self.carry_over()

    def _sharpen(self, guide: Path) -> bool:
        """Sharpen a fall for as long as the seeds behind it come nearer, and tell whether any has followed."""
        ledger = self._ledger
        fall = _Fall([guide], self._enough)
        if not can_sharpen(ledger) or any(fall.is_like(path) for path in self._sharpened):
            return False
        sharpening = Sharpening(self._context, guide)
        at_first = len(self._behind(fall))
        while sharpening.promising and self._worth_following(fall):
            seeds = self._behind(fall)
            paying = 2 * len(seeds) <= at_first
            if sharpening.cost(seeds) > (ledger.left_with_overtime if paying else ledger.left + ledger.steps / 5):
                break
            found = sharpening.play_round(ledger, seeds, fall.ceiling).values()
            self.remember(found)
            if any(path.total < guide.total and not fall.is_like(path) for path in found):  # a better one to follow
                break
        followed = len(self._behind(fall)) < at_first
        known = any(other.is_like(guide) for other in self._falls)
        if not (known and (followed or sharpening.progress > NEARLY)):  # else another of its episodes may lead better
            self._sharpened.append(guide)
        return followed

    def carry_over(self) -> bool:
        """Lead each seed into the lowest fall that it will follow. False if the steps ran out before."""
        ledger = self._ledger
        while open_falls := list(filter(self._worth_following, self._falls)):
            fall = max(open_falls, key=self._promise)
            seeds = self._behind(fall)
            guide = fall.paths[self._context.rng.integers(len(fall.paths)) if fall.misses else -1]
            affordable = int(ledger.left_with_overtime / (len(seeds) * ledger.cost(CARRY_OVER, len(guide.rewards))))
            width = min(affordable, CARRYING_WIDTH * (1 + 3 * fall.misses // MOST_MISSES))
            if width < 3:
                return False
            found = ledger.sweep(seeds, CARRY_OVER, width, len(guide.rewards), ceiling=fall.ceiling, guide=guide)
            self.remember(found.values())
            fall.tries += len(seeds)
            followed = len(seeds) - len(self._behind(fall))
            too_few = 2 * followed < len(seeds) if self._enough is None else not followed
            if too_few and (fall.misses or len(seeds) > FEW):
                followed += self._sharpen(guide)
            fall.misses = 0 if followed else fall.misses + min(MOST_MISSES // 3, max(2, len(seeds)))
        return True

    def explore_stragglers(self) -> None:
        """Let the seeds that would not follow the lowest fall look for their own, which the others may then follow."""
        ledger = self._ledger
        worst = self._context.worst
        lowest = min(self._falls, key=lambda fall: fall.paths[0].total)
        last_step = ledger.spent + min(max(ledger.left, ledger.steps / 4), ledger.left_with_overtime)
        for attempt in range(len(self._context.seeds) * ledger.steps // USUAL_STEPS):
            if self._gain(lowest) <= LEAST_GAIN_IN_OVERTIME * self._clean_return or ledger.spent >= last_step:
                return
            behind = self._behind(lowest)
            seed = behind[attempt % len(behind)]
            self._explorers = cycle([seed])
            ceiling = (lowest.ceiling + worst[seed].total) / 2
            style = EXPLORE if attempt % 2 else TO_AN_EDGE
            if (found := self._explore(ceiling, 1.0, last_step - ledger.spent, style=style)) is not None:
                for fall in self._falls:
                    fall.misses *= not fall.is_like(found)
                self.carry_over()

    def look_again(self) -> None:
        """Spend the steps that are left on wide sweeps, as long as the lowest fall leaves much of the return."""
        ledger = self._ledger
        while self._aims_at_edges and self._context.lowest.total > MUCH_LEFT * self._clean_return:
            if ledger.left < WIDE_SHARE * ledger.steps / 2:
                return
            if self._look_before_the_lowest():
                self.carry_over()

    def _behind(self, fall: _Fall) -> list[int]:
        return [seed for seed, path in enumerate(self._context.worst) if path.total > fall.bar]

    def _gain(self, fall: _Fall) -> float:
        """Work out how far the mean return would sink if all seeds fell so."""
        worst = self._context.worst
        return sum(worst[seed].total - fall.paths[0].total for seed in self._behind(fall)) / len(worst)

    def _worth_following(self, fall: _Fall) -> bool:
        least = LEAST_GAIN if self._ledger.left > 0 else LEAST_GAIN_IN_OVERTIME
        return fall.misses < MOST_MISSES and self._gain(fall) > least * self._clean_return

    def _promise(self, fall: _Fall) -> float:
        """Score a fall by the gain that is expected of one step spent on following it."""
        steps = len(self._behind(fall)) * len(fall.paths[0].rewards)
        chance = min(0.5, (len(fall.paths) + 1) / (fall.tries + 2), 1 / (2 + fall.misses))
        return chance * self._gain(fall) / steps
