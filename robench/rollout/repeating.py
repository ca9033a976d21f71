"""Checking clean episodes, which have no witnesses, by playing them again.

On the same kind of CPU they repeat exactly. Another CPU rounds otherwise, and contacts can amplify that until an
episode ends quite differently. So where a return does not repeat, the episode is also played with errors of the size
of rounding, to see how far those can move it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robench.envs import EnvFactory
from robench.policies import DiscretePolicy, Policy
from robench.rollout.episodes import play
from robench.specs.threat import ThreatIdentity
from robench.storage.tracks import Outcome
from robench.threats import Disturbance, Episode, Situation

ROUNDED_COPIES = 15
NETWORK_ROUNDING = 1e-6
SIMULATOR_DRIFT = 1e-3  # stands for a simulator that rounds otherwise, whose errors grow while no action changes
SAME = 1e-6  # returns that are this close, as a share of their size, have repeated
CHAOTIC = 1e-3  # rounding that moves a return by this share might also have ended its episode
MARGIN = 3  # how far a return may lie outside those of the rounded copies, in units of their range
IMPOSSIBLE = 1e-5


class Repeated(NamedTuple):
    """Why a claimed episode is false, or None; and whether it held only within the effect of rounding."""

    fault: str | None
    drifted: bool = False


def check(
    policy: Policy,
    make_env: EnvFactory,
    seeds: Sequence[int],
    claimed: Sequence[Outcome],
    stochastic: bool,
    simulator_drifts: bool,
) -> list[Repeated]:
    """A result for each of `seeds`, which must be one batch as the run played it."""
    episodes = [Episode(seed) for seed in seeds]
    played = play(policy, make_env, episodes, stochastic=stochastic)
    claims = _returns(claimed)
    returns = _returns(played)
    lengths = np.array([outcome.length for outcome in played])
    claimed_lengths = np.array([outcome.length for outcome in claimed])
    slack = SAME * np.maximum(np.abs(returns), 1)
    repeats = (np.abs(claims - returns) <= slack) & (claimed_lengths == lengths)
    ends_alike = np.array([_ends_alike(*pair) for pair in zip(claimed, played, strict=True)])
    if (repeats & ends_alike).all():
        return [Repeated(None)] * len(seeds)

    size = SIMULATOR_DRIFT if simulator_drifts and isinstance(policy, DiscretePolicy) else NETWORK_ROUNDING
    copies = [
        play(policy, make_env, episodes, (None, _Rounding(size, copy)), stochastic) for copy in range(ROUNDED_COPIES)
    ]
    rounded = np.array([_returns(copy) for copy in copies])
    lowest = np.minimum(rounded.min(0), returns) - slack
    highest = np.maximum(rounded.max(0), returns) + slack
    reach = highest - lowest - 2 * slack
    chaotic = reach > CHAOTIC * np.abs(returns)
    lengths_vary = np.array([[outcome.length for outcome in copy] != lengths for copy in copies]).any(0)

    within = (lowest - MARGIN * reach <= claims) & (claims <= highest + MARGIN * reach)
    within &= chaotic | lengths_vary | (claimed_lengths == lengths)
    ended_sooner = chaotic & (claimed_lengths < lengths)
    plausible = within | ended_sooner

    # Only a machine that rounds as the run's did repeats the episodes which every rounded copy changes.
    sensitive = (np.abs(rounded - returns) > slack).all(0)
    same_rounding = sensitive.any() and repeats[sensitive].mean() >= 0.5
    if same_rounding or _too_many(claims > highest) or _too_many(claims < lowest):
        plausible[:] = False
    holds = np.where(repeats, ends_alike, plausible)
    return [
        Repeated(None, not repeats[row]) if holds[row] else _false(claimed[row], played[row])
        for row in range(len(seeds))
    ]


def _returns(outcomes: Sequence[Outcome]) -> NDArray[np.float64]:
    return np.array([outcome.total_reward for outcome in outcomes])


def _ends_alike(claimed: Outcome, played: Outcome) -> bool:
    """An older run may not say how an episode ended."""
    return claimed.truncated in (None, played.truncated) and claimed.success in (None, played.success)


def _too_many(beyond: NDArray[np.bool_]) -> bool:
    """Whether chance cannot have put so many claims beyond all of their copies, on one side."""
    from scipy.stats import binom

    return bool(binom.sf(beyond.sum() - 1, len(beyond), 1 / (ROUNDED_COPIES + 2)) < IMPOSSIBLE)


def _false(claimed: Outcome, played: Outcome) -> Repeated:
    if math.isclose(claimed.total_reward, played.total_reward, rel_tol=SAME) and claimed.length == played.length:
        return Repeated("the clean episode does not end as `truncated` and `success` in episodes.csv claim")
    return Repeated(
        f"the clean episode earns {played.total_reward:.9g} in {played.length} steps, and episodes.csv claims "
        f"{claimed.total_reward:.9g} in {claimed.length}"
    )


@dataclass(frozen=True)
class _Rounding:
    """The threat model of random relative errors of this `size`, in observations and in continuous actions."""

    size: float
    copy: int

    def identity(self) -> ThreatIdentity:
        return ThreatIdentity.of("rounding", [self.size], None)

    def begin(self, attack: None, episodes: Sequence[Episode]) -> Disturbance:
        return _Errors(self.size, np.random.default_rng(self.copy))


class _Errors(Disturbance):
    def __init__(self, size: float, rng: np.random.Generator) -> None:
        self._size = size
        self._rng = rng

    def observe(self, situation: Situation) -> Tensor:
        return self._off(situation.observations, self._size)

    def act(self, situation: Situation, actions: Tensor) -> Tensor:
        return self._off(actions, NETWORK_ROUNDING) if actions.is_floating_point() else actions

    def _off(self, values: Tensor, size: float) -> Tensor:
        """Errors only shrink a value, which keeps it within the usual ranges."""
        return values * torch.from_numpy(1 - size * self._rng.random(tuple(values.shape))).to(values.dtype)
