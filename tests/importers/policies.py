"""Policies as robotics libraries write them, and the tasks that they act on."""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from tests.support import Track

WIDE = "tests.importers.policies:Wide"
GOALS = "tests.importers.policies:Goals"
DOORS = "tests.importers.policies:Doors"


class Wide(Track):
    """Room for any action, so that none is clipped."""

    action_space = gym.spaces.Box(-99, 99, (1,))


class Goals(gym.Env):
    """Ten steps, each paying 1 - |action - (goal - position)|."""

    observation_space = gym.spaces.Dict(
        {
            "position": gym.spaces.Box(-1, 1, (1,)),
            "goal": gym.spaces.Box(-1, 1, (1,)),
            "mode": gym.spaces.Discrete(3),
        }
    )
    action_space = gym.spaces.Box(-9, 9, (1,))

    def _observe(self):
        position, goal = self.np_random.uniform(-0.5, 0.5, (2, 1)).astype(np.float32)
        self.wanted = float(goal[0] - position[0])
        return {"position": position, "goal": goal, "mode": np.int64(self.steps % 3)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        reward, self.steps = 1 - abs(float(action[0]) - self.wanted), self.steps + 1
        return self._observe(), reward, self.steps == 10, False, {}


class Doors(gym.Env):
    """One of three doors is locked in each step, and choosing it is an error. Door n pays n."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.phase = 0, float(self.np_random.uniform(0, 6))
        return self._observe(), {}

    def _observe(self):
        return np.float32([np.sin(self.steps + self.phase), np.cos(self.steps + self.phase)])

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def step(self, action):
        assert self.action_masks()[action], "an illegal action"
        self.steps += 1
        return self._observe(), float(action), self.steps == 9, False, {}


class DoorsWithoutMasks(Track):
    action_space = Doors.action_space


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([[0.1, -0.2]]))
        self.register_buffer("std", torch.tensor([[0.5, 2.0]]))

    def forward(self, x):
        return ((x - self.mean) / (self.std + 0.01)).clamp(-5.0, 5.0)


def actor(activation=nn.ELU, inputs=2, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, outputs))


class InBuffers(nn.Module):
    """A batch of one, with the LSTM's state in buffers that are written in place."""

    def __init__(self):
        super().__init__()
        self.head, self.rnn, self.normaliser = actor(inputs=6), nn.LSTM(2, 6, 2), Normaliser()
        self.register_buffer("hidden", torch.zeros(2, 1, 6))
        self.register_buffer("cell", torch.zeros(2, 1, 6))

    def forward(self, x):
        x, (hidden, cell) = self.rnn(self.normaliser(x).unsqueeze(0), (self.hidden, self.cell))
        self.hidden[:] = hidden
        self.cell[:] = cell
        return self.head(x.squeeze(0))


class Resettable(InBuffers):
    @torch.jit.export
    def reset(self):
        self.hidden[:] = 0.0
        self.cell[:] = 0.0


class LstmInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.rnn, self.normaliser = actor(inputs=6), nn.LSTM(2, 6, 2), Normaliser()

    def forward(self, x, h_in, c_in):
        x, (h, c) = self.rnn(self.normaliser(x).unsqueeze(0), (h_in, c_in))
        return self.head(x.squeeze(0)), h, c


class GruInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.rnn = actor(inputs=6), nn.GRU(2, 6, batch_first=True)

    def forward(self, x, state: Tensor | None = None):
        x, state = self.rnn(x[:, None], state)
        return self.head(x[:, 0]), state


class LearntStart(nn.Module):
    """Its memory is None until the first call, which starts from a parameter."""

    def __init__(self):
        super().__init__()
        self.cell, self.head, self.start = nn.GRUCell(2, 6), actor(inputs=6), nn.Parameter(torch.randn(1, 6))
        self.memory = None

    def forward(self, x):
        self.memory = self.cell(x, self.start if self.memory is None else self.memory)
        return self.head(self.memory)


class Seeker(nn.Module):
    """It takes a dict, and is exact on `Goals`."""

    def forward(self, seen: dict[str, Tensor]):
        return seen["goal"] - seen["position"]


def to_onnx(module, *example, inputs=("obs",), outputs=("actions",), **options):
    names = {"input_names": inputs, "output_names": outputs}
    torch.onnx.export(module.eval(), example, "policy.onnx", dynamo=False, **names, **options)
    return "policy.onnx"
