"""The steps that a search has taken, as a tree, and the episodes that lead through it."""

from typing import NamedTuple

import numpy as np

from robench.envs.stepper import Array
from robench.rollout.recording import Script


class Path(NamedTuple):
    """Steps of one episode in order, or one step of many branches."""

    observations: Array  # the true ones, before each step
    moves: Array  # under the observation threat, what the agent was shown
    actions: Array  # the agent's own
    directions: Array  # in which each action was pushed
    rewards: Array

    @classmethod
    def unplayed(cls, direction_size: int) -> "Path":
        """Make a stand-in that any finished episode beats."""
        nothing = np.zeros(0)
        return cls(nothing, nothing, nothing, np.zeros((1, direction_size)), np.array([np.inf]))

    @property
    def script(self) -> Script:
        return Script(self.moves, self.actions, self.total)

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
