"""Whole episodes that are tried without branching: under a director, or under one constant offset of the sensors."""

import copy
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from robench.attacks.faults.context import FaultContext
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.paths import Tree
from robench.attacks.search.sweep import Style, Sweep
from robench.envs.stepper import Array

Director = Callable[[Array], Array]  # from true observations to directions
LEAST_TRIES, MOST_TRIES = 6, 64  # offsets in one round
ROUND = 0.25  # the share of the steps that a round may take
IDLE_ROUNDS, NO_GAIN = 4, 1e-3  # the search for an offset ends after this many rounds that gain less than this share


class _Trial(Sweep):
    """One branch for each entry of `seeds`. It is given up once it cannot end below its seed's worst episode."""

    def __init__(self, context: FaultContext, seeds: Sequence[int], director: Director | None) -> None:
        super().__init__(context, seeds, Style(keep=(), leads={Lead.NOTHING: 1}), 1, segment=10, last_step=np.inf)
        self._director, self.returns = director, np.full(len(seeds), np.inf)

    def _next_generation(self, branches: Branches, time: int) -> Branches:
        # Only the bar from before the trial counts, so that all tries on one seed are judged alike.
        bars = np.array([self.context.worst[seed].total for seed in branches.seeds])
        return branches[np.flatnonzero(branches.totals + self._least_to_come <= bars)]

    def _directions(self, branches: Branches, time: int) -> Array:
        return self._director(branches.observations) if self._director else np.zeros_like(branches.deviations)

    def _step(self, branches: Branches, tree: Tree, time: int) -> Array:
        ended = super()._step(branches, tree, time)
        self.returns[branches.rows[ended]] = branches.totals[ended]
        return ended

    def lower(self) -> Array:
        for seed, path in self.run().items():
            self.context.worst[seed] = path
        return self.returns


class _Steady(_Trial):
    """Each branch keeps one of `directions`."""

    def __init__(self, context: FaultContext, seeds: Sequence[int], directions: Array) -> None:
        super().__init__(context, seeds, None)
        self._held = directions.astype(np.float32)

    def _directions(self, branches: Branches, time: int) -> Array:
        return np.asarray(self._held[branches.rows])


def try_out(
    context: FaultContext, seeds: Sequence[int], director: Director | None = None, offsets: Array | None = None
) -> Array:
    """The returns, which are infinite for a try that was given up. Any that is lower becomes its seed's worst."""
    own = copy.copy(context)
    own.offsets = offsets
    return _Trial(own, seeds, director).lower()


def try_steady_pushes(context: FaultContext, steps: float) -> None:
    """Push in one direction for a whole episode, on one seed for each direction, and then the most harmful on all.

    A steady push builds up a drift that short branches do not show.
    """
    size, worst = context.aim.size, context.worst
    corners = np.unique(context.rng.choice([-1.0, 1.0], (4 * MOST_TRIES, size)), axis=0)
    count = int(np.clip(steps / fmean(len(path.rewards) for path in worst), LEAST_TRIES, MOST_TRIES))
    directions = context.rng.permutation(np.vstack([corners, np.eye(size), -np.eye(size)]))[:count]
    seeds = np.resize(np.argsort([-path.total for path in worst]), len(directions))
    returns = _Steady(context, seeds.tolist(), directions).lower()
    if np.isfinite(returns.min()):
        _Steady(context, range(len(worst)), np.tile(directions[returns.argmin()], (len(worst), 1))).lower()


def find_offsets(context: FaultContext, steps: float, directors: Sequence[Director], states: Array) -> bool:
    """Each round tries new offsets, each on one seed, and then the most harmful on all. False if the steps ran out.

    The first are those that push the actions one way in most states. Later ones also flip signs of the best so far.
    """
    aim, rng, worst, places = context.aim, context.rng, context.worst, np.arange(len(context.worst))
    last_step, idle, actions = context.meter.steps + steps, 0, context.target.policy.actions
    best = np.sign(min(worst, key=lambda path: path.total).shown[0]) * aim.largest_offset  # a lower level's, in full
    axes = rng.permutation(np.vstack([np.eye(actions), -np.eye(actions)]))
    waiting = [*([best] if best.any() else []), *(aim.offset(d(states)) for d in directors), *map(aim.offset, axes)]

    def fresh() -> Array:
        signs, kind = rng.choice([-1, 1], len(best)), rng.random()
        if kind < 0.6 and best.any():
            flipped = rng.random(len(best)) < rng.integers(1, 4) / np.count_nonzero(aim.largest_offset)
            return np.asarray(np.where(flipped, -best, np.where(best == 0, signs * aim.largest_offset, best)))
        return aim.offset(rng.standard_normal(actions)) if kind < 0.8 else np.asarray(signs * aim.largest_offset)

    while idle < IDLE_ROUNDS and (left := last_step - context.meter.steps) > 0:
        before, length = fmean(path.total for path in worst), fmean(len(path.rewards) for path in worst)
        count = int(np.clip(min(left, ROUND * steps) / length, LEAST_TRIES, MOST_TRIES))
        offsets = np.array([waiting.pop(0) if waiting else fresh() for _ in range(count)])
        seeds = np.resize(rng.permutation(places), count)
        returns = try_out(context, seeds.tolist(), offsets=offsets)
        if np.isfinite(returns.min()):
            try_out(context, places.tolist(), offsets=np.tile(offsets[returns.argmin()], (len(places), 1)))
        best = min(worst, key=lambda path: path.total).shown[0] * (aim.largest_offset > 0)
        gain = before - fmean(path.total for path in worst)
        idle = 0 if waiting or gain > NO_GAIN * fmean(path.size for path in worst) else idle + 1
    return idle == IDLE_ROUNDS
