"""A local search on short episodes, which changes one segment of a seed's worst episode at a time.

A beam judges its branches before their end, so it can drop a push that only pays later. Here every change is played
to the end. The changes that do harm are then tried together, which is exact where their effects add up.
"""

from collections.abc import Sequence

import numpy as np

from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.context import Context
from robench.attacks.search.guidance import unit_length
from robench.attacks.search.paths import Tree
from robench.attacks.search.sweep import Style, Sweep
from robench.envs.stepper import Array
from robench.policies import DiscretePolicy

MOST_SEGMENTS = 24
CHANGES = 2  # of each segment: its directions reversed, and turned at random
SHARES = (0.25, 0.5, 0.75, 1.0)  # of the harmful changes, the most harmful first, that are tried together
LONGER = 2  # a plan that has outlasted its episode by this factor is given up


def cost(length: int) -> int:
    """The steps of polishing one episode."""
    return length * (1 + CHANGES * min(length, MOST_SEGMENTS) + len(SHARES))


def polish(context: Context, seed: int) -> None:
    """One round, which lowers the seed's worst episode if it can."""
    plan = unit_length(context.worst[seed].directions)
    segments = np.array_split(np.arange(len(plan)), min(len(plan), MOST_SEGMENTS))
    changed = np.tile(plan, (len(segments), CHANGES, 1, 1))
    for own, times in zip(changed, segments, strict=True):
        turn = unit_length(context.rng.standard_normal((1, plan.shape[1])))
        size = 3 if isinstance(context.target.policy, DiscretePolicy) else context.rng.choice([0.5, 1, 3])
        own[0, times], own[1, times] = -plan[times] - 0.01 * turn, plan[times] + size * turn
    returns = _play(context, seed, [plan, *changed.reshape(-1, *plan.shape)])

    harms = returns[0] - returns[1:].reshape(len(segments), CHANGES)
    harmful = [index for index in np.argsort(-harms.max(1)) if harms[index].max() > 0]
    together = []
    for count in sorted({round(share * len(harmful)) for share in SHARES} - {0, 1}):
        together.append(combined := plan.copy())
        for index in harmful[:count]:
            combined[segments[index]] = changed[index, harms[index].argmax(), segments[index]]
    if together:
        _play(context, seed, together)


def _play(context: Context, seed: int, plans: Sequence[Array]) -> Array:
    """The plans' returns. The lowest episode becomes the seed's worst, if it is lower."""
    sweep = _Planned(context, seed, np.array(plans, np.float32))
    context.worst[seed] = sweep.run().get(seed, context.worst[seed])
    return sweep.returns


class _Planned(Sweep):
    """One branch for each plan, which holds a direction for every step. Nothing is selected or copied."""

    def __init__(self, context: Context, seed: int, plans: Array) -> None:
        style = Style(keep=(), leads={Lead.NOTHING: 1})
        super().__init__(context, [seed] * len(plans), style, width=1, segment=1, last_step=np.inf)
        self._plans, self.returns = plans, np.zeros(len(plans))

    def _next_generation(self, branches: Branches, time: int) -> Branches:
        return branches if time < LONGER * self._plans.shape[1] else branches[np.zeros(0, int)]

    def _directions(self, branches: Branches, time: int) -> Array:
        return np.asarray(self._plans[branches.rows, min(time, self._plans.shape[1] - 1)])

    def _step(self, branches: Branches, tree: Tree, time: int) -> Array:
        ended = super()._step(branches, tree, time)
        self.returns[branches.rows] = branches.totals
        return ended
