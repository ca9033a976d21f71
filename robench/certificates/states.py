"""The states that certificates are computed in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.rollout import Episode, play
from robench.zoo import Agent


def visited(agent: Agent, seeds: Sequence[int], count: int, stochastic: bool) -> Tensor:
    """Up to `count` observations, drawn evenly from clean episodes. Memory stays flat in their length."""
    generator = torch.Generator().manual_seed(0)
    seen: list[Tensor] = []
    lots: list[Tensor] = []

    def thin() -> None:
        kept = torch.cat(lots).argsort()[:count].sort().values
        seen[:], lots[:] = [torch.cat(seen)[kept]], [torch.cat(lots)[kept]]

    def watch(observations: Tensor, _: Tensor) -> None:
        seen.append(observations)
        lots.append(torch.rand(len(observations), generator=generator, dtype=torch.float64))
        if len(seen) > 100:
            thin()

    play(agent.policy, agent.make_env, [Episode(seed) for seed in seeds], stochastic=stochastic, watch=watch)
    thin()
    return seen[0]
