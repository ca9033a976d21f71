"""Taking an agent apart, so that PPO can go on from it. It may be robench's own, or an imported one."""

import copy
import math
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from torch import Tensor, nn

from robench.envs.stepper import Array
from robench.errors import InputError
from robench.nn.graph import Graph
from robench.nn.networks import Normalise
from robench.nn.recurrent import Recurrent, sequential
from robench.policies import ContinuousPolicy
from robench.specs.ppo import PPORecipe
from robench.zoo import Agent


class Pretrained(NamedTuple):
    """An actor, whose inputs are `(observations - mean) / std`, clipped at ±`clip`."""

    mean: Array
    std: Array
    clip: float
    actor: nn.Sequential
    log_std: Tensor | None  # None if its noise is no fixed Gaussian

    @classmethod
    def of(cls, agent: Agent, recipe: PPORecipe, inputs: int, actions: gym.spaces.Box) -> "Pretrained":
        if problem := _why_not(agent, recipe, inputs, actions):
            raise InputError(f"pretrained: {agent.origin} {problem}")
        policy = agent.policy
        assert isinstance(policy, ContinuousPolicy)
        layers = copy.deepcopy(list(policy.net.children()))
        mean = np.zeros(inputs)
        std = np.ones(inputs)
        clip = math.inf
        if isinstance(normalise := layers[0], Normalise):
            mean[:] = normalise.mean.numpy()
            std[:] = normalise.std.numpy()
            del layers[0]
        elif recipe.robust and recipe.robust.units == "agent":
            raise InputError(f"pretrained: {agent.origin} has no normaliser to give eps its units; set robust.scale")
        if isinstance(clamp := layers[0], nn.Hardtanh) and clamp.min_val == -clamp.max_val:
            clip = clamp.max_val
            del layers[0]
        return cls(mean, std, clip, sequential(*layers), None if policy.std is None else policy.std.log())


def _why_not(agent: Agent, recipe: PPORecipe, inputs: int, actions: gym.spaces.Box) -> str | None:
    policy = agent.policy
    if not (isinstance(policy, ContinuousPolicy) and policy.squashing == "clip"):
        return "has no clipped continuous actions, as PPO's agents have; choose another agent, or its own trainer"
    if any(isinstance(layer, Graph) for layer in policy.net.children()):
        return "is a traced program, whose weights cannot be trained; import its checkpoint instead"
    if agent.card.task.wrappers:
        return "needs wrappers around its task, which a recipe cannot name; import it with a function as --env"
    same_actions = np.array_equal(policy.low, actions.low) and np.array_equal(policy.high, actions.high)
    if tuple(policy.observation_shape) != (inputs,) or not same_actions:
        return f"has other observations or actions than {recipe.env}; set env to {agent.card.task.env}"
    if isinstance(policy.net, Recurrent) != recipe.lstm:
        return f"has {'no' if recipe.lstm else 'a'} memory; set lstm to {str(not recipe.lstm).lower()}"
    return None
