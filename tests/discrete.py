"""Toy tasks and agents with discrete actions."""

import gymnasium as gym
import numpy as np
import torch

from robench import zoo
from robench.nn.networks import mlp
from robench.policies import DiscretePolicy
from robench.specs.card import Card
from robench.specs.task import Task


class Walk(gym.Env):
    """Six steps left, nowhere or right on a line, with a reward from -1 to 1 for each place: small enough to list."""

    observation_space = gym.spaces.Box(-9, 9, (2,))
    action_space = gym.spaces.Discrete(3)
    STEPS = 6

    def __init__(self, masks=False):
        self.masks = masks

    def _seen(self):
        info = {"action_mask": np.arange(3) != (self.place + self.time) % 3} if self.masks else {}
        self.allowed = info.get("action_mask", np.ones(3, bool)).tolist()
        return np.array([self.place / 2, self.time / 3 - 1], np.float32), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = int(self.np_random.integers(-2, 3)), 0
        return self._seen()

    def step(self, action):
        assert self.allowed[action], "a forbidden action was played"
        self.place, self.time = self.place + int(action) - 1, self.time + 1
        observation, info = self._seen()
        return observation, float(np.cos(self.place)), self.time == self.STEPS, False, info


def limited_walk(masks=False):
    return gym.wrappers.TimeLimit(Walk(masks), Walk.STEPS)


def walker(seed, masks=False, hidden=()):
    torch.manual_seed(seed)
    policy = DiscretePolicy(mlp([2, *hidden, 3]), [2], 3, stochastic=False)
    task = Task(env="tests.discrete:limited_walk", args={"masks": masks})
    return zoo.Agent(Card(name="walker", method="test", task=task, policy=zoo.architecture(policy)), policy, "walker")
