"""The running mean and variance that normalise a policy's inputs, or its rewards."""

import numpy as np

from robench.envs.stepper import Array


class RunningMoments:
    """Of all the rows seen so far. Its arrays change in place, so that a checkpoint can be copied into them."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.seen, self.mean, self.variance = np.zeros(()), np.zeros(shape), np.ones(shape)

    def add(self, rows: Array) -> None:
        share = len(rows) / (self.seen + len(rows))
        shift = rows.mean(0, dtype=float) - self.mean
        self.variance[...] = (1 - share) * (self.variance + share * shift**2) + share * rows.var(0, dtype=float)
        self.mean += share * shift
        self.seen += len(rows)

    def arrays(self) -> dict[str, Array]:
        return {"seen": self.seen, "mean": self.mean, "variance": self.variance}

    @property
    def std(self) -> Array:
        """What to divide by: 1 for an input that has never varied."""
        return np.where(self.variance > 1e-12, np.sqrt(self.variance), 1).astype(np.float32)
