"""Sharpening a fall that only just comes about, until all seeds can be led into it.

Staying near such a fall is not enough, since an episode that lags a little recovers. Sharpening learns how to go
further. Its branches follow a plan with random deviations. From their steps it fits a linear model for each time, and
works back from the fall to the state and the push that count most there, as the costate does in optimal control. The
next round keeps the branches that lead by that measure, and its plan has turned towards those pushes.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d

from robench.attacks.search.aim import ObservationAim
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.context import Context
from robench.attacks.search.guidance import unit_length
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.paths import Path, Tree
from robench.attacks.search.sweep import Keep, Style, Sweep
from robench.envs.stepper import Array, Transition
from robench.policies import ContinuousPolicy
from robench.rollout.world import View

DEVIATIONS = (0.4, 0.5, 0.6, 1.1)  # the longest can reverse the push on a single action
ROUND = Style((Keep.NEAR_GUIDE,), {Lead.GUIDE: 1}, segment=3, surviving=0.5, deviations=DEVIATIONS, restless=True)
BRANCHES, LEAST_WIDTH = 48, 4  # of all seeds together, and of each
MOST_INPUTS = 32  # so many branches cannot fit a model of more
OVERRUN, LEAST_OVERRUN = 0.2, 12  # a round may outlast its guide by this share, or these steps
WINDOW = 4  # the steps on either side of the peak that count
SHIFT = 20  # the peak may move by so many steps from one round to the next
POOLED = 3  # the rounds whose steps are fitted together
AT_EDGE, EDGE_SHARE = -0.3, 0.8  # where a guide ends so near an edge, this share of the way outwards leads to that
IDLE_ROUNDS, NEARER = 2, 0.15  # it ends after this many rounds that close less than this share of the gap
SETBACK = 0.25  # a round that loses so much progress shows that the task is too far from linear
RIDGE = 1e-3
TURN, SETTLING = 0.55, 0.85  # how far a plan turns in the first round, and the factor for each later one


def can_sharpen(ledger: Ledger) -> bool:
    aim = ledger.context.aim
    continuous = isinstance(aim, ObservationAim) and isinstance(aim.target.policy, ContinuousPolicy)
    return continuous and len(aim.unit) <= MOST_INPUTS and not ledger.replays


class Sharpening:
    """States are flat observations in the aim's units. `progress` is 0 in a usual state, and 1 at the guide's end."""

    def __init__(self, context: Context, guide: Path) -> None:
        self._context = context
        self._guide = guide
        self._peak = len(guide.rewards) - 1  # the time at which the branches come nearest to the fall
        self.length = len(guide.rewards) + max(LEAST_OVERRUN, round(OVERRUN * len(guide.rewards)))
        self.plan = unit_length(guide.directions)[np.minimum(np.arange(self.length), self._peak)]
        last = guide.observations[-1:]
        self._end = self.states(last)[0]
        outwards = self._end - self.states(context.aim.usual[context.clean.distances(last).argmin(1)])[0]
        self._outwards = outwards / max(float(outwards @ outwards), 1e-12)
        if context.edges and (nearness := context.edges.nearness(last.ravel())).max() > AT_EDGE:
            to_edge = context.edges.weight[:, nearness.argmax()] * context.aim.unit
            self._outwards = (1 - EDGE_SHARE) * self._outwards + EDGE_SHARE * to_edge
        self.costates: Array | None = None  # for each time, how much each coordinate adds to the progress at the peak
        self._steps: list[list[Array]] = [[] for _ in range(self.length)]  # for each time, those of each round
        self._reached = np.zeros(0)
        self._turn = TURN
        self.progress = -math.inf  # the best round's
        self._idle = 0

    @property
    def promising(self) -> bool:
        return self._idle < IDLE_ROUNDS

    def states(self, observations: Array) -> Array:
        return np.asarray(observations.reshape(len(observations), -1) / self._context.aim.unit, np.float64)

    def cost(self, seeds: Sequence[int]) -> int:
        return len(seeds) * _width(seeds) * self.length

    def play_round(self, ledger: Ledger, seeds: Sequence[int], ceiling: float) -> dict[int, Path]:
        """Sweep once, learn from it, and give the episodes that were found."""
        context = self._context
        self._reached = np.full((self.length, len(context.seeds)), -np.inf)
        sweep = _Round(context, seeds, ROUND, _width(seeds), ROUND.segment, ceiling=ceiling, guide=self._guide)
        sweep.sharpening = self
        found = sweep.run()
        ledger.enter(found)
        first = max(0, self._peak - SHIFT)
        reached = self._reached[first : self._peak + SHIFT, list(seeds)]
        self._peak = first + int(np.median(reached.argmax(0)))
        self._judge(float(np.mean(reached.max(0).clip(0, None))), bool(found))
        self._learn()
        return found

    def _judge(self, progress: float, found: bool) -> None:
        """Count the rounds that gain nothing."""
        if found or progress > self.progress + NEARER * max(0.1, 1 - max(0, self.progress)):
            self._idle = 0
        else:
            self._idle += IDLE_ROUNDS if progress < self.progress - SETBACK else 1
        self.progress = progress if found else max(progress, self.progress)

    def note(self, time: int, seeds: Array, before: Array, pushes: Array, after: Array) -> None:
        """Keep one step of a round's branches."""
        states = self.states(after)
        self._steps[time].append(np.hstack([self.states(before), pushes, states]))
        np.maximum.at(self._reached[time], seeds, 1 + (states - self._end) @ self._outwards)

    def _learn(self) -> None:
        inputs = len(self._outwards)
        last = min(self._peak + WINDOW, self.length - 1)
        self.costates = np.tile(self._outwards, (self.length, 1))
        pushes = np.zeros((last + 1, self.plan.shape[1]))
        costate = np.zeros(inputs)
        for time in range(last, -1, -1):
            if time >= self._peak - WINDOW:
                costate = costate + self._outwards
            if self._steps[time]:
                steps = np.vstack(self._steps[time][-POOLED:])
                slopes = _slopes(steps[:, :-inputs], steps[:, -inputs:] @ costate)
                costate = slopes[:inputs]
                self.costates[time] = costate
                pushes[time] = slopes[inputs:]
                costate = costate / max(1.0, np.linalg.norm(costate) / 1e6)  # in a chaotic task it would overflow
        better = unit_length(gaussian_filter1d(pushes, 1, axis=0, mode="nearest"))
        # Where the rounds disagree the plan gets shorter, so that the deviations count for more.
        self.plan[: last + 1] += self._turn * (better - self.plan[: last + 1])
        self._turn *= SETTLING


