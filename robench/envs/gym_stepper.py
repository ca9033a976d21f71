"""The stepper for any Gymnasium task: one environment for each row."""

from collections.abc import Sequence

import numpy as np

from robench.envs import snapshots
from robench.envs.factory import EnvFactory
from robench.envs.stepper import Array, Rows, Transition
from robench.envs.wrappers import Env


class GymStepper:
    """A row's environment is made when the row is first used."""

    def __init__(self, make_env: EnvFactory) -> None:
        self._make_env = make_env
        self.envs: dict[int, Env] = {}

    def reset(self, rows: Rows, seeds: Sequence[int]) -> Transition:
        for row in rows:
            if row not in self.envs:
                self.envs[row] = self._make_env()
        starts = [self.envs[row].reset(seed=seed) for row, seed in zip(rows, seeds, strict=True)]
        observations, infos = zip(*starts, strict=True)
        return Transition.at_reset(np.array(observations), list(infos))

    def step(self, rows: Rows, actions: Array) -> Transition:
        steps = [self.envs[row].step(action) for row, action in zip(rows, actions, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        return Transition(
            np.array(observations),
            np.array([float(reward) for reward in rewards]),
            np.array([bool(flag) for flag in terminated]),
            np.array([bool(flag) for flag in truncated]),
            list(infos),
        )

    def fork(self, sources: Rows, copies: Rows) -> None:
        saved = {source: self.snapshot(source) for source in set(sources)}
        for source, copy in zip(sources, copies, strict=True):
            self.restore(copy, saved[source])

    def snapshot(self, row: int) -> bytes:
        return snapshots.save(self.envs[row])

    def restore(self, row: int, snapshot: bytes) -> None:
        if row not in self.envs:
            self.reset([row], [0])
        snapshots.restore(self.envs[row], snapshot)

    def steps_left(self, row: int) -> float:
        return snapshots.steps_left(self.envs[row])

    def close(self) -> None:
        for env in self.envs.values():
            env.close()
