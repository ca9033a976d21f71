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

ENVS, ROUNDS = 16, 128
REWARD_UNIT = 30.0  # in mean rewards


class _Spaces(gym.Env[Any, Any]):
    def __init__(self, inputs: int) -> None:
        self.observation_space = self.action_space = gym.spaces.Box(-CLIP, CLIP, (inputs,))


class _Victims(DummyVecEnv):
    """The agent and its task as PPO's environment. An action is a direction, followed to the threat set's edge."""

    def __init__(self, learner: Learner) -> None:
        super().__init__([lambda: _Spaces(len(learner.mean))] * ENVS)
        self.learner = learner

    def reset(self) -> Array:
        return self.learner.inputs(self.learner.collector.observations)

    def step_wait(self) -> tuple[Array, Array, Array, list[dict[str, Any]]]:
        learner, (box, mask) = self.learner, self.learner.situation()
        with torch.no_grad():
            shown = box.step(box.centre, torch.tensor(self.actions).view_as(box.centre), 1)
            step = learner.collector.step(learner.push.actions(shown, mask), shown)
        ends = zip(learner.inputs(step["next_observations"]), step["ended"] & ~step["terminated"], strict=True)
        infos = [{"terminal_observation": state, "TimeLimit.truncated": cut} for state, cut in ends]
        return self.reset(), -step["rewards"] / (REWARD_UNIT * learner.reward_unit), step["ended"], infos


@contextmanager
def _seeded(rng: np.random.Generator) -> Iterator[None]:
    """Stable-Baselines3 draws from the global generators, which are put back afterwards."""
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
    def __init__(self, target: Target, eps: float, rng: np.random.Generator) -> None:
        super().__init__(target, eps, rng, ENVS)
        with _seeded(rng):
            self.ppo = PPO(
                "MlpPolicy", _Victims(self), learning_rate=1e-3, n_steps=ROUNDS, batch_size=256, n_epochs=4,
                policy_kwargs={"activation_fn": nn.ReLU}, device="cpu",
            )  # fmt: skip
        self.ppo.set_logger(Logger(None, []))

    def advance(self, done: float) -> None:
        with _seeded(self.rng):
            self.ppo.learn(ENVS * ROUNDS, reset_num_timesteps=False)

    def tensors(self) -> Tensors:
        layers = nn.Sequential(self.ppo.policy.mlp_extractor.policy_net, self.ppo.policy.action_net)
        return super().tensors() | store_network("learned", layers)
