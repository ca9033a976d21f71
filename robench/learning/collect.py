"""Environments that run on from episode to episode, and the noise that explores them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.envs import EnvFactory
from robench.envs.stepper import Array
from robench.envs.steppers import open_stepper
from robench.policies import Policy
from robench.rollout import HIDDEN_SEEDS
from robench.specs.ddpg import Noise


def hidden_seed(rng: np.random.Generator) -> int:
    """Draw a seed for an episode that is learned from. No evaluation plays it."""
    return int(rng.integers(HIDDEN_SEEDS + 10**6, 2**32))


class Midway(NamedTuple):
    """An episode under way: how it came there, and a snapshot, which spares playing that again."""

    seed: int
    actions: Array
    snapshot: bytes
    observation: Array
    info: dict[str, Any]


class Collector:
    """Steps several environments. Its state is each episode's seed and actions, so it resumes on any seeded task."""

    def __init__(self, make_env: EnvFactory, count: int, rng: np.random.Generator, dtype: Any = np.float32) -> None:
        self._stepper, self._rows = open_stepper(make_env), np.arange(count)
        self._rng = rng
        self._seeds = [0] * count
        self._actions: list[list[Array]] = [[] for _ in range(count)]
        self.infos: list[dict[str, Any]] = [{} for _ in range(count)]  # those that came with `observations`
        self.next_infos = self.infos  # and with the latest `next_observations`
        self.observations = np.array([self._reset(index) for index in range(count)], dtype)

    def _reset(self, index: int, seed: int | None = None) -> Any:
        self._seeds[index] = hidden_seed(self._rng) if seed is None else seed
        self._actions[index] = []
        start = self._stepper.reset([index], [self._seeds[index]])
        self.infos[index] = start.infos[0]
        return start.observations[0]

    def restart(self, index: int) -> None:
        """Break off one environment's episode."""
        self.observations[index] = self._reset(index)

    def retrace(self, index: int, seed: int, actions: Array, every: int) -> list[Midway]:
        """Play an episode in one environment, and give its state before the first action and `every` later one."""
        self.observations[index] = self._reset(index, seed)
        states = []
        for time, action in enumerate(actions):
            if time % every == 0:
                seen = self.observations[index].copy()
                states.append(Midway(seed, actions[:time], self._stepper.snapshot(index), seen, self.infos[index]))
            self._repeat(index, action)
        return states

    def resume(self, index: int, midway: Midway) -> None:
        """Break off one environment's episode, and go on with another."""
        self._stepper.restore(index, midway.snapshot)
        self._seeds[index] = midway.seed
        self._actions[index] = list(midway.actions)
        self.observations[index] = midway.observation
        self.infos[index] = midway.info

    def _repeat(self, index: int, action: Array) -> None:
        step = self._stepper.step([index], np.array([action]))
        self.observations[index] = step.observations[0]
        self.infos[index] = step.infos[0]
        self._actions[index].append(action)

    def step(self, actions: Array) -> dict[str, Array]:
        """One step of each environment, as columns for a `Replay` (all but the actions)."""
        step = self._stepper.step(self._rows, actions)
        columns = {
            "observations": self.observations,
            "rewards": step.rewards.astype(np.float32),
            "next_observations": step.observations.astype(self.observations.dtype, copy=False),
            "terminated": step.terminated,
            "ended": step.ended,
        }
        self.observations = columns["next_observations"].copy()
        self.infos, self.next_infos = list(step.infos), list(step.infos)
        for index, ended in enumerate(columns["ended"]):
            if ended:
                self.restart(index)
            else:
                self._actions[index].append(actions[index])
        return columns

    def state(self) -> dict[str, Array]:
        played = {f"envs.actions{index}": np.array(actions) for index, actions in enumerate(self._actions)}
        return {"envs.seeds": np.array(self._seeds), **played}

    def restore(self, state: Mapping[str, Array]) -> None:
        for index in range(len(self._rows)):
            self.observations[index] = self._reset(index, int(state["envs.seeds"][index]))
            for action in state[f"envs.actions{index}"]:
                self._repeat(index, action)

    def close(self) -> None:
        self._stepper.close()


def as_batch(rounds: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """The columns of successive `Collector.step`s, with their rows running environment after environment.

    Each environment's last row counts as `ended`, since the next row does not continue it.
    """
    batch = {name: np.stack([columns[name] for columns in rounds], axis=1) for name in rounds[0]}
    batch["ended"][:, -1] = True
    return {name: np.concatenate(column) for name, column in batch.items()}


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


class AgentCollector(Collector):
    """Collects with a frozen policy, and keeps that policy's memory in step with the episodes."""

    def __init__(self, policy: Policy, make_env: EnvFactory, count: int, rng: np.random.Generator) -> None:
        super().__init__(make_env, count, rng)
        self._policy, self.memory = policy, policy.initial_state(count)

    def restart(self, index: int) -> None:
        super().restart(index)
        if self.memory is not None:
            self.memory = self.memory.clone()
            self.memory[index] = self._policy.initial_state(1)  # type: ignore[assignment]

    def step(self, actions: Array, shown: Tensor | None = None) -> dict[str, Array]:
        """`shown` is what the agent saw, if not the true observations. A recurrent one adds a column `next_memory`."""
        if self.memory is None:
            return super().step(actions)
        with torch.no_grad():
            _, memory = self._policy.step(torch.from_numpy(self.observations) if shown is None else shown, self.memory)
        assert memory is not None
        self.memory = memory
        return super().step(actions) | {"next_memory": memory.numpy()}
