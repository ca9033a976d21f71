"""A replay buffer for several environments stepped together, sampled as n-step transitions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from robench.envs.stepper import Array
from robench.errors import InputError

PART_ROWS = 20_000  # of one array in a checkpoint
MAX_BYTES = 64 << 30


class Transitions(NamedTuple):
    """The value of a row is `rewards + discounts * V(next_observations)`."""

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    discounts: Array


class Ring:
    """A ring buffer with a row for each transition, fed by `stride` environments that are stepped together.

    A round adds one transition of each environment, so a transition's successor lies `stride` places on. Transitions
    are numbered from the run's start. Besides rewards and endings, it has a column for each of `shapes`, given as
    (a row's shape, dtype).
    """

    def __init__(self, capacity: int, stride: int, **shapes: tuple[tuple[int, ...], Any]) -> None:
        self.capacity = max(2, math.ceil(capacity / stride)) * stride
        self.stride = stride
        self.added = 0
        shapes |= {"rewards": ((), np.float32), "terminated": ((), bool), "ended": ((), bool)}
        size = self.capacity * sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shapes.values())
        if size > MAX_BYTES:
            raise InputError(
                f"the replay buffer would take {size >> 30} GB, and the limit is {MAX_BYTES >> 30}; lower buffer_size"
            )
        try:
            self.columns = {name: np.zeros((self.capacity, *shape), dtype) for name, (shape, dtype) in shapes.items()}
        except MemoryError:
            raise InputError(
                f"the replay buffer would take {size >> 30} GB, more than this machine has; lower buffer_size"
            ) from None

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, **columns: Array) -> None:
        """Store one round: a row of every column for each environment."""
        first = self.added % self.capacity
        for name, stored in self.columns.items():
            stored[first : first + self.stride] = columns[name]
        self.added += self.stride

    def walk(self, numbers: Array, gamma: float, n_step: int) -> tuple[Array, Array, Array]:
        """Up to `n_step` steps on from each transition: the last one's number, the rewards, and the discount.

        The discount is 0 after a terminal state. A time limit ends the walk too, but is bootstrapped.
        """
        data, last = self.columns, numbers % self.capacity
        rewards, discounts = data["rewards"][last], np.full(len(last), gamma, np.float32)
        for _ in range(n_step - 1):
            going = ~(data["ended"][last] | data["terminated"][last]) & (numbers + self.stride < self.added)
            numbers = numbers + going * self.stride
            last = numbers % self.capacity
            rewards = rewards + going * discounts * data["rewards"][last]
            discounts = np.where(going, discounts * gamma, discounts)
        return numbers, rewards, discounts * ~data["terminated"][last]

    def _parts(self) -> dict[str, Array]:
        """Views of the stored rows, small enough that reading one back takes little memory."""
        return {
            f"replay.{name}.{first}": column[first : min(first + PART_ROWS, len(self))]
            for name, column in self.columns.items()
            for first in range(0, len(self), PART_ROWS)
        }

    def state(self) -> dict[str, Array]:
        return {"replay.added": np.array(self.added), **self._parts()}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.added = int(state["replay.added"])
        for name, part in self._parts().items():
            part[:] = state[name]


class Replay(Ring):
    """For flat observations and continuous actions."""

    def __init__(self, capacity: int, stride: int, observation_size: int, actions: int) -> None:
        observation, action = ((observation_size,), np.float32), ((actions,), np.float32)
        super().__init__(capacity, stride, observations=observation, next_observations=observation, actions=action)

    def sample(self, count: int, rng: np.random.Generator, gamma: float, n_step: int) -> Transitions:
        return self.gather(rng.integers(self.added - len(self), self.added, count), gamma, n_step)

    def gather(self, numbers: Array, gamma: float, n_step: int) -> Transitions:
        last, rewards, discounts = self.walk(numbers, gamma, n_step)
        data, first = self.columns, numbers % self.capacity
        following = data["next_observations"][last % self.capacity]
        return Transitions(data["observations"][first], data["actions"][first], rewards, following, discounts)
