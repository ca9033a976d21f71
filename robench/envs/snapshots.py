"""Saving a running environment, and putting it or a twin back into that state.

A snapshot is bytes, so two that are equal stand for the same future. It never leaves the process that made it.
"""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from robench.envs.factory import EnvFactory
from robench.envs.masks import random_action
from robench.envs.wrappers import Env
from robench.errors import describe

CHECKED_STEPS = 40
_FIXED = (gym.Env, gym.envs.registration.EnvSpec)
# Any other space is saved, since a task may draw from its generator.
_FIXED_NAMES = ("action_space", "observation_space", "cached_spec", "saved_kwargs", "func")
_MUJOCO_PARTS = ("model", "data", "mujoco_renderer")
_BODY_POSITIONS = ("xpos", "xipos")  # rewards read them before a step, and the integrator's state lacks them


def layers(env: Env) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def _changing(layer: Any) -> list[str]:
    """The attributes that a step may change. A class can name them in `snapshot_attributes`."""
    if (names := getattr(type(layer), "snapshot_attributes", None)) is not None:
        return list(names)
    if hasattr(layer, "ale") and not isinstance(layer, gym.Wrapper):
        return []
    native = _MUJOCO_PARTS if is_mujoco(layer) else ()
    return [
        name
        for name, value in vars(layer).items()
        if not (isinstance(value, _FIXED) or name in native or name.removeprefix("_") in _FIXED_NAMES)
    ]


def is_mujoco(layer: Any) -> bool:
    return type(vars(layer).get("data")).__name__ == "MjData" and not isinstance(layer, gym.Wrapper)


class _Stream(NamedTuple):
    """The state of a random generator, which is many times quicker to store than the generator."""

    state: Any


def _light(value: Any) -> Any:
    usual = type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64
    return _Stream(value.bit_generator.state) if usual else value


def save(env: Env) -> bytes:
    core: Any = env.unwrapped
    native: Any = None
    if is_mujoco(core):
        import mujoco

        kind = mujoco.mjtState.mjSTATE_INTEGRATION
        mujoco.mj_getState(core.model, core.data, state := np.empty(mujoco.mj_stateSize(core.model, kind)), kind)
        native = state, [getattr(core.data, name) for name in _BODY_POSITIONS]
    elif hasattr(core, "ale"):
        native = core.ale.cloneState()
    attributes = [{name: _light(getattr(layer, name)) for name in _changing(layer)} for layer in layers(env)]
    return pickle.dumps((native, attributes))


def restore(env: Env, snapshot: bytes) -> None:
    """`env` must have been reset once. An Atari screen is only redrawn by the next step."""
    native, attributes = pickle.loads(snapshot)
    core: Any = env.unwrapped
    if is_mujoco(core):
        import mujoco

        mujoco.mj_setState(core.model, core.data, native[0], mujoco.mjtState.mjSTATE_INTEGRATION)
        for name, positions in zip(_BODY_POSITIONS, native[1], strict=True):
            getattr(core.data, name)[:] = positions
    elif native is not None:
        core.ale.restoreState(native)
    for layer, saved in zip(layers(env), attributes, strict=True):
        for name in set(_changing(layer)) - saved.keys():
            delattr(layer, name)
        for name, value in saved.items():
            if isinstance(value, _Stream):
                generator = vars(layer).get(name) or np.random.default_rng()
                generator.bit_generator.state, value = value.state, generator
            vars(layer)[name] = value


def steps_left(env: Env) -> float:
    """How many more steps the time limit allows, or infinity."""
    limits = (layer for layer in layers(env) if {"_max_episode_steps", "_elapsed_steps"} <= vars(layer).keys())
    return min((limit._max_episode_steps - (limit._elapsed_steps or 0) for limit in limits), default=np.inf)


def why_not_restorable(make_env: EnvFactory) -> str | None:
    """Why the task cannot be branched, if it cannot: a twin must repeat its steps from a snapshot, bit for bit."""
    with make_env() as env, make_env() as twin:
        core: Any = env.unwrapped
        if hasattr(core, "ale") and (
            core.ale.getFloat("repeat_action_probability") or type(core._frameskip) is not int
        ):
            return "the game has sticky actions or random frame skips, which a snapshot does not hold"
        info, other = env.reset(seed=0)[1], twin.reset(seed=1)[1]
        env.action_space.seed(0), twin.action_space.seed(1)
        try:
            snapshot = save(env)
            for _ in range(CHECKED_STEPS):
                if any(twin.step(random_action(twin, other))[2:4]):  # whatever it remembers must not matter
                    twin.reset(seed=1)
                ours: Any = env.step(action := random_action(env, info))
                restore(twin, snapshot)
                theirs: Any = twin.step(action)
                if not all(map(np.array_equal, *([*step[:4], step[4].get("action_mask")] for step in (ours, theirs)))):
                    return "the task does not repeat its steps from a snapshot of its attributes"
                ended = any(theirs[2:4])
                info, other = (env.reset()[1], twin.reset()[1]) if ended else (ours[4], theirs[4])
                snapshot = save(env if ended else twin)  # the twin goes on from its own, as a search does
        except Exception as error:
            return f"the task's state cannot be saved ({describe(error):.100})"
    return None
