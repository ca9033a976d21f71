"""SA-DQN's replay buffer: each frame is stored once, and transitions may be drawn by priority."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from robench.envs.stepper import Array
from robench.learning.replay_buffer import Ring, Transitions

BLOCK = 256  # priorities that share one stored sum
LEAST_ERROR = 1e-5  # so that every transition can be drawn


class FrameReplay(Ring):
    """Observations of `shape` that are stacks of `frames` along their first axis, padded with the episode's first.

    A transition keeps the newest frame of its next observation. Each episode's first frame is kept apart.
    A transition's age is the number of steps of its episode that came before it.
    """

    def __init__(
        self, capacity: int, stride: int, shape: tuple[int, ...], dtype: Any, frames: int, actions: int
    ) -> None:
        self._frames, self._frame = frames, (shape[0] // frames, *shape[1:])
        mask = (actions,), bool
        super().__init__(
            max(capacity, 2 * (frames + 1) * stride), stride, frames=(self._frame, dtype), actions=((), np.int64),
            ages=((), np.int64), masks=mask, next_masks=mask,
        )  # fmt: skip
        self._firsts: dict[int, Array] = {}  # by the number of the episode's first transition

    @property
    def oldest(self) -> int:
        """The first transition whose earlier frames are all still there."""
        return 0 if self.added <= self.capacity else self.added - self.capacity + self._frames * self.stride

    def add(self, **columns: Array) -> None:
        before = np.arange(self.added - self.stride, self.added) % self.capacity
        continuing = ~self.columns["ended"][before] & (self.added > 0)
        ages = np.where(continuing, self.columns["ages"][before] + 1, 0)
        for row, age in enumerate(ages):
            self._firsts.pop(self.added + row - self.capacity, None)
            if age == 0:
                self._firsts[self.added + row] = columns["observations"][row, -self._frame[0] :].copy()
        super().add(frames=columns["next_observations"][:, -self._frame[0] :], ages=ages, **columns)

    def _stacks(self, numbers: Array, after: bool) -> Array:
        """The transitions' observations, or with `after` their next observations."""
        ages = self.columns["ages"][numbers % self.capacity]
        steps_back = np.arange(self._frames)[::-1] + (0 if after else 1)
        stacks = self.columns["frames"][(numbers[:, None] - steps_back * self.stride) % self.capacity]
        for row, place in zip(*np.nonzero(steps_back > ages[:, None]), strict=True):
            stacks[row, place] = self._firsts[numbers[row] - ages[row] * self.stride]
        return stacks.reshape(len(numbers), -1, *self._frame[1:])

    def gather(self, numbers: Array, gamma: float, n_step: int) -> tuple[Transitions, Array, Array]:
        """The transitions, and the action masks of their observations and of their next ones."""
        last, rewards, discounts = self.walk(numbers, gamma, n_step)
        data, first = self.columns, numbers % self.capacity
        transitions = Transitions(
            self._stacks(numbers, after=False),
            data["actions"][first],
            rewards,
            self._stacks(last, after=True),
            discounts,
        )
        return transitions, data["masks"][first], data["next_masks"][last % self.capacity]

    def state(self) -> dict[str, Array]:
        numbers, frames = np.array(list(self._firsts)), np.array(list(self._firsts.values()))
        return super().state() | {"replay.first_numbers": numbers, "replay.first_frames": frames}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self._firsts = dict(zip(state["replay.first_numbers"].tolist(), state["replay.first_frames"], strict=True))


class Prioritiser:
    """Draws a replay's transitions in proportion to |TD error| ** `alpha`: first a block, then a place in it."""

    def __init__(self, replay: FrameReplay, alpha: float) -> None:
        self._replay, self._alpha = replay, alpha
        self.blocks = np.zeros((math.ceil(replay.capacity / BLOCK), BLOCK))
        self.sums, self.highest = np.zeros(len(self.blocks)), np.ones(())

    def _set(self, numbers: Array, priorities: Any) -> None:
        blocks, places = np.divmod(numbers % self._replay.capacity, BLOCK)
        self.blocks[blocks, places] = priorities
        self.sums[blocks] = self.blocks[blocks].sum(1)

    def admit(self) -> None:
        """After each round: its transitions get the highest priority so far, and those that lost a frame none."""
        replay = self._replay
        self._set(np.arange(replay.added - len(replay), replay.oldest), 0)
        self._set(np.arange(replay.added - replay.stride, replay.added), self.highest)

    def update(self, numbers: Array, errors: Array) -> None:
        priorities = (np.abs(errors) + LEAST_ERROR) ** self._alpha
        if np.isfinite(priorities).all():  # the training loop reports a divergence
            self.highest[...] = max(self.highest, priorities.max())
            self._set(numbers, priorities)

    def draw(self, count: int, rng: np.random.Generator, beta: float) -> tuple[Array, Array]:
        """Transitions' numbers, and their importance weights as shares of the batch's largest."""
        replay, totals = self._replay, self.sums.cumsum()
        blocks = totals.searchsorted((1 - rng.random(count)) * totals[-1])
        within = self.blocks[blocks].cumsum(1)
        places = (within < (1 - rng.random((count, 1))) * within[:, -1:]).sum(1)
        priorities, slots = self.blocks[blocks, places], blocks * BLOCK + places
        numbers = replay.added - 1 - (replay.added - 1 - slots) % replay.capacity  # the newest in each slot
        return numbers, ((priorities.min() / priorities) ** beta).astype(np.float32)
