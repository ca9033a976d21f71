"""What an SA-DDPG recipe means on its task: the units, the range of actions, and the networks to start from."""

import copy

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from robench import envs
from robench.envs.stepper import Array
from robench.errors import InputError
from robench.nn.networks import Normalise, describe_layers, mlp
from robench.policies import ContinuousPolicy
from robench.specs.ddpg import DDPGRecipe
from robench.specs.suite import DEFAULT_SUITE, find_listed
from robench.specs.task import Scale
from robench.training import memory
from robench.zoo import Agent


def spaces(recipe: DDPGRecipe) -> tuple[gym.spaces.Box, gym.spaces.Box]:
    """The task's observations and actions, if SA-DDPG can take them."""
    with envs.make(recipe.task) as env:
        states, actions = env.observation_space, env.action_space
    assert isinstance(states, gym.spaces.Box)
    if not (
        isinstance(actions, gym.spaces.Box) and actions.is_bounded() and len(actions.shape) == len(states.shape) == 1
    ):
        raise InputError(f"SA-DDPG needs flat observations and bounded continuous actions, unlike {recipe.env}")
    return states, actions


def check_memory(recipe: DDPGRecipe, inputs: int, outputs: int) -> None:
    actor, critic = [inputs, *recipe.actor_hidden, outputs], [inputs + outputs, *recipe.critic_hidden, 1]
    critics = 2 if recipe.twin_critics else 1
    weights = memory.dense_weights(actor) + critics * memory.dense_weights(critic)
    memory.check_weights(weights, "actor_hidden or critic_hidden")
    drawn_rows = (recipe.updates_per_round or recipe.envs) * recipe.batch_size
    memory.check_update(4 * drawn_rows * (inputs + outputs + 2), "updates_per_round or batch_size")
    units = sum(actor) + critics * sum(critic)
    copies = 2  # of each unit: its value and its gradient
    if recipe.robust:  # CROWN holds coefficients for both bounds of each output, or with full_backward of each unit
        copies += 6 * (max(*recipe.actor_hidden, *recipe.critic_hidden) if recipe.robust.full_backward else outputs)
    memory.check_update(recipe.batch_size * units * copies, "batch_size, actor_hidden or critic_hidden")


def action_range(recipe: DDPGRecipe, actions: gym.spaces.Box) -> tuple[Array, Array]:
    """The actions that the actor's outputs of -1 and 1 stand for."""
    low, high = actions.low.astype(np.float32), actions.high.astype(np.float32)
    if recipe.action_limit is None:
        return low, high
    low, high = np.maximum(low, -recipe.action_limit), np.minimum(high, recipe.action_limit)
    if (low >= high).any():
        raise InputError(f"action_limit leaves no range of {recipe.env}'s actions; raise or remove it")
    return low, high


def _suite_scale(recipe: DDPGRecipe) -> Scale | None:
    listed = find_listed(recipe.task)
    return listed.scale if listed else None


def threat_scale(recipe: DDPGRecipe, states: gym.spaces.Box) -> Scale | None:
    """What a robust recipe's eps multiplies, in raw units."""
    robust, inputs = recipe.robust, states.shape[0]
    if robust is None:
        return None
    if robust.scale_by == "none":
        return Scale(state=(1.0,) * inputs)
    if robust.scale_by == "std":
        scale = Scale(state=robust.state_std) if robust.state_std else _suite_scale(recipe)
    elif robust.state_range:
        scale = Scale(state=tuple(high - low for low, high in robust.state_range))
    else:
        scale = Scale(state=tuple(map(float, states.high - states.low))) if states.is_bounded() else None
    if scale is None or len(scale.state) != inputs:
        raise InputError(f"robust.state_{robust.scale_by} needs one entry for each of the {inputs} inputs of this task")
    return scale


def observation_noise(recipe: DDPGRecipe, scale: Scale | None) -> Tensor | None:
    """The standard deviation of the noise on each raw input. `scale` is the robust recipe's, if there is one."""
    if recipe.observation_noise is None:
        return None
    known = scale or _suite_scale(recipe)
    if (unit := known.state if known else recipe.input_std) is None:
        raise InputError(f"observation_noise needs a task that {DEFAULT_SUITE} lists; give input_std as its unit")
    return recipe.observation_noise * torch.tensor(unit)


def input_unit(recipe: DDPGRecipe, inputs: int) -> Tensor:
    """What each input is divided by."""
    if recipe.input_std is not None:
        if len(recipe.input_std) != inputs or not recipe.normalise:
            raise InputError(f"input_std needs normalise = true, and one entry for each of the {inputs} inputs")
        return torch.tensor(recipe.input_std)
    if not recipe.normalise:
        return torch.ones(inputs)
    scale = _suite_scale(recipe)
    if scale is None:
        raise InputError(f"normalise needs a task that {DEFAULT_SUITE} lists; give input_std, or set normalise = false")
    std = torch.tensor(scale.state)
    return std.where(std > 0, 1.0)


def fresh_networks(recipe: DDPGRecipe, inputs: int, outputs: int) -> tuple[nn.Sequential, list[nn.Sequential]]:
    """The actor and the critics, with last layers that start near zero."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        actor = mlp([inputs, *recipe.actor_hidden, outputs])
        critics = [mlp([inputs + outputs, *recipe.critic_hidden, 1]) for _ in range(2 if recipe.twin_critics else 1)]
    for network in (actor, *critics):
        for parameter in network[-1].parameters():
            parameter.data *= 0.01
    return actor, critics


def load_pretrained(
    agent: Agent, actor: nn.Sequential, critics: list[nn.Sequential]
) -> tuple[Normalise, tuple[Array, Array]]:
    """Copy the agent's actor, and its critics if they have the recipe's shape. Returns its normaliser and range."""
    policy = agent.policy
    assert isinstance(policy.net, nn.Sequential)
    layers = list(policy.net)
    normalise = Normalise(torch.zeros(policy.observation_shape), torch.ones(policy.observation_shape))
    if isinstance(layers[0], Normalise):
        normalise, layers = copy.deepcopy(layers[0]), layers[1:]
    found = nn.Sequential(*layers)
    same_layers = describe_layers(found) == describe_layers(actor)
    if not (isinstance(policy, ContinuousPolicy) and policy.squashing == "tanh" and same_layers):
        raise InputError(
            f"pretrained: {agent.origin} has the layers {list(describe_layers(found))}, and the recipe needs "
            f"{list(describe_layers(actor))} before tanh; set env and actor_hidden to match"
        )
    actor.load_state_dict(found.state_dict())
    if policy.critic and describe_layers(policy.critic.heads[0]) == describe_layers(critics[0]):
        for index, critic in enumerate(critics):
            critic.load_state_dict(policy.critic.heads[index % len(policy.critic.heads)].state_dict())
    return normalise, (policy.low.numpy(), policy.high.numpy())
