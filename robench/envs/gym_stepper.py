"""The stepper for any Gymnasium task: one environment for each row."""

import copy
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from robench.envs import randomness, snapshots
from robench.envs.factory import EnvFactory
from robench.envs.stability import Watch
from robench.envs.stepper import Array, Rows, Transition
from robench.envs.wrappers import Env


class Copying(Enum):
    """How a row is forked, from the fastest way to the slowest."""

    SNAPSHOT = auto()
    DEEP_COPY = auto()
    REPLAY = auto()  # reset with the source's seed, and take its actions again


def _copied(info: dict[str, Any]) -> dict[str, Any]:
    """Copy an info and its arrays, since a task may write its next step into the same ones."""
    return {key: copy.copy(value) if isinstance(value, np.ndarray | list) else value for key, value in info.items()}


class GymStepper:
    """A row's environment is made when the row is first used."""

    def __init__(self, make_env: EnvFactory, copying: Copying = Copying.SNAPSHOT) -> None:
        self._make_env, self.copying = make_env, copying
        self.envs: dict[int, Env] = {}
        self._seeds: dict[int, int] = {}
        self._actions: dict[int, list[Any]] = {}  # only kept for replaying
        self._kicks: dict[int, dict[int, Array]] = {}  # by the number of actions before them
        self._generators_at_reset: dict[int, bytes] = {}
        self._drew_globally = False
        self._watches: dict[int, Watch] = {}

    def reset(self, rows: Rows, seeds: Sequence[int]) -> Transition:
        observations, infos = zip(*map(self._reset, rows, seeds), strict=True)
        return Transition.at_reset(np.array(observations), list(infos))

    def _reset(self, row: int, seed: int) -> tuple[Any, dict[str, Any]]:
        if row not in self.envs:
            self.envs[row] = self._make_env()
        observation, info = self.envs[row].reset(seed=seed)
        self._seeds[row], self._actions[row], self._kicks[row] = seed, [], {}
        self._generators_at_reset[row] = randomness.own_state(self.envs[row])
        self._watches[row] = Watch.over(self.envs[row])
        return np.array(observation), _copied(info)

    def step(self, rows: Rows, actions: Array) -> Transition:
        if self.copying is Copying.REPLAY:
            for row, action in zip(rows, actions, strict=True):
                self._actions[row].append(action.copy())
        before = randomness.global_state()
        steps = [self._step(row, action) for row, action in zip(rows, actions.copy(), strict=True)]
        self._drew_globally |= randomness.global_state() != before
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        unstable = np.array([self._watches[row].diverged() for row in rows])
        return Transition(
            np.array(observations),
            np.array([float(reward) for reward in rewards]),
            np.array([bool(flag) for flag in terminated]) | unstable,
            np.array([bool(flag) for flag in truncated]),
            list(infos),
            unstable,
        )

    def _step(self, row: int, action: Array) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self.envs[row].step(action)
        return np.array(observation), reward, terminated, truncated, _copied(info)

    def kick(self, row: int, change: Array) -> None:
        core: Any = self.envs[row].unwrapped
        core.data.qvel += change
        if self.copying is Copying.REPLAY:
            self._kicks[row][len(self._actions[row])] = change

    def fork(self, sources: Rows, copies: Rows) -> None:
        saved = {source: self.snapshot(source) for source in set(sources) if self.copying is Copying.SNAPSHOT}
        for source, row in zip(sources, copies, strict=True):
            if self.copying is Copying.SNAPSHOT:
                self.restore(row, saved[source])
            elif self.copying is Copying.DEEP_COPY:
                meter = getattr(self._make_env, "meter", None)  # the copies share it
                self.envs[row] = copy.deepcopy(self.envs[source], {id(meter): meter})
                self._watches[row] = Watch.over(self.envs[row])
            else:
                self._reset(row, self._seeds[source])
                for time, action in enumerate(self._actions[source]):
                    if time in self._kicks[source]:
                        self.kick(row, self._kicks[source][time])
                    self._actions[row].append(action)
                    self.envs[row].step(action.copy())

    def snapshot(self, row: int) -> bytes:
        return snapshots.save(self.envs[row])

    def restore(self, row: int, snapshot: bytes) -> None:
        if row not in self.envs:
            self._reset(row, 0)
        snapshots.restore(self.envs[row], snapshot)

    def steps_left(self, row: int) -> float:
        return snapshots.steps_left(self.envs[row])

    def drew(self, row: int) -> bool:
        return self._drew_globally or randomness.own_state(self.envs[row]) != self._generators_at_reset[row]

    def physical_state(self, row: int) -> Array:
        core: Any = self.envs[row].unwrapped
        if snapshots.is_mujoco(core):
            return np.concatenate([core.data.qpos, core.data.qvel, core.data.qacc_warmstart])
        classic = type(core).__module__.startswith("gymnasium.envs.classic_control.")
        return np.array(core.state if classic else (), float)

    def close(self) -> None:
        for env in self.envs.values():
            env.close()
