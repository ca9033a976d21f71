"""The random generators that a task draws from: noticing draws, and replacing future ones."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from robench.envs.snapshots import layers
from robench.envs.wrappers import Env

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
DEPTH = 3  # how far into a task's attributes generators are looked for


def global_state() -> bytes:
    """The state of Python's, NumPy's and torch's global generators."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@contextmanager
def kept_global_state() -> Iterator[None]:
    """Put the global generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def generators(env: Env) -> list[Generator]:
    """Those among the attributes of the environment and its wrappers, or a few levels below."""
    found: dict[int, Generator] = {}
    seen: set[int] = set()

    def visit(thing: Any, depth: int) -> None:
        if isinstance(thing, Generator):
            found[id(thing)] = thing
        elif depth and id(thing) not in seen and not isinstance(thing, type | str | np.ndarray):
            seen.add(id(thing))
            if isinstance(thing, dict):
                parts = list(thing.values())
            else:
                parts = list(thing if isinstance(thing, list | tuple) else getattr(thing, "__dict__", {}).values())
            for part in parts[:200]:
                visit(part, depth - 1)

    for layer in reversed(list(layers(env))):
        visit(layer, DEPTH)
    return list(found.values())


def own_state(env: Env) -> bytes:
    """The state of the environment's own generators. It changes whenever the task draws from one."""
    return pickle.dumps([_state(generator) for generator in generators(env)])


def _state(generator: Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def reseed(env: Env, seed: int) -> None:
    """Give the environment's own generators another future."""
    for number, generator in enumerate(generators(env), start=seed):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        else:
            generator.seed(number % 2**32)


def reseed_globals(seed: int) -> None:
    """Give the global generators another future. Call it only within `kept_global_state`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
