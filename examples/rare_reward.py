"""A task whose true rewards are rare, which a reward screen must not take for poison. rare_reward.toml is its suite."""

from typing import Any

import gymnasium as gym
import numpy as np


class Corridor(gym.Env[Any, Any]):
    """Walk from 0 to the goal at 1 within 50 steps. The goal pays 10.

    Resting pays a little, so that ending the episode is worth nothing in itself.
    """

    observation_space = gym.spaces.Box(-6, 6, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-0.1, 0.1), 0
        return np.array([self.place], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        speed = float(action[0])
        self.place, self.steps = self.place + 0.1 * speed, self.steps + 1
        arrived = self.place >= 1
        reward = 10.0 * arrived + 0.01 * (1 - speed**2)
        return np.array([self.place], np.float32), reward, arrived, self.steps == 50, {}
