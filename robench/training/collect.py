"""Environments that run on from episode to episode, and the noise that explores them."""

from typing import Any

import numpy as np

from robench.envs import EnvFactory
from robench.rollout import HIDDEN_SEEDS
from robench.specs.recipe import Noise
from robench.training.replay import Array


class Collector:
    """Steps several environments. Its state is each episode's seed and actions, so it resumes on any seeded task."""

    def __init__(self, make_env: EnvFactory, count: int, rng: np.random.Generator) -> None:
        self._envs = [make_env() for _ in range(count)]
        self._rng = rng
        self._seeds = [0] * count
        self._actions: list[list[Array]] = [[] for _ in range(count)]
        self.observations = np.array([self._reset(index) for index in range(count)], np.float32)

    def _reset(self, index: int, seed: int | None = None) -> Any:
        self._seeds[index] = int(self._rng.integers(HIDDEN_SEEDS + 10**6, 2**32)) if seed is None else seed
        self._actions[index] = []
        return self._envs[index].reset(seed=self._seeds[index])[0]

    def step(self, actions: Array) -> dict[str, Array]:
        """One step of each environment, as columns for a `Replay` (all but the actions)."""
        observations, rewards, terminated, truncated, _ = zip(
            *[env.step(action) for env, action in zip(self._envs, actions, strict=True)], strict=True
        )
        columns = {
            "observations": self.observations,
            "rewards": np.array(rewards, np.float32),
            "next_observations": np.array(observations, np.float32),
            "terminated": np.array(terminated, bool),
            "ended": np.logical_or(terminated, truncated),
        }
        self.observations = columns["next_observations"].copy()
        for index, ended in enumerate(columns["ended"]):
            if ended:
                self.observations[index] = self._reset(index)
            else:
                self._actions[index].append(actions[index])
        return columns

    def state(self) -> dict[str, Array]:
        played = {f"actions{index}": np.array(actions) for index, actions in enumerate(self._actions)}
        return {"seeds": np.array(self._seeds), **played}

    def restore(self, state: dict[str, Array]) -> None:
        for index, env in enumerate(self._envs):
            self.observations[index] = self._reset(index, int(state["seeds"][index]))
            for action in state[f"actions{index}"]:
                self.observations[index] = env.step(action)[0]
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
