"""The random generators that a task draws from: noticing draws, and replacing future ones."""

import logging
import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from robench.envs.snapshots import layers
from robench.envs.wrappers import Env

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
MOST_OBJECTS = 20_000  # among which a task's generators are looked for
_WITHOUT_GENERATORS = (type, ModuleType, logging.Logger, str, bytes, int, float, np.generic, np.ndarray, torch.Tensor)


def global_state() -> object:
    """The state of Python's, NumPy's and torch's global generators, to compare. It is quick enough for every step."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().numpy().tobytes()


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
    """All that can be reached from the attributes of the environment and its wrappers, the nearest first."""
    found, seen, waiting = list[Generator](), set[int](), deque[Any](reversed(list(layers(env))))
    while waiting and len(seen) < MOST_OBJECTS:
        if id(thing := waiting.popleft()) not in seen:
            seen.add(id(thing))
            if isinstance(thing, Generator):
                found.append(thing)
            else:
                waiting += (part for part in _parts(thing) if not isinstance(part, _WITHOUT_GENERATORS))
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]  # it has no state


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, dict):
        return islice(thing.values(), MOST_OBJECTS)
    if isinstance(thing, list | tuple | deque):
        return islice(thing, MOST_OBJECTS)
    if isinstance(thing, MethodType | BuiltinMethodType):
        return [thing.__self__]
    return getattr(thing, "__dict__", {}).values()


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
