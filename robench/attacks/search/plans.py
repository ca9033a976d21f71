"""Planned episodes, as something to steer along: where on a plan a state is, and how deep in the plan's fall."""

from collections.abc import Sequence

import numpy as np

from robench.attacks.search.aim import Aim, ObservationAim
from robench.attacks.search.guidance import unit_length
from robench.attacks.search.known_falls import EARLY
from robench.attacks.search.paths import Path
from robench.envs.stepper import Array, Stepper
from robench.rollout.world import World

HASTE = 0.3  # the distance that is worth going to skip a whole plan's return


class Plans:
    """The steps of one plan for each of the aim's seeds, one after the other. A place is an index into them.

    Distances are root mean squares, in the usual spread of each coordinate. `moves` of observations are offsets from
    the true ones, so that they carry over to nearby states.
    """

    def __init__(self, aim: Aim, paths: Sequence[Path], stepper: Stepper) -> None:
        lengths = np.array([len(path.rewards) for path in paths])
        observations = np.concatenate([path.observations for path in paths])
        self._unit = aim.unit * np.sqrt(len(aim.unit), dtype=np.float32)
        self._states = self._scaled(observations)
        self._owners = np.arange(len(paths)).repeat(lengths)
        self._ends = (lengths.cumsum() - 1)[self._owners]
        self.size = max(path.size for path in paths) or 1.0
        self.starts = lengths.cumsum() - lengths
        self.to_go = np.concatenate([path.to_go for path in paths])
        self.directions = unit_length(np.concatenate([path.directions for path in paths]))
        self.moves = np.concatenate([path.moves for path in paths])
        if isinstance(aim, ObservationAim):
            self.moves -= observations
        last_observations, terminated = _endings(aim, paths, stepper)
        self._last_states = self._scaled(last_observations)
        is_early = lengths < EARLY * max(len(track.actions) for track in aim.problem.clean)
        self.falls = (terminated & is_early)[self._owners]  # for each place, whether its plan ends in a fall
        self._lowest = self._states.min(0)  # of the states in which an episode has gone on
        self._highest = self._states.max(0)
        self.note_healthy(aim.usual)

    def _scaled(self, observations: Array) -> Array:
        return np.asarray(observations.reshape(-1, len(self._unit)) / self._unit)

    def steps_left(self, places: Array) -> Array:
        return np.asarray(self._ends[places] - places + 1)

    def advance(self, places: Array, observations: Array) -> tuple[Array, Array]:
        """Give each episode's place after a step, in which it may gain or lose one, and its distance from there."""
        near = np.minimum(places[:, None] + [1, 0, 2], self._ends[places, None])
        distances = np.linalg.norm(self._states[near] - self._scaled(observations)[:, None], axis=2)
        return near[np.arange(len(near)), distances.argmin(1)], distances.min(1)

    def best_start(self, observation: Array, least_steps: int) -> tuple[int, float]:
        """Find a place that is near and has little return to come, and give its distance."""
        distances = np.linalg.norm(self._states - self._scaled(observation), axis=1)
        distances[self.steps_left(np.arange(len(distances))) < least_steps] = np.inf
        place = int((distances + HASTE * self.to_go / self.size).argmin())
        return place, float(distances[place])

    def note_healthy(self, observations: Array) -> None:
        """Note states in which an episode went on."""
        states = self._scaled(observations)
        self._lowest = np.minimum(self._lowest, states.min(0, initial=np.inf))
        self._highest = np.maximum(self._highest, states.max(0, initial=-np.inf))

    def depth(self, places: Array, observations: Array) -> Array:
        """Measure states along the coordinates in which their plans' last states lie beyond every healthy one.

        Those are most likely what ends the episode. It is NaN where there are none.
        """
        last = self._last_states[self._owners[places]]
        outwards = (last > self._highest).astype(float) - (last < self._lowest)
        depths = (outwards * (self._scaled(observations) - last)).sum(1)
        return np.where(outwards.any(1), depths, np.nan)


def _endings(aim: Aim, paths: Sequence[Path], stepper: Stepper) -> tuple[Array, Array]:
    """Play the paths again, for the observation with which each ends, and whether the task terminated it."""
    seeds = aim.problem.seeds
    world = World(stepper, aim.target.policy, aim.act)
    world.reset(seeds, aim.disturbance(seeds, 1.0))
    terminated = np.zeros(len(paths), bool)
    for time in range(max(len(path.rewards) for path in paths)):
        rows = np.array([row for row, path in enumerate(paths) if time < len(path.rewards)])
        moves = np.array([paths[row].moves[time] for row in rows])
        actions = {index: paths[row].actions[time] for index, row in enumerate(rows)}
        _, step = world.step(world.look(rows), moves, actions)
        terminated[rows] = step.terminated
    return world.observations[: len(paths)], terminated
