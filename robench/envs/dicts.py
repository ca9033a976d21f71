"""Dict observations, which are flattened at the task's boundary so that nothing inside robench sees one."""

from typing import Any

import gymnasium as gym
import numpy as np

from robench.errors import InputError
from robench.specs.task import ObservationKey

Keys = tuple[ObservationKey, ...]


def _key(name: str, space: gym.Space[Any]) -> ObservationKey:
    if isinstance(space, gym.spaces.Box):
        return ObservationKey(name=name, shape=space.shape)
    if isinstance(space, gym.spaces.MultiBinary):
        return ObservationKey(name=name, shape=space.shape, binary=True)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        choices = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        return ObservationKey.of_choices(name, choices, space.start)
    raise InputError(
        f"the observation {name!r} is a {type(space).__name__}, and robench reads a Dict of Box and discrete parts; "
        "give a factory that flattens that part"
    )


class Flattened(gym.ObservationWrapper[Any, Any, Any]):
    """Joins the parts in the order of the space's keys. A discrete part becomes one-hot."""

    snapshot_attributes = ()

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, gym.spaces.Dict)
        self.keys = tuple(_key(name, space) for name, space in env.observation_space.items())
        self.observation_space = gym.spaces.flatten_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return np.asarray(gym.spaces.flatten(self.env.observation_space, observation))


def parts_of(env: gym.Env[Any, Any]) -> list[gym.Space[Any]]:
    """The spaces of the Dict that `env` flattens, in their order. Empty if its task gives one array."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, Flattened):
            assert isinstance(env.env.observation_space, gym.spaces.Dict)
            return list(env.env.observation_space.values())
        env = env.env
    return []


def observation_keys(env: gym.Env[Any, Any]) -> Keys | None:
    """The parts of the Dict that `env` flattens, or None if its task gives one array."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, Flattened):
            return env.keys
        env = env.env
    return None
