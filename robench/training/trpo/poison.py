"""The attacker that corrupts some of a batch's rewards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from robench.learning.replay_buffer import Array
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
    count = round(poison.fraction * len(rewards))
    if poison.place == "episodes":
        rows = (rng.random(segments[-1] + 1) < poison.fraction)[segments]
    else:
        rows = (np.arange(len(rewards)) if poison.place == "first" else rng.permutation(len(rewards))) < count
    signal = rewards if poison.rewards == "flip" else rng.standard_normal(len(rewards))
    deltas = poison.delta / 2.0 ** np.arange(HALVINGS + 1 if poison.adaptive and rows.any() else 1)
    options = [Poisoned(np.where(rows, -delta * signal, rewards), rows, float(delta)) for delta in deltas]
    return min(options, key=lambda option: progress(option.rewards)) if len(options) > 1 else options[0]
