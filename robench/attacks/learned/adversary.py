"""ATLA's learned adversary (Zhang et al., ICLR 2021): PPO picks the perturbation, and is paid the agent's loss."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from robench.attacks.base import Target
from robench.attacks.gradient.pullbacks import Array
from robench.attacks.learned.learner import Learner
from robench.attacks.learned.stored_networks import CLIP, store_network
from robench.nn.weights import Tensors

ENVS, ROUNDS = 16, 128  # a batch of PPO has this many steps in each environment
REWARD_UNIT = 30.0  # a reward of 1 for PPO stands for this many of the task's mean rewards


class _SpacesOnly(gym.Env[Any, Any]):
    """It tells `DummyVecEnv` the attacker's spaces, and is never stepped."""

    def __init__(self, inputs: int) -> None:
        self.observation_space = self.action_space = gym.spaces.Box(-CLIP, CLIP, (inputs,))


class _AttackerEnv(DummyVecEnv):
    """The agent and its task together, as the attacker's environment.

    The attacker observes the true state. Its action is a direction, in which the observation moves to the edge of the
    threat set. Its reward is the agent's, negated.
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__([lambda: _SpacesOnly(len(learner.mean))] * ENVS)
        self.learner = learner

    def reset(self) -> Array:
        """The current states. Nothing restarts here, since the collector restarts each episode that ends."""
        return self.learner.inputs(self.learner.collector.observations)

    def step_wait(self) -> tuple[Array, Array, Array, list[dict[str, Any]]]:
        learner = self.learner
        box, mask = learner.situation()
        with torch.no_grad():
            shown = box.step(box.centre, torch.tensor(self.actions).view_as(box.centre), 1)
            step = learner.collector.step(learner.push.actions(shown, mask), shown)
        next_states, truncated = learner.inputs(step["next_observations"]), step["ended"] & ~step["terminated"]
        infos = [
            {"terminal_observation": state, "TimeLimit.truncated": timed_out}
            for state, timed_out in zip(next_states, truncated, strict=True)
        ]
        rewards = -step["rewards"] / (REWARD_UNIT * learner.reward_unit)
        return self.reset(), rewards, step["ended"], infos


@contextmanager
def _seeded(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators, which Stable-Baselines3 draws from, and restore them afterwards."""
    python, numpy, seed = random.getstate(), np.random.get_state(), int(rng.integers(2**31))
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Adversary(Learner):
    """Trains the attacker with Stable-Baselines3's PPO, one batch at a time."""

    def __init__(self, target: Target, eps: float, rng: np.random.Generator) -> None:
        super().__init__(target, eps, rng, ENVS)
        with _seeded(rng):
            self.ppo = PPO(
                "MlpPolicy", _AttackerEnv(self), learning_rate=1e-3, n_steps=ROUNDS, batch_size=256, n_epochs=4,
                policy_kwargs={"activation_fn": nn.ReLU}, device="cpu",
            )  # fmt: skip
        self.ppo.set_logger(Logger(None, []))

    def advance(self, done: float) -> None:
        with _seeded(self.rng):
            self.ppo.learn(ENVS * ROUNDS, reset_num_timesteps=False)

    def tensors(self) -> Tensors:
        layers = nn.Sequential(self.ppo.policy.mlp_extractor.policy_net, self.ppo.policy.action_net)
        return super().tensors() | store_network("learned", layers)
