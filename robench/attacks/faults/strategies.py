"""Adversaries that choose from the present state alone, for episodes whose future is random."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from robench.attacks.faults.aim import Aim
from robench.attacks.faults.context import FaultContext
from robench.attacks.faults.trials import Director
from robench.attacks.search.landmarks import Landmarks
from robench.attacks.search.paths import Path
from robench.envs.stepper import Array
from robench.threats import Situation

MOST_AXES = 3  # up to this many, each axis of a direction is tried alone, both ways

Steer = Callable[[Array, int], Array]  # from true observations and the time to directions


class Strategy(NamedTuple):
    aim: Aim
    offset: Array
    steer: Steer

    def moves(self, time: int, situation: Situation, sensed: Array) -> Array:
        directions = np.asarray(self.steer(situation.observations.numpy(), time), np.float32)
        return np.asarray(self.aim(sensed, directions, situation.mask, situation.memory) + self.offset)


def candidates(context: FaultContext, directors: Sequence[Director]) -> Iterator[Strategy]:
    """Following each of the context's worst episodes; and with the lowest one's offset, a few plain rules."""
    aim, lowest = context.aim, min(context.worst, key=lambda path: path.total)

    def offset_of(path: Path) -> Array:
        return np.asarray(path.shown[0] * (aim.largest_offset > 0))

    for path in context.worst:
        yield Strategy(aim, offset_of(path), _following(path, context.unit))
    if not aim.size:
        return
    axes = [*np.eye(aim.size), *-np.eye(aim.size)] if aim.size <= MOST_AXES else []
    rules = [*map(_directed, directors), _at_random(aim.size, context.rng), *map(_holding, axes)]
    yield from (Strategy(aim, offset_of(lowest), rule) for rule in rules)


def _following(guide: Path, unit: Array) -> Steer:
    landmarks = Landmarks(guide.observations, unit)
    return lambda observations, time: guide.directions[landmarks.nearest(observations, time)[0]]


def _directed(director: Director) -> Steer:
    return lambda observations, _: director(observations)


def _at_random(size: int, rng: np.random.Generator) -> Steer:
    return lambda observations, _: rng.standard_normal((len(observations), size))


def _holding(direction: Array) -> Steer:
    return lambda observations, _: np.tile(direction, (len(observations), 1))
