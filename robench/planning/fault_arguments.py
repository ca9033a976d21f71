"""The values that a task's arguments have when nothing changes them."""

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from gymnasium.envs.registration import load_env_creator

from robench import envs, plugins
from robench.envs import Env, randomness
from robench.envs.snapshots import layers
from robench.errors import InputError
from robench.zoo import Agent

COMPARED_STEPS = 20


def stated(agent: Agent, env: Env) -> dict[str, Any]:
    """Collect the defaults of all that makes the task. Each maker's replace those of the one that it calls."""
    task = agent.card.task
    arguments = _defaults(type(env.unwrapped))
    if spec := env.unwrapped.spec:
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        arguments |= _defaults(creator) | spec.kwargs
    factory = agent.env_factory or (plugins.resolve(task.env) if plugins.is_reference(task.env) else None)
    return arguments | _defaults(factory) | task.args


def _defaults(maker: Any) -> dict[str, Any]:
    parameters = inspect.signature(maker).parameters if callable(maker) else {}
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}


def proved(agent: Agent, arguments: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Give the argument `name` if the task that is made with its stated value is the task itself, or else nothing."""
    if name not in arguments:
        return {}
    own = {name: arguments[name]}
    usual = _numbers(agent, {})
    again = _numbers(agent, {})
    try:
        explicit = _numbers(agent, own)
    except InputError:  # the fault's row will say that the task does not take it
        return own
    repeatable = [key for key in usual if key in again and np.array_equal(usual[key], again[key])]
    return own if all(key in explicit and np.array_equal(usual[key], explicit[key]) for key in repeatable) else {}


def _numbers(agent: Agent, arguments: Mapping[str, Any]) -> dict[object, Any]:
    """Make the task with these arguments, and give the numbers that it holds and those of its first steps."""
    task = agent.card.task
    numbers: dict[object, Any] = {}
    changed = task.model_copy(update={"args": task.args | dict(arguments)})
    with randomness.kept_global_state(), envs.make(changed, agent.env_factory) as env:
        _, info = env.reset(seed=0)
        for depth, layer in enumerate(layers(env)):
            for name, value in vars(layer).items():
                if isinstance(value, Real | np.ndarray):
                    numbers[depth, name] = np.array(value)
        env.action_space.seed(0)
        for step in range(COMPARED_STEPS):
            observation, reward, terminated, truncated, info = env.step(envs.random_action(env, info))
            numbers[step] = np.append(observation, float(reward))
            if terminated or truncated:
                break
    return numbers
