"""The search of faults where the future is random: an adversary that chooses from the present state alone."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from robench.attacks.base import Target
from robench.attacks.search import schedule, trials
from robench.attacks.search.aim import Aim
from robench.attacks.search.context import Context, aim_at, opened
from robench.attacks.search.fault_aim import FaultAim
from robench.attacks.search.landmarks import Landmarks
from robench.attacks.search.paths import Path
from robench.attacks.search.problem import Found, Problem
from robench.envs.gym_stepper import Copying
from robench.envs.stepper import Array
from robench.errors import UnstableError
from robench.rollout import HIDDEN_SEEDS
from robench.rollout.world import View
from robench.threats import Situation

GUIDING_SEEDS = range(HIDDEN_SEEDS, HIDDEN_SEEDS + 3)
CHOOSING_SEEDS = range(GUIDING_SEEDS.stop, GUIDING_SEEDS.stop + 6)
MOST_AXES = 3  # up to this many, each axis of a direction is tried alone, both ways


class _Strategy(NamedTuple):
    aim: Aim
    rule: trials.Rule
    guide: Path  # whose offset it holds

    def moves(self, time: int, situation: Situation, sensed: Array) -> Array:
        view = View(situation.rows, situation.observations.numpy(), sensed, situation.mask, situation.memory)
        directions = np.asarray(self.rule(view, time), np.float32)
        offset = self.guide.moves[0] * (self.aim.largest_offset > 0)
        return np.asarray(self.aim.moves(view, directions) + offset)


def play_best_strategy(target: Target, problem: Problem, copying: Copying | None) -> Found:
    """Search episodes of hidden seeds, which guide strategies. Play the one that does most harm on other seeds."""
    tuning = replace(problem, seeds=GUIDING_SEEDS, known=(), rivals=())
    aim = aim_at(target, tuning)
    assert isinstance(aim, FaultAim)
    resting = aim.paths_of(tuning.episodes, aim.play(GUIDING_SEEDS).tracks)
    with opened(aim, resting, copying or Copying.REPLAY) as context:
        schedule.lower(context, copying)

    def mean_return(strategy: _Strategy) -> float:
        try:
            return fmean(track.total for track in aim.play(CHOOSING_SEEDS, strategy).tracks)
        except UnstableError:
            return math.inf

    best = min(_candidates(context), key=mean_return)
    return Found(aim.play(problem.seeds, best).tracks, None, drew=True)


def _candidates(context: Context) -> Iterator[_Strategy]:
    """Follow each of the context's worst episodes. Then try a few plain rules, with the lowest one's offset."""
    aim = context.aim
    for path in context.worst:
        yield _Strategy(aim, _following(path, aim.unit), path)
    if not aim.size:
        return
    rules = [trials.directed(director) for director in aim.guidance.directors]
    rules.append(lambda view, _: aim.rng.standard_normal((len(view.rows), aim.size)))
    if aim.size <= MOST_AXES:
        rules += map(_holding, [*np.eye(aim.size), *-np.eye(aim.size)])
    for rule in rules:
        yield _Strategy(aim, rule, context.lowest)


def _following(guide: Path, unit: Array) -> trials.Rule:
    landmarks = Landmarks(guide.observations, unit)
    return lambda view, time: guide.directions[landmarks.nearest(view.observations, time)[0]]


def _holding(direction: Array) -> trials.Rule:
    return lambda view, _: np.tile(direction, (len(view.rows), 1))
