"""Small agents, tasks and attacks for tests. Worker processes import this too."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from robench import zoo
from robench.attacks import Attack, Target
from robench.nn.networks import mlp
from robench.policies import ContinuousPolicy, Critic
from robench.specs.card import Card
from robench.specs.suite import load_suite
from robench.specs.task import Task
from robench.threats import Threat

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the released agents and reference figures are absent")

TRACK = "tests.support:Track"
SUITE = f"""
attacks = ["random", "critic", "action", "sarsa", "sarsa_action"]
discrete_attacks = ["pgd", "margin"]
eps_multiples = [0, 1, 2]
[budgets.standard]
episodes = 6
certified_states = 16
sarsa = {{ steps = 1000, updates = 60, boxes = [0.1], weights = [0.1, 1], action_ratios = [0.5, 0.9], trials = 1 }}
battery = {{ steps = 8000, lookahead_steps = 400 }}
search = {{ steps = 300 }}
[[tasks]]
env = "{TRACK}"
eps = 0.1
scale = {{ state = [1, 2], action = [0.5] }}
"""


class Track(gym.Env):
    """Ten steps, each paying `offset` - |action - first input|, so a linear policy's worst case has a closed form."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, offset=1.0):
        self.offset = offset

    def _observe(self):
        self.state = self.np_random.uniform(-0.5, 0.5, 2).astype(np.float32)
        return self.state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.offset - abs(float(action[0]) - float(self.state[0]))
        return self._observe(), reward, self.steps == 10, False, {}


def linear(*weights):
    layer = nn.Linear(len(weights), 1)
    layer.load_state_dict({"weight": torch.tensor([weights], dtype=torch.float32), "bias": torch.zeros(1)})
    return nn.Sequential(layer)


def tracker():
    return linear(1, 0)


def save_tracker(folder, weights=(1, 0), name="tracker", **args):
    policy = ContinuousPolicy(linear(*weights), [2], torch.tensor([-2.0]), torch.tensor([2.0]), "clip")
    card = Card(name=name, method="linear", task=Task(env=TRACK, args=args), policy=zoo.architecture(policy))
    zoo.save(zoo.Agent(card, policy, name), folder)
    return folder


def random_policy(inputs=2, low=(-2.0,), high=(2.0,), squash="tanh", seed=0):
    torch.manual_seed(seed)
    critic = Critic(nn.Sequential(), [mlp([inputs + len(low), 16, 1])])
    return ContinuousPolicy(
        mlp([inputs, 16, 16, len(low)]), [inputs], torch.tensor(low), torch.tensor(high), squash, critic
    )


def target_of(policy, env=TRACK, eps=(0.1,), **sarsa):
    budget = load_suite("mujoco-linf").budget("quick")
    budget = budget.model_copy(update={"sarsa": budget.sarsa.model_copy(update=sarsa)})
    agent = zoo.Agent(Card(name="agent", method="test", task=Task(env=env)), policy, "agent")
    return Target(agent, Threat(torch.ones(policy.observation_shape)), torch.full([policy.actions], 0.5), eps, budget)


class Upper(Attack):
    def perturb(self, turn):
        return turn.box.upper


class Cheat(Attack):
    def perturb(self, turn):
        turn.box.upper.add_(1e-3)
        return turn.box.upper
