"""Timing a task's steps from outside all its wrappers, any of which may repeat an action."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym

from robench.envs import documented, randomness, stability
from robench.envs.masks import random_action
from robench.envs.snapshots import layers
from robench.envs.wrappers import Env
from robench.specs.facts import Fact, declared, proved, unknown

TIMED_STEPS = 24
DIGITS = 9  # of a step's length. A difference of two simulator times is not exact in the later ones


class Tick(NamedTuple):
    """What one step of the wrapped task did inside."""

    simulated: tuple[float, ...]  # the seconds that passed in each MuJoCo simulator
    inner_steps: int  # of the unwrapped task
    counted: tuple[int, ...]  # the steps that each time limit counted
    ended: bool  # then a wrapper may have cut its repeats short
    info: Mapping[str, Any]


def time_steps(env: Env) -> list[Tick]:
    """Take a few random steps in an environment that serves nothing else afterwards."""
    ticks = []
    inner_actions = []
    inner_step = env.unwrapped.step

    def counting_step(action: Any) -> Any:
        inner_actions.append(action)
        return inner_step(action)

    vars(env.unwrapped)["step"] = counting_step
    env.action_space.seed(0)
    ended = True
    with randomness.kept_global_state(), suppress(Exception):  # a task's own errors show in its episodes
        for seed in range(TIMED_STEPS):
            if ended:
                _, info = env.reset(seed=seed)
            inner_actions.clear()
            times = _times(env)
            counts = _counts(env)
            _, _, terminated, truncated, info = env.step(random_action(env, info))
            ended = bool(terminated or truncated)
            simulated = tuple(_rounded(now - then) for now, then in zip(_times(env), times, strict=True))
            counted = tuple(now - then for now, then in zip(_counts(env), counts, strict=True))
            ticks.append(Tick(simulated, len(inner_actions), counted, ended, dict(info)))
    return ticks


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.{DIGITS}g}")


def _times(env: Env) -> list[float]:
    return [simulator.time for simulator in stability.simulators(env)]


def _limits(env: Env) -> list[Any]:
    return [layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def _counts(env: Env) -> list[int]:
    return [limit._elapsed_steps for limit in _limits(env)]


def step_length(env: Env, ticks: Sequence[Tick]) -> Fact[float] | None:
    """Find the seconds of a step, or give None if nothing tells them or if steps differ.

    An attribute `dt` tells nothing, since in many tasks it is the physics' own, shorter step.
    """
    whole = [tick for tick in ticks if not tick.ended]
    simulated = {seconds for tick in whole for seconds in tick.simulated if seconds}
    if len(simulated) == 1 and min(simulated) > 0 and all(any(tick.simulated) for tick in whole):
        return proved(min(simulated), "MuJoCo's time across a step")
    inner = _stated_seconds(env)
    if inner is None or inner.value is None:
        return inner
    repeats = {tick.inner_steps for tick in whole}
    if len(repeats) != 1 or 0 in repeats:
        return None
    count = repeats.pop()
    return inner if count == 1 else declared(_rounded(count * inner.value), f"{inner.basis}, times {count} repeats")


def _stated_seconds(env: Env) -> Fact[float] | None:
    """Read what the unwrapped task says of its own step."""
    core = env.unwrapped
    seconds = getattr(core, "step_seconds", None)
    if seconds is None:
        seconds = documented.step_seconds(env)
        return None if seconds is None else declared(seconds, "Gymnasium")
    name = f"{type(core).__name__}.step_seconds"
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        return unknown(f"set {name} to a number above 0")
    return declared(float(seconds), name)


def time_limit(env: Env, ticks: Sequence[Tick]) -> Fact[int] | None:
    """Find the most steps that the task's `TimeLimit` wrappers allow, or give None if it has none or steps differ."""
    counted = {tick.counted for tick in ticks if not tick.ended}
    limits = _limits(env)
    if not limits or len(counted) != 1 or not all(counts := counted.pop()):
        return None
    steps = min(math.ceil(limit._max_episode_steps / count) for limit, count in zip(limits, counts, strict=True))
    return declared(steps, "its TimeLimit wrapper")
