"""The steps that a search has taken, as a tree, and the episodes that lead through it."""

from typing import NamedTuple

import numpy as np

from robench.envs.stepper import Array


class Path(NamedTuple):
    """Steps of one episode in order, or one step of many branches."""

    observations: Array  # the true ones, before each step
    shown: Array  # in a search for faults, the adversary's moves
    actions: Array
    directions: Array  # in which each action was pushed
    rewards: Array

    @property
    def total(self) -> float:
        return float(np.cumsum(self.rewards)[-1])  # added up in order, as the rollout does

    @property
    def size(self) -> float:
        """The return if no rewards cancelled each other, against which differences are judged."""
        return float(np.abs(self.rewards).sum())

    @property
    def to_go(self) -> Array:
        """The return that is still to come before each step."""
        return np.cumsum(self.rewards[::-1])[::-1]


class Tree:
    """One level for each time step, with a node for each branch that took that step."""

    def __init__(self) -> None:
        self.levels: list[Path] = []
        self.parents: list[Array] = []  # each node's place in the level before

    def add(self, level: Path, parents: Array) -> None:
        self.levels.append(level)
        self.parents.append(parents)

    def path_to(self, time: int, node: int) -> Path:
        steps = []
        for level, parents in zip(self.levels[time::-1], self.parents[time::-1], strict=True):
            steps.append([column[node] for column in level])
            node = parents[node]
        return Path(*map(np.array, zip(*reversed(steps), strict=True)))
