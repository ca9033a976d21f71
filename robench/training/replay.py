"""A replay buffer for several environments stepped together, sampled as n-step transitions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Transitions(NamedTuple):
    """The value of a row is `rewards + discounts * V(next_observations)`."""

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    discounts: Array


class Replay:
    """A ring in which a transition's successor lies `stride` places on, as each round adds one per environment."""

    def __init__(self, capacity: int, stride: int, observation_size: int, actions: int) -> None:
        self.capacity = max(1, -(-capacity // stride)) * stride
        self.stride = stride
        self.added = 0
        self.columns: dict[str, Array] = {
            "observations": np.zeros((self.capacity, observation_size), np.float32),
            "actions": np.zeros((self.capacity, actions), np.float32),
            "rewards": np.zeros(self.capacity, np.float32),
            "next_observations": np.zeros((self.capacity, observation_size), np.float32),
            "terminated": np.zeros(self.capacity, bool),
            "ended": np.zeros(self.capacity, bool),
        }

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, **columns: Array) -> None:
        """Store one round: a row of every column for each environment."""
        first = self.added % self.capacity
        for name, stored in self.columns.items():
            stored[first : first + self.stride] = columns[name]
        self.added += self.stride

    def sample(self, count: int, rng: np.random.Generator, gamma: float, n_step: int) -> Transitions:
        return self.gather(rng.integers(self.added - len(self), self.added, count), gamma, n_step)

    def gather(self, numbers: Array, gamma: float, n_step: int) -> Transitions:
        """Up to `n_step` steps from each numbered transition. A time limit does not stop the bootstrap."""
        data = self.columns
        first = last = numbers % self.capacity
        rewards, discounts = data["rewards"][first], np.full(len(first), gamma, np.float32)
        for _ in range(n_step - 1):
            going = ~data["ended"][last] & (numbers + self.stride < self.added)
            numbers = numbers + going * self.stride
            last = numbers % self.capacity
            rewards = rewards + going * discounts * data["rewards"][last]
            discounts = np.where(going, discounts * gamma, discounts)
        discounts = discounts * ~data["terminated"][last]
        return Transitions(
            data["observations"][first], data["actions"][first], rewards, data["next_observations"][last], discounts
        )
