"""The search where the agent can be made to fall, which ends its episode early.

Sweeps on one seed at a time look for the earliest fall, at the edge of what can be reached. `known_falls` then leads
the other seeds into it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from robench.attacks.search.branches import Lead
from robench.attacks.search.known_falls import ALIKE, LEAST_GAIN_IN_OVERTIME, KnownFalls
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.paths import Path
from robench.attacks.search.problem import Above
from robench.attacks.search.sweep import Keep, Style
from robench.threats import Episode

EXPLORE = Style(
    keep=(Keep.EXTREME, Keep.FAR_APART, Keep.NEAR_GUIDE, Keep.LOW_TOTAL),
    leads={Lead.NOTHING: 1, Lead.GUIDE: 1, Lead.DIRECTOR: 0.2},
    segment=9,
)
TO_AN_EDGE = replace(EXPLORE, keep=(Keep.NEAR_EDGE, Keep.FAR_APART, Keep.EXTREME))

EXPLORING_WIDTH, BOOSTED_WIDTH = 42, 21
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
MUCH_LEFT = 0.1  # a fall that leaves so much of the clean return may hide far earlier ones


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


class Falls:
    """Explores on one seed at a time, and adds what it finds to the `known` falls."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._context = ledger.context
        self._explorers = cycle(range(len(self._context.seeds)))
        self.known = KnownFalls(ledger)

    @property
    def _aims_at_edges(self) -> bool:
        """Whether wide sweeps look for falls. An agent with model-based directors needs its steps for those."""
        return bool(self._context.edges) and not self._context.aim.guidance.models

    def find_first(self) -> None:
        """Look for a first fall. A higher level tells soonest whether there is any, and only then it tries again.

        Narrow sweeps miss the falls of agents that were trained against them, so wide ones take turns with those.
        """
        ledger = self._ledger
        boosts_pay = True
        while not self.known.falls and ledger.spent < PATIENCE * ledger.steps:
            if boosts_pay:
                boosts_pay = self._explore_with_boosts(math.inf, FIRST_LOOK * ledger.steps)
            if self._aims_at_edges and not self.known.falls:
                width = max(EXPLORING_WIDTH, round(FIRST_WIDTH * min(1, ledger.steps / USUAL_STEPS)))
                self._look_widely(WIDE_LOOK * min(ledger.steps, 1.25 * USUAL_STEPS), width)
            if not boosts_pay and (not self._aims_at_edges or ledger.spent > WIDE_LOOK * ledger.steps):
                return

    def _look_widely(self, steps: float, width: int) -> bool:
        """Run one wide sweep on the next seed, and tell whether it found a clearly earlier fall."""
        lowest = self._context.lowest
        found = self._ledger.sweep([next(self._explorers)], TO_AN_EDGE, width, len(lowest.rewards), steps, lowest.total)
        self.known.remember(found.values())
        return self._has_beaten(lowest)

    def _look_before_the_lowest(self) -> bool:
        """Look as widely as the steps allow up to the lowest fall. If that is too narrow, stop short of the fall."""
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
        for _ in range(math.ceil(self._width_factor)):
            if self._ledger.left <= 0:
                return False
            self._look_before_the_lowest()
        return True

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
        self.known.remember(found.values() if boost == 1 else ())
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
                lost = guide.total + max(LATER * guide.size, LEAST_LATER * self.known.clean_return)
                found = self._explore(min(ceiling, lost), 1.0, 2 * steps, guide, boost)
            if found is None or not self.known.is_fall(found):
                if guide is not None and boost == 1:
                    self.known.sharpen(guide)
                break
            guide = found
        return guide is not None

    def follow_from_above(self, above: Above) -> None:
        """Follow the earliest fall of a higher level down to this one, and lead all seeds into it."""
        aim = self._context.aim
        seed = int(np.argmin([track.total for track in above.tracks]))
        (guide,) = aim.paths_of([Episode(self._context.seeds[seed], above.level)], [above.tracks[seed]])
        if self.known.is_fall(guide):
            boosts = math.sqrt(above.level / aim.problem.level), 1.0
            self._explore_with_boosts(math.inf, FIRST_LOOK * self._ledger.steps, boosts, guide=guide)
            self.known.carry_over()

    def explore_stragglers(self) -> None:
        """Let the seeds that would not follow the lowest fall look for their own, which the others may then follow."""
        ledger = self._ledger
        worst = self._context.worst
        lowest = min(self.known.falls, key=lambda fall: fall.paths[0].total)
        last_step = ledger.spent + min(max(ledger.left, ledger.steps / 4), ledger.left_with_overtime)
        for attempt in range(len(self._context.seeds) * ledger.steps // USUAL_STEPS):
            if self.known.gain(lowest) <= LEAST_GAIN_IN_OVERTIME * self.known.clean_return or ledger.spent >= last_step:
                return
            behind = self.known.behind(lowest)
            seed = behind[attempt % len(behind)]
            self._explorers = cycle([seed])
            ceiling = (lowest.ceiling + worst[seed].total) / 2
            style = EXPLORE if attempt % 2 else TO_AN_EDGE
            if (found := self._explore(ceiling, 1.0, last_step - ledger.spent, style=style)) is not None:
                for fall in self.known.falls:
                    fall.misses *= not fall.is_like(found)
                self.known.carry_over()

    def look_again(self) -> None:
        """Spend the steps that are left on wide sweeps, as long as the lowest fall leaves much of the return."""
        ledger = self._ledger
        while self._aims_at_edges and self._context.lowest.total > MUCH_LEFT * self.known.clean_return:
            if ledger.left < WIDE_SHARE * ledger.steps / 2:
                return
            if self._look_before_the_lowest():
                self.known.carry_over()
