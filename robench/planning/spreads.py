"""Measuring a scale for a task that states none: how much each of its inputs varies."""

from itertools import groupby
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from robench import envs
from robench.rollout import HIDDEN_SEEDS, Episode, play
from robench.zoo import Agent

CLEAN_EPISODES = 20
RANDOM_STEPS = 2000
ROUNDING = 1e-6  # an input that varies by less than this share of its size is constant
RESIDUE = 1e-12  # what rounding leaves of an input that is 0
WIDEST_RANGE = 1e6  # a space that is wider than this only stands for one without limits
NAMED_STRETCHES = 8


class Measured(NamedTuple):
    """A scale for each input, the standard deviation of each action, and in words where the scale came from."""

    state: Tensor
    actions: Tensor
    source: str


class _Spread:
    """A running mean and standard deviation."""

    def __init__(self) -> None:
        self.count = 0
        self.origin = torch.zeros(())
        self.sums = torch.zeros(())

    def add(self, batch: Tensor) -> None:
        batch = batch.reshape(len(batch), -1).double()
        self.origin = self.origin if self.count else batch[0]
        self.sums = self.sums + torch.stack([(batch - self.origin).sum(0), (batch - self.origin).square().sum(0)])
        self.count += len(batch)

    def mean(self) -> Tensor:
        return self.origin + self.sums[0] / self.count

    def std(self) -> Tensor:
        mean, square = (self.sums / self.count).unbind()
        return (square - mean.square()).clamp(min=0).sqrt()


def measure(agent: Agent, sensors: Tensor) -> Measured:
    """The standard deviation of each of the `sensors` in clean episodes, and 0 for the other inputs.

    A sensor that is constant there can still be wrong, so it takes the first of these that is not 0: its standard
    deviation under random actions, that of its range in the observation space, its own size, and 1.
    """
    states = _Spread()
    actions = _Spread()

    def watch(observations: Tensor, chosen: Tensor, _: object) -> None:
        states.add(observations)
        actions.add(chosen)

    play(agent.policy, agent.make_env, [Episode(HIDDEN_SEEDS + i) for i in range(CLEAN_EPISODES)], watch=watch)
    scale = states.std() * sensors
    size = states.mean().abs()
    sources = [f"the standard deviation over {CLEAN_EPISODES} clean episodes of {agent.card.name}"]
    if not (sensors & (scale <= ROUNDING * size.clamp(min=1))).any():
        return Measured(scale, actions.std(), sources[0])

    with agent.make_env() as env:
        under_random_actions = _under_random_actions(env)
        of_the_range = _of_the_range(env.observation_space)
    negligible = ROUNDING * torch.maximum(size, under_random_actions) + RESIDUE
    constant = sensors & (scale <= negligible)
    stand_ins = {
        "the standard deviation under random actions": under_random_actions,
        "the standard deviation of the range in the observation space": of_the_range,
        "the size of the value": size,
        "one raw unit": torch.ones_like(size),
    }
    for source, values in stand_ins.items():
        if (served := constant & (values > negligible)).any():
            scale = torch.where(served, values, scale)
            constant &= ~served
            sources.append(f"for {_in_words(served)}, constant there, {source}")
    return Measured(scale, actions.std(), "; ".join(sources))


def _under_random_actions(env: envs.Env) -> Tensor:
    spread = _Spread()
    env.action_space.seed(0)
    ended = True
    for step in range(RANDOM_STEPS):
        if ended:
            observation, info = env.reset(seed=HIDDEN_SEEDS + step)
        spread.add(torch.from_numpy(np.array(observation, np.float32))[None])
        observation, _, terminated, truncated, info = env.step(envs.random_action(env, info))
        ended = terminated or truncated
    return spread.std().nan_to_num(nan=0, posinf=0)


def _of_the_range(space: gym.Space[object]) -> Tensor:
    """The standard deviation of a uniform draw from the space, or 0 for an input without limits."""
    assert isinstance(space, gym.spaces.Box)
    width = torch.from_numpy(space.high.astype(float).ravel()) - torch.from_numpy(space.low.astype(float).ravel())
    return width.where(width <= WIDEST_RANGE, 0) / 12**0.5


def _in_words(chosen: Tensor) -> str:
    """As in "inputs 1, 4-9"."""
    places = chosen.nonzero().flatten().tolist()
    stretches = []
    for _, neighbours in groupby(enumerate(places), key=lambda pair: pair[1] - pair[0]):
        first, *others = (place for _, place in neighbours)
        stretches.append(f"{first}-{others[-1]}" if others else str(first))
    more = " and more" if len(stretches) > NAMED_STRETCHES else ""
    return f"{'inputs' if len(places) > 1 else 'input'} {', '.join(stretches[:NAMED_STRETCHES])}{more}"