def _width(seeds: Sequence[int]) -> int:
    return max(LEAST_WIDTH, round(BRANCHES / len(seeds)))


def _slopes(causes: Array, effects: Array) -> Array:
    """Fit `effects` as a linear function of `causes`, by ridge regression."""
    centred = causes - causes.mean(0)
    products = centred.T @ centred
    damping = np.diag(RIDGE * products.diagonal() + 1e-9)
    return np.linalg.solve(products + damping, centred.T @ (effects - effects.mean()))


class _Round(Sweep):
    """A sweep along the plan. The first has no costates yet, and keeps the branches near the guide."""

    sharpening: Sharpening

    def _next_generation(self, branches: Branches, time: int) -> Branches:
        if time + self.segment > self.sharpening.length:
            return branches[np.zeros(0, int)]
        return super()._next_generation(branches, time)

    def _scores(self, reason: Keep, branches: Branches, time: int) -> Array:
        if self.sharpening.costates is None:
            return super()._scores(reason, branches, time)
        states = self.sharpening.states(self.context.world.observations[branches.rows])
        return np.asarray(-states @ self.sharpening.costates[time])

    def _directions(self, branches: Branches, view: View, time: int) -> Array:
        self._unpushed, _ = self.context.aim.act(view, view.observations)
        return unit_length(self.sharpening.plan[time] + branches.deviations)

    def _step(self, branches: Branches, tree: Tree, time: int) -> Transition:
        step = super()._step(branches, tree, time)
        level = tree.levels[-1]
        sound = ~step.unstable
        pushes = level.actions - self._unpushed
        self.sharpening.note(
            time, branches.seeds[sound], level.observations[sound], pushes[sound], step.observations[sound]
        )
        return step
