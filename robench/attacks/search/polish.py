"""A local search on short episodes, which changes one segment of a seed's worst episode at a time.

A beam judges its branches before their end, so it can drop a push that only pays later. Here every change is played
to the end. The changes that do harm are then tried together, which is exact where their effects add up.
"""

from collections.abc import Sequence

import numpy as np

from robench.attacks.search import trials
from robench.attacks.search.context import Context
from robench.attacks.search.guidance import unit_length
from robench.envs.stepper import Array
from robench.policies import DiscretePolicy

MOST_SEGMENTS = 24
CHANGES = 2  # of each segment: its directions reversed, and turned at random
SHARES = (0.25, 0.5, 0.75, 1.0)  # of the harmful changes, the most harmful first, that are tried together
LONGER = 2  # a plan that has outlasted its episode by this factor is given up


def cost(length: int) -> int:
    """Count the steps of polishing one episode."""
    return length * (1 + CHANGES * min(length, MOST_SEGMENTS) + len(SHARES))


def polish(context: Context, seed: int) -> None:
    """Polish for one round, which lowers the seed's worst episode if it can."""
    plan = unit_length(context.worst[seed].directions)
    segments = np.array_split(np.arange(len(plan)), min(len(plan), MOST_SEGMENTS))
    changed = np.tile(plan, (len(segments), CHANGES, 1, 1))
    for own, times in zip(changed, segments, strict=True):
        turn = unit_length(context.rng.standard_normal((1, plan.shape[1])))
        size = 3 if isinstance(context.aim.target.policy, DiscretePolicy) else context.rng.choice([0.5, 1, 3])
        own[0, times] = -plan[times] - 0.01 * turn
        own[1, times] = plan[times] + size * turn
    returns = _play(context, seed, [plan, *changed.reshape(-1, *plan.shape)])
    if not np.isfinite(returns[0]):  # the simulation became unstable
        return

    harms = returns[0] - returns[1:].reshape(len(segments), CHANGES)
    harmful = [index for index in np.argsort(-harms.max(1)) if harms[index].max() > 0]
    together = []
    for count in sorted({round(share * len(harmful)) for share in SHARES} - {0, 1}):
        combined = plan.copy()
        together.append(combined)
        for index in harmful[:count]:
            combined[segments[index]] = changed[index, harms[index].argmax(), segments[index]]
    if together:
        _play(context, seed, together)


def _play(context: Context, seed: int, plans: Sequence[Array]) -> Array:
    """Play plans for their returns. The lowest episode becomes the seed's worst, if it is lower."""
    rule = trials.planned(np.array(plans))
    return trials.try_out(context, [seed] * len(plans), rule, longest=LONGER * len(plans[0]))
