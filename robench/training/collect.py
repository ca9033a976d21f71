"""Environments that run on from episode to episode, and the noise that explores them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from robench.envs import EnvFactory
from robench.rollout import HIDDEN_SEEDS
from robench.specs.ddpg import Noise
from robench.training.replay import Array


class Collector:
    """Steps several environments. Its state is each episode's seed and actions, so it resumes on any seeded task."""

    def __init__(self, make_env: EnvFactory, count: int, rng: np.random.Generator, dtype: Any = np.float32) -> None:
        self._envs = [make_env() for _ in range(count)]
        self._rng = rng
        self._seeds = [0] * count
        self._actions: list[list[Array]] = [[] for _ in range(count)]
        self.infos: list[dict[str, Any]] = [{} for _ in range(count)]  # those that came with `observations`
        self.next_infos = self.infos  # and with the latest `next_observations`
        self.observations = np.array([self._reset(index) for index in range(count)], dtype)

    def _reset(self, index: int, seed: int | None = None) -> Any:
        self._seeds[index] = int(self._rng.integers(HIDDEN_SEEDS + 10**6, 2**32)) if seed is None else seed
        self._actions[index] = []
        observation, self.infos[index] = self._envs[index].reset(seed=self._seeds[index])
        return observation

    def restart(self, index: int) -> None:
        """Break off one environment's episode."""
        self.observations[index] = self._reset(index)

    def step(self, actions: Array) -> dict[str, Array]:
        """One step of each environment, as columns for a `Replay` (all but the actions)."""
        observations, rewards, terminated, truncated, infos = zip(
            *[env.step(action) for env, action in zip(self._envs, actions, strict=True)], strict=True
        )
        columns = {
            "observations": self.observations,
            "rewards": np.array(rewards, np.float32),
            "next_observations": np.array(observations, self.observations.dtype),
            "terminated": np.array(terminated, bool),
            "ended": np.logical_or(terminated, truncated),
        }
        self.observations = columns["next_observations"].copy()
        self.infos, self.next_infos = list(infos), list(infos)
        for index, ended in enumerate(columns["ended"]):
            if ended:
                self.observations[index] = self._reset(index)
            else:
                self._actions[index].append(actions[index])
        return columns

    def state(self) -> dict[str, Array]:
        played = {f"envs.actions{index}": np.array(actions) for index, actions in enumerate(self._actions)}
        return {"envs.seeds": np.array(self._seeds), **played}

    def restore(self, state: Mapping[str, Array]) -> None:
        for index, env in enumerate(self._envs):
            self.observations[index] = self._reset(index, int(state["envs.seeds"][index]))
            for action in state[f"envs.actions{index}"]:
                self.observations[index], _, _, _, self.infos[index] = env.step(action)
                self._actions[index].append(action)

    def close(self) -> None:
        for env in self._envs:
            env.close()


class Exploration:
    """Gaussian noise, or an Ornstein-Uhlenbeck process that starts each episode from zero."""

    def __init__(self, noise: Noise, shape: tuple[int, int], rng: np.random.Generator) -> None:
        self._noise = noise
        self._rng = rng
        self.position = np.zeros(shape, np.float32)

    def draw(self) -> Array:
        noise = self._noise
        kick = noise.std * self._rng.standard_normal(self.position.shape, dtype=np.float32)
        if noise.kind == "gaussian":
            return kick
        self.position += noise.dt**0.5 * kick - noise.theta * noise.dt * self.position
        return self.position.copy()

    def restart(self, ended: Array) -> None:
        self.position[ended] = 0
