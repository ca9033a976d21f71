"""The observation wrappers that agents from the RL Baselines3 Zoo were trained under."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from robench.errors import InputError
from robench.specs.task import Wrapper

Env = gym.Env[Any, Any]


def _box(env: Env) -> gym.spaces.Box:
    assert isinstance(env.observation_space, gym.spaces.Box)
    return env.observation_space


class TimeFeature(gym.Wrapper[Any, Any, Any, Any]):
    """Appends the share of the episode's time limit that is left."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space = _box(env)
        if len(space.shape) != 1:
            raise InputError("the time_feature wrapper needs flat observations; remove it from the agent's card")
        low, high = np.append(space.low, 0.0), np.append(space.high, 1.0)
        self.observation_space = gym.spaces.Box(low, high, dtype=np.float64)
        self._limit = (env.spec and env.spec.max_episode_steps) or 1000
        self._elapsed = 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._elapsed = 0
        observation, info = self.env.reset(**options)
        return np.append(observation, 1.0), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._elapsed += 1
        observation, reward, terminated, truncated, info = self.env.step(action)
        return np.append(observation, 1 - self._elapsed / self._limit), reward, terminated, truncated, info


class FrameStack(gym.Wrapper[Any, Any, Any, Any]):
    """Joins the latest observations, oldest first, along the first axis; `fill` stands for those before the reset."""

    def __init__(self, env: Env, frames: int, fill: tuple[float, ...] | None) -> None:
        super().__init__(env)
        space = _box(env)
        low, high = np.concatenate([np.minimum(space.low, 0)] * frames), np.concatenate([space.high] * frames)
        self.observation_space = gym.spaces.Box(low, np.maximum(high, 0), dtype=low.dtype.type)
        self._stack = self._empty = np.array(fill * frames, low.dtype) if fill else np.zeros_like(low)

    def _push(self, observation: Any) -> Any:
        self._stack = np.concatenate([self._stack[len(observation) :], observation])
        return self._stack

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._stack = self._empty
        observation, info = self.env.reset(**options)
        return self._push(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push(observation), reward, terminated, truncated, info


class Meter:
    steps = 0


class Metered(gym.Wrapper[Any, Any, Any, Any]):
    """Counts its steps on `meter`, which no snapshot turns back."""

    snapshot_attributes = ()

    def __init__(self, env: Env, meter: Meter) -> None:
        super().__init__(env)
        self._meter = meter

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._meter.steps += 1
        return self.env.step(action)


def _channels_first(env: Env) -> Env:
    space = _box(env)
    low, high = np.moveaxis(space.low, -1, 0), np.moveaxis(space.high, -1, 0)
    moved = gym.spaces.Box(low, high, dtype=low.dtype.type)
    return gym.wrappers.TransformObservation(env, lambda image: np.moveaxis(image, -1, 0), moved)


def wrap(env: Env, wrappers: Iterable[Wrapper]) -> Env:
    """`env` under each of `wrappers` in turn."""
    for wrapper in wrappers:
        if wrapper.kind == "time_feature":
            env = TimeFeature(env)
        elif wrapper.kind == "frame_stack":
            env = FrameStack(env, wrapper.frames or 1, wrapper.fill)
        elif wrapper.kind == "channels_first":
            env = _channels_first(env)
        else:
            from stable_baselines3.common.atari_wrappers import AtariWrapper

            env = AtariWrapper(env, terminal_on_life_loss=False, clip_reward=False)  # raw, whole-game scores
    return env


def wrapped_scale(scale: tuple[float, ...], wrappers: Iterable[Wrapper]) -> tuple[float, ...]:
    """A flat task's scale as seen through `wrappers`. A time feature gets 0: it is no sensor reading."""
    for wrapper in wrappers:
        if wrapper.kind == "time_feature":
            scale = (*scale, 0.0)
        elif wrapper.kind == "frame_stack":
            scale = scale * (wrapper.frames or 1)
    return scale
