"""Comparing a task with the environment that a loaded model holds. That one is copied, and never played itself."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from robench import envs
from robench.envs import model_files, randomness
from robench.envs.snapshots import is_mujoco, layers, steps_left
from robench.errors import describe
from robench.policies import Policy
from robench.specs.task import Task

LONGEST_EPISODE = 1000  # steps that are compared; the time limits are compared as numbers
# They keep records, change the score only for training, or stretch actions, which robench has the policy do.
_LEFT_OUT = {
    "Monitor", "RecordEpisodeStatistics", "RecordVideo", "PassiveEnvChecker", "EpisodicLifeEnv", "ClipRewardEnv",
    "NormalizeReward", "RescaleAction",
}  # fmt: skip
_INSIDE_THE_ENV = ("time_feature", "sb3_atari")  # a model gets robench's other wrappers from its vector env


class NotCopyableError(Exception):
    """The environment holds something, such as a connection, that a copy would have to share."""


def copy_of(env: envs.Env) -> envs.Env:
    """Copy an environment as it is now. A plain deep copy of many is built anew, and loses every later change."""
    core, *wrappers = reversed(list(layers(env)))
    twin: envs.Env = copy.copy(core)
    copies: dict[int, Any] = {id(core): twin}
    _copy_attributes(core, twin, copies)
    twin.render_mode = None
    for wrapper in wrappers:
        if type(wrapper).__name__ not in _LEFT_OUT:
            twin = copy.copy(wrapper)
            copies[id(wrapper)] = twin
            _copy_attributes(wrapper, twin, copies)
        copies[id(wrapper)] = twin
    return twin


def _copy_attributes(original: object, twin: object, copies: dict[int, Any]) -> None:
    for name, value in vars(original).items():
        known = set(copies)
        try:
            vars(twin)[name] = copy.deepcopy(value, copies)
        except Exception as error:
            if vars(twin).get(name) is value:  # or else the twin has built its own, such as an emulator
                raise NotCopyableError(f"its {name}: {describe(error)}") from error
            for half_built in copies.keys() - known:
                del copies[half_built]


def difference(own: envs.Env, task: Task, factory: envs.EnvFactory | None, policy: Policy) -> str | None:
    """Say how `task` differs from `own`, if it does, over an episode of the policy and one of random actions."""
    twin = copy_of(own)
    try:
        return _difference_from(twin, task, factory, policy)
    except Exception as error:  # the user's code can raise anything
        return f"playing the two fails ({describe(error):.160})"


def _difference_from(twin: envs.Env, task: Task, factory: envs.EnvFactory | None, policy: Policy) -> str | None:
    wrappers = [wrapper.model_copy(update={"ignores_lives": True}) for wrapper in task.wrappers]
    outer = [wrapper for wrapper in wrappers if wrapper.kind not in _INSIDE_THE_ENV]
    with (
        randomness.kept_global_state(),
        envs.make(Task(env=task.env, wrappers=tuple(outer)), lambda: twin) as theirs,
        envs.make(task.model_copy(update={"wrappers": tuple(wrappers)}), factory) as ours,
    ):
        found = None if ours.action_space == theirs.action_space else "its actions differ"
        at_first = _numbers(ours)
        for seed, actor in enumerate((policy, None)):
            found = found or _difference_in_episode(ours, theirs, actor, seed)
        found = found or _difference_in_settings(ours, theirs, at_first)
    return found


def _difference_in_episode(ours: envs.Env, theirs: envs.Env, policy: Policy | None, seed: int) -> str | None:
    (seen, info), (their_seen, _) = _on_both(ours, theirs, lambda env: env.reset(seed=seed), seed)
    if steps_left(ours) != steps_left(theirs):
        return f"its time limit is {steps_left(ours):g} steps, against {steps_left(theirs):g}"
    ours.action_space.seed(seed)
    state = None
    for step in range(LONGEST_EPISODE):
        # A factory may stack the frames that the model's vector env stacks.
        if seen.shape == their_seen.shape and not _close(seen, their_seen):
            return f"its observations differ after {step} steps"
        if policy is None or "action_mask" in info or seen.shape != policy.observation_shape:
            action = envs.random_action(ours, info)
        else:
            action, state = policy.predict(seen, state)
        our_step, their_step = _on_both(ours, theirs, lambda env, action=action: env.step(copy.copy(action)), step)
        seen, reward, terminated, truncated, info = our_step
        their_seen, their_reward, *their_ends, _ = their_step
        if not _close(reward, their_reward):
            return f"its reward differs in step {step + 1}"
        if [terminated, truncated] != their_ends:
            return f"only one of them ends in step {step + 1}"
        if terminated or truncated:
            break
    return None


def _on_both(ours: envs.Env, theirs: envs.Env, call: Callable[..., Any], seed: int) -> list[Any]:
    """Call each with the same global generators, from which a task may draw."""
    results = []
    for env in (ours, theirs):
        randomness.reseed_globals(seed)
        results.append(call(env))
    return results


def _close(ours: Any, theirs: Any) -> bool:
    return np.array_equal(ours, theirs) or np.allclose(ours, theirs, rtol=1e-5, atol=1e-6, equal_nan=True)


def _numbers(env: envs.Env) -> dict[str, float]:
    return {name: value for name, value in vars(env.unwrapped).items() if isinstance(value, int | float)}


def _difference_in_settings(ours: envs.Env, theirs: envs.Env, at_first: dict[str, float]) -> str | None:
    """Compare the numbers that playing leaves alone, since two episodes may never reach a limit that was moved."""
    their_numbers = _numbers(theirs)
    for name, value in _numbers(ours).items():
        if value == at_first.get(name) and value != their_numbers.get(name, value):
            return f"its {name} is {value}, against {their_numbers[name]}"
    if is_mujoco(ours.unwrapped) and model_files.of_compiled(ours) != model_files.of_compiled(theirs):
        return "its MuJoCo model differs"
    return None
