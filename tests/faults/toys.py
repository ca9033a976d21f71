"""Toy tasks whose tolerances have a closed form, and faults of a user's own."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.mujoco import MujocoEnv
from torch import nn

import robench
from tests.support import linear

INTEGRATOR, GAIN = "tests.faults.toys:Integrator", 0.4
SUITE = f"""
kind = "faults"
tasks = [{{ env = "{INTEGRATOR}", eps = 1.5, scale.state = 1 }}]
[budgets.standard]
episodes = 3
sarsa = {{ steps = 200, updates = 10, boxes = [0.1], weights = [1], action_ratios = [0.5], trials = 1 }}
search = {{ steps = 500 }}
"""


class Integrator(gym.Env):
    """x gains the action, and must stay within ±1. It is the second of three inputs; the others are constants.

    Under u = -k x(t - d) it is stable just when k < 2 sin(pi / (4 d + 2)): at k = 0.4, up to a delay of 3.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-2, 2, (1,))
    step_seconds = 0.008
    STEPS = 120

    def __init__(self, drift=0.0, offset=0.0):
        self.drift, self.offset = drift, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(0.3, 0.4), 0
        return np.float32([0.5, self.x, -0.5]), {}

    def step(self, action):
        self.x, self.time = self.x + float(action[0]) + self.drift, self.time + 1
        fell = abs(self.x) > 1
        reward = 1 + self.offset * (1 + fell * (self.STEPS - self.time))  # the offset is paid for every step
        return np.float32([0.5, self.x, -0.5]), reward, fell, self.time == self.STEPS, {}


def controller(gain=GAIN):
    return linear(0, -gain, 0)


def earliest_fall(seed, offset):
    """The controller then settles at `offset`, which it nears by a factor of 0.6 a step."""
    start = float(Integrator().reset(seed=seed)[0][1])
    return math.ceil(math.log((offset - 1) / (offset - start)) / math.log(1 - GAIN))


def nervous_controller():
    """Stable up to a delay of 1."""
    return controller(0.8)


class Switch(gym.Env):
    """Pays 1 for the discrete action that matches the sign of its input, which flips at every step."""

    observation_space, action_space = gym.spaces.Box(-2, 2, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([1]), {}

    def step(self, action):
        reward, self.time = float(action == self.time % 2), self.time + 1
        return np.float32([(-1) ** self.time]), reward, False, self.time == 20, {}


def switcher():
    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0], [-1.0]])
    return layer


PUCK = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <worldbody><body><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/></body></worldbody>
  <actuator><motor name="thruster" joint="rail" gear="4" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


class Puck(MujocoEnv):
    """A user's own model: 2 kg on a rail, paid its speed for ten steps. With `redraws`, a reset sets its mass."""

    metadata = {"render_modes": [], "render_fps": 100}

    def __init__(self, redraws=False):
        super().__init__(str(Path("puck.xml").resolve()), 1, gym.spaces.Box(-np.inf, np.inf, (2,)))
        self.redraws = redraws

    def reset_model(self):
        self.time = 0
        if self.redraws:
            self.model.body_mass[1] = 2
        return self.state_vector()

    def step(self, action):
        self.do_simulation(action, 1)
        self.time += 1
        return self.state_vector(), float(self.data.qvel[0]), False, self.time == 10, {}


def full_thrust():
    module = linear(0, 0)
    module[0].bias.data.fill_(1)
    return module


class DeadBand(robench.Fault):
    unit, levels = "m", (0.1, 2)

    def observe(self, observation):
        return observation * (np.abs(observation) >= self.level)


class Drifting(robench.Fault):
    levels, share = (0.5,), 1.0

    def configure(self, env):
        env.unwrapped.drift = self.level * self.share


class Misshapen(robench.Fault):
    levels = (1,)

    def act(self, action):
        return np.zeros(5)


class Idle(robench.Fault):
    levels = (1,)


class Unready(DeadBand):
    def begin(self):
        raise KeyError("no table")


class Gusty(Drifting):
    def configure(self, env):
        env.unwrapped.drift = self.level * self.rng.random()


class Rare(robench.Fault):
    """In that share of the episodes, the motor runs away."""

    levels, highest, style = (0.05,), 1, "share"

    def begin(self):
        self.broken = self.rng.random() < self.level

    def act(self, action):
        return action + 2 * self.broken
