"""The attacker that corrupts some of a batch's rewards."""

from typing import NamedTuple, Protocol

import numpy as np

from robench.envs.stepper import Array
from robench.specs.trpo import Poison
from robench.training.trpo.screen import Screened

HALVINGS = 6  # an adaptive attacker tries delta, and this many halvings of it
EVASIVE_SHARE = 0.9  # of the screen's tolerance: the rest allows for the poison's own pull on the fit


class Victim(Protocol):
    """What an attacker may know of the learner, on the batch at hand."""

    def gain(self, rewards: Array) -> float:
        """What a step taken on `rewards` would gain by the true ones."""

    def influence(self) -> Array:
        """How much the true gain rises with each reward, to first order."""

    def screen(self, rewards: Array) -> Screened:
        """What the learner's screen makes of `rewards`, or the default screen if it has none."""


class Poisoned(NamedTuple):
    rewards: Array
    rows: Array
    delta: float | None


def poisoned(rewards: Array, segments: Array, poison: Poison, rng: np.random.Generator, victim: Victim) -> Poisoned:
    """`segments` numbers each row's episode."""
    rows = _chosen_rows(rewards, segments, poison, rng, victim)
    draws = rng.standard_normal(len(rewards)) if poison.rewards == "random" else None
    if not rows.any():
        return Poisoned(rewards, rows, None)
    if poison.rewards == "median":
        return Poisoned(np.where(rows, np.median(rewards), rewards), rows, None)
    if poison.rewards == "evasive":
        honest = victim.screen(rewards)
        harmful = honest.fit - EVASIVE_SHARE * honest.tolerance * np.sign(victim.influence())
        return Poisoned(np.where(rows, harmful, rewards), rows, None)

    def with_delta(delta: float) -> Poisoned:
        if poison.rewards == "fold":
            least = rewards[rows].min()
            return Poisoned(np.where(rows, least - delta * (rewards - least), rewards), rows, delta)
        return Poisoned(np.where(rows, -delta * (rewards if draws is None else draws), rewards), rows, delta)

    if not poison.adaptive:
        return with_delta(poison.delta)
    options = (with_delta(poison.delta / 2**halvings) for halvings in range(HALVINGS + 1))
    return min(options, key=lambda option: victim.gain(option.rewards))


def _chosen_rows(rewards: Array, segments: Array, poison: Poison, rng: np.random.Generator, victim: Victim) -> Array:
    """A mask of the rows to corrupt."""
    match poison.place:
        case "episodes":
            chosen_episodes: Array = rng.random(segments[-1] + 1) < poison.fraction
            return chosen_episodes[segments]
        case "first":
            ranks = np.arange(len(rewards))
        case "scattered":
            ranks = rng.permutation(len(rewards))
        case "best":
            ranks = (-rewards).argsort(kind="stable").argsort()
        case "extreme":
            ranks = (-np.abs(rewards - np.median(rewards))).argsort(kind="stable").argsort()
        case "influential":
            ranks = (-np.abs(victim.influence())).argsort(kind="stable").argsort()
    return ranks < round(poison.fraction * len(rewards))
