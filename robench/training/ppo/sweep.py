"""The search's exploring sweep, on an agent in training: a beam that keeps to the edge of the reachable states."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from robench.attacks.search import selection
from robench.envs.stepper import Array, Stepper

SEGMENT = 9  # the steps for which a branch holds its direction
SURVIVING = 1 / 3  # the share of the branches that go on after a segment
EDGE_EVERY = 8 * SEGMENT  # steps between the routes that are taken from branches that still stand
FALLS_APART = 2 * SEGMENT  # falls that are closer in time are copies of one
MOST_FALLS = 4

# From observations, memories and directions to the agent's actions under those pushes, and its next memories.
PushedAgent = Callable[[Array, Array, Array], tuple[Array, Array]]


class Route(NamedTuple):
    """The way of one branch from its seed's reset."""

    seed: int
    actions: Array  # one for each step
    directions: Array  # one for each segment
    memories: Array  # the agent's, before each segment
    fell: bool


@dataclass
class Sweep:
    """Each row of the stepper is a branch, whose pushes move the agent's action in one direction for a segment.

    Then the branches in the most unusual states go on, and copies of them, with new directions, replace the others.
    """

    stepper: Stepper
    agent: PushedAgent
    unit: Array  # of each observation coordinate
    rng: np.random.Generator
    routes: list[Route] = field(default_factory=list)

    def run(self, seed: int, steps: int, memories: Array, directions: Array) -> list[Route]:
        """Give the routes to the falls, and to some other states. `memories` and `directions` have a row a branch."""
        rows = np.arange(len(memories))
        observations = self.stepper.reset(rows, [seed] * len(rows)).observations
        actions = np.zeros((len(rows), steps, directions.shape[1]), np.float32)
        held = np.zeros((len(rows), 0, directions.shape[1]), np.float32)
        remembered = np.zeros((len(rows), 0, memories.shape[1]), np.float32)
        running = rows
        falls: list[int] = []

        def keep(row: int, length: int, fell: bool) -> None:
            self.routes.append(
                Route(seed, actions[row, :length].copy(), held[row].copy(), remembered[row].copy(), fell)
            )

        for time in range(steps):
            if time % SEGMENT == 0:
                survivors = running[self._survivors(observations[running], len(rows))]
                if time and time % EDGE_EVERY == 0:
                    keep(self.rng.choice(survivors), time, fell=False)
                copies = np.setdiff1d(rows, survivors)
                parents = np.resize(survivors, len(copies))
                self.stepper.fork(parents, copies)
                for array in (observations, memories, actions, held, remembered):
                    array[copies] = array[parents]
                directions[copies] = self.rng.standard_normal(directions[copies].shape)
                held = np.concatenate([held, directions[:, None]], axis=1)
                remembered = np.concatenate([remembered, memories[:, None]], axis=1)
                running = rows
            chosen, memories[running] = self.agent(observations[running], memories[running], directions[running])
            step = self.stepper.step(running, chosen)
            actions[running, time] = chosen
            observations[running] = step.observations
            fallen = running[step.terminated & ~step.unstable]
            if len(fallen) and not (falls and time - falls[-1] <= FALLS_APART):
                falls.append(time)
                keep(fallen[0], time + 1, fell=True)
            running = running[~step.ended]
            if not len(running) or len(falls) == MOST_FALLS:
                break
        return self.routes

    def _survivors(self, observations: Array, width: int) -> list[int]:
        """Choose the branches in which some coordinate is extreme, in turns with those that lie far apart."""
        states = observations / self.unit
        count = min(len(states), round(SURVIVING * width))
        outermost = int(np.square(states - states.mean(0)).sum(1).argmax())
        rankings = [selection.extremes(states, self.rng), selection.spread_out(states, outermost, count)]
        return selection.take_turns(rankings, count)
