"""The states that certificates are computed in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.policies import Policy, masked
from robench.rollout import Episode, play
from robench.rollout.episodes import Step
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
    rng, seen, policy = np.random.default_rng(0), 0, agent.policy
    with agent.make_env() as env:
        dtype = torch.uint8 if env.observation_space.dtype == np.uint8 else torch.float32
    memory = policy.initial_state(count)
    kept = States(
        torch.empty(count, *policy.observation_shape, dtype=dtype),
        torch.empty(count, policy.actions, dtype=torch.bool),
        None if memory is None else memory.new_empty(memory.shape),
    )

    def keep_some(step: Step) -> None:
        nonlocal seen
        situation = step.situation
        for row in range(len(situation.observations)):  # reservoir sampling
            place = seen if seen < count else int(rng.integers(seen + 1))
            seen += 1
            if place < count:
                kept.observations[place] = situation.observations[row]
                kept.masks[place] = True if situation.mask is None else situation.mask[row]
                if kept.memories is not None and situation.memory is not None:
                    kept.memories[place] = situation.memory[row]

    play(policy, agent.make_env, [Episode(seed) for seed in seeds], stochastic=stochastic, record=keep_some)
    return kept.rows(slice(seen))


@torch.no_grad()
def acts_alike(policy: Policy, states: States) -> bool:
    """Whether the policy takes one and the same action in all of several states."""
    outputs = [policy.step(part.observations.float(), part.memories)[0] for part in states.chunks(64)]
    actions = policy.action(masked(torch.cat(outputs), states.masks))
    return len(actions) > 1 and bool((actions - actions[0]).abs().max() <= CONSTANT)
