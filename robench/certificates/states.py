"""The states that certificates are computed in."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.policies import ContinuousPolicy, Policy, masked
from robench.rollout import Episode, play
from robench.rollout.episodes import Step
from robench.rollout.recording import LARGE_OBSERVATIONS
from robench.storage.tracks import Track
from robench.zoo import Agent

CONSTANT = 1e-5  # a continuous action that never moves further than this counts as constant


class States(NamedTuple):
    observations: Tensor  # images stay bytes
    masks: Tensor  # the discrete actions that each state allows
    memories: Tensor | None = None  # a recurrent policy's, as it came to each state in a clean episode

    def chunks(self, size: int) -> Iterator["States"]:
        for first in range(0, len(self.masks), size):
            yield self.rows(slice(first, first + size))

    def rows(self, kept: slice) -> "States":
        return States(self.observations[kept], self.masks[kept], None if self.memories is None else self.memories[kept])


def visited(agent: Agent, seeds: Sequence[int], count: int, stochastic: bool) -> States:
    """Up to `count` states, drawn evenly from clean episodes. Longer episodes take no more room."""
    policy = agent.policy
    with agent.make_env() as env:
        dtype = torch.uint8 if env.observation_space.dtype == np.uint8 else torch.float32
    memory = policy.initial_state(count)
    kept = States(
        torch.empty(count, *policy.observation_shape, dtype=dtype),
        torch.empty(count, policy.actions, dtype=torch.bool),
        None if memory is None else memory.new_empty(memory.shape),
    )
    reservoir = _Reservoir(count)

    def keep_some(step: Step) -> None:
        situation = step.situation
        for place, row in reservoir.admit(len(situation.observations)).items():
            kept.observations[place] = situation.observations[row]
            kept.masks[place] = True if situation.mask is None else situation.mask[row]
            if kept.memories is not None and situation.memory is not None:
                kept.memories[place] = situation.memory[row]

    play(policy, agent.make_env, [Episode(seed) for seed in seeds], stochastic=stochastic, record=keep_some)
    return kept.rows(slice(reservoir.seen))


def are_in_tracks(policy: Policy) -> bool:
    """Whether clean tracks hold all of this policy's states. They hold no masks, memories or large observations."""
    small = math.prod(policy.observation_shape) <= LARGE_OBSERVATIONS
    return small and isinstance(policy, ContinuousPolicy) and policy.initial_state(1) is None


def of_tracks(policy: Policy, clean: Sequence[Track], count: int) -> States:
    """Give what `visited` would for these episodes, without playing them again."""
    observations = np.concatenate([track.shown(policy.observation_shape) for track in clean])
    times = np.concatenate([np.arange(len(track.actions)) for track in clean])
    as_played = times.argsort(kind="stable")
    kept = list(_Reservoir(count).admit(len(times)).values())
    masks = torch.ones(len(kept), policy.actions, dtype=torch.bool)
    return States(torch.from_numpy(observations[as_played[kept]]), masks)


class _Reservoir:
    """Draws `count` things evenly from a stream of unknown length."""

    def __init__(self, count: int) -> None:
        self.seen = 0
        self._count = count
        self._rng = np.random.default_rng(0)

    def admit(self, things: int) -> dict[int, int]:
        """Say which of the next `things` are kept: for each place that changes, the number of the one that takes it."""
        taken = {}
        for number in range(things):
            place = self.seen if self.seen < self._count else int(self._rng.integers(self.seen + 1))
            self.seen += 1
            if place < self._count:
                taken[place] = number
        return taken


@torch.no_grad()
def acts_alike(policy: Policy, states: States) -> bool:
    """Whether the policy takes one and the same action in all of several states."""
    outputs = [policy.step(part.observations.float(), part.memories)[0] for part in states.chunks(64)]
    actions = policy.action(masked(torch.cat(outputs), states.masks))
    return len(actions) > 1 and bool((actions - actions[0]).abs().max() <= CONSTANT)
