"""MuJoCo tasks without Gymnasium's per-step Python, which costs up to as much as their physics.

Observations, rewards and terminations are Gymnasium's to the last bit; the `info` dicts are empty.
"""

import math
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np


class Direct(gym.Wrapper[Any, Any, Any, Any]):
    """Takes over `step` and the time limit from one of `TASKS`, made with its default arguments."""

    snapshot_attributes = ("_elapsed_steps",)

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        inner: Any = env.unwrapped
        assert env.spec is not None and env.spec.max_episode_steps is not None
        self._model, self._data, self._frames, self._dt = inner.model, inner.data, inner.frame_skip, inner.dt
        self._qpos, self._qvel, self._ctrl = inner.data.qpos, inner.data.qvel, inner.data.ctrl
        self._name, self._version = env.spec.name, env.spec.version
        self._max_episode_steps, self._elapsed_steps = env.spec.max_episode_steps, 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._elapsed_steps = 0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._ctrl[:] = action
        self._elapsed_steps += 1
        observation, reward, healthy = self._advance(np.add.reduce(action * action))
        return observation, reward, not healthy, self._elapsed_steps >= self._max_episode_steps, {}

    def _advance(self, effort: Any) -> tuple[Any, float, bool]:
        raise NotImplementedError


class Planar(Direct):
    def _advance(self, effort: Any) -> tuple[Any, float, bool]:
        before = self._qpos[0]
        mujoco.mj_step(self._model, self._data, self._frames)
        after, height, angle, *joints = self._qpos.tolist()
        speeds = self._qvel.tolist()
        if self._name == "Hopper":
            healthy = height > 0.7 and -0.2 < angle < 0.2 and max(map(abs, joints + speeds)) < 100
        else:
            healthy = 0.8 < height < 2.0 and -1.0 < angle < 1.0
        observation = np.array([height, angle, *joints, *[10.0 if v > 10 else -10.0 if v < -10 else v for v in speeds]])
        alive = healthy or self._version == 4  # v4 pays for the step that falls
        return observation, (after - before) / self._dt + alive - float(1e-3 * effort), healthy


class Gliding(Direct):
    """HalfCheetah and Swimmer, which cannot fall."""

    def _advance(self, effort: Any) -> tuple[Any, float, bool]:
        hidden, weight = (2, 1e-4) if self._name == "Swimmer" else (1, 0.1)
        before = self._qpos[0]
        mujoco.mj_step(self._model, self._data, self._frames)
        reward = (self._qpos[0] - before) / self._dt - weight * effort
        return np.concatenate([self._qpos[hidden:], self._qvel]), reward, True


class Ant(Direct):
    def _advance(self, effort: Any) -> tuple[Any, float, bool]:
        bodies = self._data.xpos
        before = bodies[1, 0]
        mujoco.mj_step(self._model, self._data, self._frames)
        mujoco.mj_rnePostConstraint(self._model, self._data)  # fills in the contact forces
        forces = np.minimum(np.maximum(self._data.cfrc_ext.ravel(), -1.0), 1.0)
        observation = np.concatenate([self._qpos[2:], self._qvel, forces[6:]])
        healthy = bool(0.2 <= observation[0] <= 1.0) and math.isfinite(np.add.reduce(observation))
        costs = float(0.5 * effort) + 5e-4 * np.add.reduce(forces * forces)
        return observation, (bodies[1, 0] - before) / self._dt + healthy - costs, healthy


TASKS: dict[str, type[Direct]] = {
    **dict.fromkeys(["Hopper-v4", "Hopper-v5", "Walker2d-v4", "Walker2d-v5"], Planar),
    **dict.fromkeys(["HalfCheetah-v5", "Swimmer-v5"], Gliding),
    "Ant-v5": Ant,
}
