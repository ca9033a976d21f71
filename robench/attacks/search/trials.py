"""Whole episodes that are tried without branching, each under one plain rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from robench.attacks.learned.stored_networks import Network
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.context import Context
from robench.attacks.search.fault_aim import FaultAim
from robench.attacks.search.paths import Tree
from robench.attacks.search.sweep import Style, Sweep
from robench.envs.stepper import Array, Transition
from robench.errors import UnstableError
from robench.rollout import record
from robench.rollout.world import View
from robench.threats.faults.chosen import COUNTERPARTS

LEAST_TRIES, MOST_TRIES = 6, 64  # in one round
ROUND = 0.25  # the share of the steps that a round of offsets may take
IDLE_ROUNDS, NO_GAIN = 4, 1e-3  # the search for an offset ends after this many rounds that gain less than this share

Rule = Callable[[View, int], Array]  # from a view and the time to directions


def directed(director: Network) -> Rule:
    """Follow a director."""
    return lambda view, _: director(view.observations)


def planned(plans: Array) -> Rule:
    """Follow each row's plan, which has a direction for every step. Its last one holds from then on."""
    directions = plans.astype(np.float32)
    return lambda view, time: directions[view.rows, min(time, plans.shape[1] - 1)]


def try_out(
    context: Context, seeds: Sequence[int], rule: Rule, offsets: Array | None = None, longest: int | None = None
) -> Array:
    """Play one episode for each entry of `seeds`, and give the returns. One that is lower becomes its seed's worst.

    With `longest`, each is played for up to that many steps. Without, it is given up once it cannot end below its
    seed's worst episode, and its return is infinite. So is that of an unstable simulation.
    """
    trial = _Trial(context, seeds, rule, offsets, longest)
    for seed, path in trial.run().items():
        context.worst[seed] = path
    return trial.returns


class _Trial(Sweep):
    """A sweep in which nothing is selected or copied."""

    def __init__(
        self, context: Context, seeds: Sequence[int], rule: Rule, offsets: Array | None, longest: int | None
    ) -> None:
        style = Style(keep=(), leads={Lead.NOTHING: 1})
        super().__init__(context, seeds, style, width=1, segment=1 if longest else 10, offsets=offsets)
        self._rule = rule
        self._longest = longest
        self._before = np.array([path.total for path in context.worst])  # so that all tries are judged alike
        self.returns = np.zeros(len(seeds))

    def _next_generation(self, branches: Branches, time: int) -> Branches:
        if self._longest:
            return branches if time < self._longest else branches[np.zeros(0, int)]
        hopeful = branches.totals + self._least_to_come <= self._before[branches.seeds]
        self.returns[branches.rows[~hopeful]] = np.inf
        return branches[hopeful]

    def _directions(self, branches: Branches, view: View, time: int) -> Array:
        return self._rule(view, time)

    def _step(self, branches: Branches, tree: Tree, time: int) -> Transition:
        step = super()._step(branches, tree, time)
        self.returns[branches.rows] = np.where(step.unstable, np.inf, branches.totals)
        return step


def try_random_moves(context: Context, aim: FaultAim) -> None:
    """Start no higher than the fault's random counterpart. With few moves to make, luck can beat a search."""
    first, *others = aim.faults.installed
    if others or first.kind not in COUNTERPARTS:
        return
    random = replace(aim.faults, installed=(first._replace(kind=COUNTERPARTS[first.kind]),))
    episodes = aim.problem.episodes
    try:
        tracks, _ = record(aim.target.policy, aim.target.agent.make_env, random, None, episodes)
    except UnstableError:
        return
    for seed, path in enumerate(aim.paths_of(episodes, tracks)):
        if path.total < context.worst[seed].total:
            context.worst[seed] = path


def try_steady_pushes(context: Context, steps: float) -> Network | None:
    """Push in one direction for a whole episode, on one seed for each direction, and then the most harmful on all.

    A steady push builds up a drift that short branches do not show. If one does harm, it is given as a director.
    """
    size = context.aim.size
    corners = np.unique(context.rng.choice([-1.0, 1.0], (4 * MOST_TRIES, size)), axis=0)
    directions = context.rng.permutation(np.vstack([corners, np.eye(size), -np.eye(size)]))[: _tries(context, steps)]
    highest_first = np.argsort([-path.total for path in context.worst])
    before = list(context.worst)
    returns = try_out(context, np.resize(highest_first, len(directions)).tolist(), planned(directions[:, None]))
    if all(path is old for path, old in zip(context.worst, before, strict=True)):
        return None
    best = directions[returns.argmin()].astype(np.float32)

    def steady(observations: Array) -> Array:
        return np.tile(best, (len(observations), 1))

    try_out(context, range(len(context.worst)), directed(steady))
    return steady


def find_offsets(context: Context, aim: FaultAim, steps: float) -> bool:
    """Try rounds of new offsets, each on one seed, and then the most harmful on all. False if the steps ran out.

    The first are those that push the actions one way in most states. Later ones also flip signs of the best so far.
    """
    worst = context.worst
    last_step = context.meter.steps + steps
    unit_vectors = np.eye(aim.target.policy.actions)
    axes = context.rng.permutation(np.vstack([unit_vectors, -unit_vectors]))
    best = np.sign(context.lowest.moves[0]) * aim.largest_offset  # a lower level's, in full
    waiting = [best] if best.any() else []
    waiting += [*aim.directed_offsets(), *map(aim.offset, axes)]
    resting = planned(np.zeros((max(MOST_TRIES, len(worst)), 1, aim.size)))
    idle = 0
    while idle < IDLE_ROUNDS and (left := last_step - context.meter.steps) > 0:
        before = fmean(path.total for path in worst)
        count = _tries(context, min(left, ROUND * steps))
        offsets = np.array([waiting.pop(0) if waiting else _fresh_offset(aim, best) for _ in range(count)])
        seeds = np.resize(context.rng.permutation(len(worst)), count)
        returns = try_out(context, seeds.tolist(), resting, offsets)
        if np.isfinite(returns.min()):
            try_out(context, range(len(worst)), resting, np.tile(offsets[returns.argmin()], (len(worst), 1)))
        best = context.lowest.moves[0] * (aim.largest_offset > 0)
        gain = before - fmean(path.total for path in worst)
        idle = 0 if waiting or gain > NO_GAIN * fmean(path.size for path in worst) else idle + 1
    return idle == IDLE_ROUNDS


def _tries(context: Context, steps: float) -> int:
    """Count the episodes that a round of about `steps` tries."""
    length = fmean(len(path.rewards) for path in context.worst)
    return int(np.clip(steps / length, LEAST_TRIES, MOST_TRIES))


def _fresh_offset(aim: FaultAim, best: Array) -> Array:
    """Draw an offset: mostly the best with a few signs flipped, or else one for a random push, or a random corner."""
    corner = aim.rng.choice([-1, 1], len(best)) * aim.largest_offset
    kind = aim.rng.random()
    if kind < 0.6 and best.any():
        flipped = aim.rng.random(len(best)) < aim.rng.integers(1, 4) / np.count_nonzero(aim.largest_offset)
        return np.asarray(np.where(flipped, -best, np.where(best == 0, corner, best)))
    return aim.offset(aim.rng.standard_normal(aim.target.policy.actions)) if kind < 0.8 else np.asarray(corner)
