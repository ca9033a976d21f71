"""Telling apart two tasks of one name, such as a user's factory before and after an edit."""

from typing import NamedTuple

import numpy as np

from robench import envs, plugins
from robench.envs import snapshots
from robench.envs.builtin import is_builtin
from robench.progress import warn
from robench.specs.task import Task
from robench.storage import code_fingerprint, files

SAMPLE_STEPS = 20


class Behaviour(NamedTuple):
    """Both are empty for a task of Gymnasium's own, which a package version pins."""

    key: str  # for the task's code and behaviour
    sample: tuple[float, ...]  # what a few seeded steps of it give


def _sample(env: envs.Env) -> tuple[float, ...]:
    observation, info = env.reset(seed=0)
    limit = snapshots.steps_left(env)
    seen = [limit if np.isfinite(limit) else 0, np.abs(observation).sum(dtype=float)]
    env.action_space.seed(0)
    for _ in range(SAMPLE_STEPS):
        observation, reward, terminated, truncated, info = env.step(envs.random_action(env, info))
        seen += [np.abs(observation).sum(dtype=float), reward]
        if terminated or truncated:
            break
    return tuple(np.nan_to_num(np.array(seen, float)).tolist())


def behaviour(task: Task, factory: envs.EnvFactory | None = None) -> Behaviour:
    task = task.model_copy(update={"wrappers": tuple(w for w in task.wrappers if w.kind == "action_masks")})
    factory = factory or (plugins.resolve(task.env) if plugins.is_reference(task.env) else None)
    if factory is None and not task.args and (is_builtin(task.env) or envs.is_atari(task.env)):
        return Behaviour("", ())
    with envs.make(task, factory) as env, envs.make(task, factory) as twin:
        kind, spec = type(env.unwrapped), env.unwrapped.spec
        wrappers = list(map(type, snapshots.layers(env)))
        sample, again = _sample(env), _sample(twin)
    code = code_fingerprint.of_code(kind, getattr(factory, "func", factory), *wrappers)
    if factory:
        code += code_fingerprint.of_bound(factory)
    elif spec and not is_builtin(task.env):
        code += code_fingerprint.of_values(spec.kwargs)
    key = files.digest(sample, code)
    if sample != again:
        warn(f"{task.env} does not repeat under reset(seed=...), so runs on it can neither be repeated nor resumed")
    return Behaviour(key, sample if sample == again else ())
