"""An agent from CleanRL's `ppo_continuous_action.py --save-model`, for robench:

    robench run --agent cleanrl_agent:policy --env cleanrl_agent:make_env

CleanRL normalises observations in the environment, and its saved model leaves those statistics out. Call
`save_statistics(envs.envs[0])` at the end of the training script. Here they go inside the module, so that robench
perturbs the raw observations.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from robench.nn.networks import Normalise

ENV_ID = "Pendulum-v1"
MODEL = "ppo.cleanrl_model"
STATISTICS = "ppo.statistics.npz"


def save_statistics(env: gym.Env[Any, Any]) -> None:
    running = env.get_wrapper_attr("obs_rms")
    np.savez(STATISTICS, mean=running.mean, var=running.var)


def make_env() -> gym.Env[Any, Any]:
    """The task with raw observations and raw rewards."""
    return gym.make(ENV_ID)


def policy() -> nn.Module:
    """From a batch of raw observations to mean actions, which robench clips to the task's range."""
    saved = torch.load(MODEL, map_location="cpu", weights_only=True)
    weights = {key.removeprefix("actor_mean."): value for key, value in saved.items() if key.startswith("actor_mean.")}
    inputs, actions = weights["0.weight"].shape[1], len(weights["4.weight"])
    actor = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, actions))
    actor.load_state_dict(weights)
    with np.load(STATISTICS) as statistics:
        normalise = Normalise(torch.tensor(statistics["mean"]), torch.tensor(statistics["var"] + 1e-8).sqrt())
    return nn.Sequential(normalise, nn.Hardtanh(-10, 10), actor)
