"""Telling Gymnasium's own tasks from a user's registrations, which may use its classes and even its ids."""

import ast
from contextlib import suppress
from functools import cache
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


@cache
def _gymnasium_specs() -> dict[str, EnvSpec]:
    """Gymnasium's `register` calls, read from its source, since running them again would change the registry."""
    specs = {}
    for node in ast.walk(ast.parse(Path(gym.envs.__file__).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "register":
            with suppress(ValueError):  # retired tasks have a function as their entry point
                spec = EnvSpec(**{str(word.arg): ast.literal_eval(word.value) for word in node.keywords})
                specs[spec.id] = spec
    return specs


def is_builtin(env_id: str) -> bool:
    """Whether `env_id` is registered just as Gymnasium itself registers it."""
    return env_id in gym.registry and gym.registry[env_id] == _gymnasium_specs().get(env_id)
