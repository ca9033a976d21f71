"""Telling Gymnasium's own tasks from a user's registrations, which may use its classes and even its ids."""

import runpy
from functools import cache

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


@cache
def _gymnasiums_own() -> dict[str, EnvSpec]:
    current = dict(gym.registry)
    gym.registry.clear()
    try:
        runpy.run_path(gym.envs.__file__)
        return dict(gym.registry)
    finally:
        gym.registry.clear()
        gym.registry.update(current)


def is_stock(env_id: str) -> bool:
    """Whether `env_id` is registered just as Gymnasium itself registers it."""
    return env_id in gym.registry and gym.registry[env_id] == _gymnasiums_own().get(env_id)
