"""The states that certificates are computed in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.rollout import Episode, play
from robench.zoo import Agent


class States(NamedTuple):
    """Images stay bytes. `masks` holds the discrete actions that each state allows."""

    observations: Tensor
    masks: Tensor


def visited(agent: Agent, seeds: Sequence[int], count: int, stochastic: bool) -> States:
    """Up to `count` observations, drawn evenly from clean episodes. Memory stays flat in their length."""
    rng, seen, policy = np.random.default_rng(0), 0, agent.policy
    with agent.make_env() as env:
        dtype = torch.uint8 if env.observation_space.dtype == np.uint8 else torch.float32
    kept = States(torch.empty(count, *policy.observation_shape, dtype=dtype), torch.empty(count, policy.actions).bool())

    def watch(observations: Tensor, _: Tensor, mask: Tensor | None) -> None:
        nonlocal seen
        for row in range(len(observations)):  # reservoir sampling
            if (place := seen if seen < count else int(rng.integers(seen + 1))) < count:
                kept.observations[place], kept.masks[place] = observations[row], True if mask is None else mask[row]
            seen += 1

    play(policy, agent.make_env, [Episode(seed) for seed in seeds], stochastic=stochastic, watch=watch)
    return States(kept.observations[:seen], kept.masks[:seen])
