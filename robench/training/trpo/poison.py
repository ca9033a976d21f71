"""The attacker that corrupts some of a batch's rewards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from robench.envs.stepper import Array
from robench.specs.trpo import Poison

HALVINGS = 6  # an adaptive attacker tries delta, and this many halvings of it


class Poisoned(NamedTuple):
    rewards: Array
    rows: Array
    delta: float


def poisoned(
    rewards: Array, segments: Array, poison: Poison, rng: np.random.Generator, progress: Callable[[Array], float]
) -> Poisoned:
    """`segments` numbers each row's episode. `progress` tells how much the learner would gain from given rewards."""
    rows = _chosen_rows(segments, poison, rng)
    signal = rewards if poison.rewards == "flip" else rng.standard_normal(len(rewards))

    def with_delta(delta: float) -> Poisoned:
        return Poisoned(np.where(rows, -delta * signal, rewards), rows, delta)

    if not (poison.adaptive and rows.any()):
        return with_delta(poison.delta)
    options = (with_delta(poison.delta / 2**halvings) for halvings in range(HALVINGS + 1))
    return min(options, key=lambda option: progress(option.rewards))


def _chosen_rows(segments: Array, poison: Poison, rng: np.random.Generator) -> Array:
    """A mask of the rows to corrupt."""
    if poison.place == "episodes":
        chosen_episodes: Array = rng.random(segments[-1] + 1) < poison.fraction
        return chosen_episodes[segments]
    ranks = np.arange(len(segments)) if poison.place == "first" else rng.permutation(len(segments))
    return ranks < round(poison.fraction * len(segments))
