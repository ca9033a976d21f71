"""Stored states, and the nearest of them to any other. They let one seed's failure guide the search of another."""

import numpy as np

from robench.envs.stepper import Array

WINDOW = 12  # a state of an episode counts only within this many steps of its own time, and a tenth of that time


class Landmarks:
    """Distances are Euclidean, in the `unit` of each observation coordinate."""

    def __init__(self, observations: Array, unit: Array) -> None:
        self._unit = unit
        self._points = self._scaled(observations)
        self._squares = np.square(self._points).sum(1)

    def _scaled(self, observations: Array) -> Array:
        return np.asarray(observations.reshape(len(observations), -1) / self._unit, np.float32)

    def distances(self, observations: Array, among: slice = slice(None)) -> Array:
        """From each of `observations` to each landmark, or to some of them."""
        points = self._scaled(observations)
        squares = np.square(points).sum(1)[:, None] - 2 * points @ self._points[among].T + self._squares[among]
        return np.asarray(np.sqrt(np.maximum(squares, 0)))

    def nearest(self, observations: Array, time: int) -> tuple[Array, Array]:
        """Where the landmarks are one episode's states: the index of the nearest around `time`, and its distance."""
        middle = min(time, len(self._points) - 1)
        reach = WINDOW + time // 10
        window = slice(max(0, middle - reach), middle + reach + 1)
        distances = self.distances(observations, window)
        return window.start + distances.argmin(1), distances.min(1)
