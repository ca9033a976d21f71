"""Hopper and Walker2d without Gymnasium's per-step Python, which costs about as much as their physics.

Observations, rewards and terminations are Gymnasium's to the last bit; the `info` dicts are empty.
"""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

TASKS = ("Hopper-v4", "Hopper-v5", "Walker2d-v4", "Walker2d-v5")


class Planar(gym.Wrapper[Any, Any, Any, Any]):
    """Takes over `step` and the time limit from one of `TASKS`, made with its default arguments."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        inner: Any = env.unwrapped
        assert env.spec is not None and env.spec.max_episode_steps is not None
        self._physics, self._dt = (inner.model, inner.data, inner.frame_skip), inner.dt
        self._qpos, self._qvel, self._ctrl = inner.data.qpos, inner.data.qvel, inner.data.ctrl
        self._hopper, self._pays_last_step = env.spec.name == "Hopper", env.spec.version == 4
        self._limit, self._elapsed = env.spec.max_episode_steps, 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._elapsed = 0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before = self._qpos[0]
        self._ctrl[:] = action
        mujoco.mj_step(*self._physics)
        self._elapsed += 1
        after, height, angle, *joints = self._qpos.tolist()
        speeds = self._qvel.tolist()
        if self._hopper:
            healthy = height > 0.7 and -0.2 < angle < 0.2 and max(map(abs, joints + speeds)) < 100
        else:
            healthy = 0.8 < height < 2.0 and -1.0 < angle < 1.0
        observation = np.array([height, angle, *joints, *[10.0 if v > 10 else -10.0 if v < -10 else v for v in speeds]])
        effort = float(1e-3 * np.add.reduce(action * action))
        reward = (after - before) / self._dt + (healthy or self._pays_last_step) - effort
        return observation, reward, not healthy, self._elapsed >= self._limit, {}
