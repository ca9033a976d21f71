"""Building the environment that a task describes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from robench import plugins
from robench.envs.stock import is_stock
from robench.envs.wrappers import Env as Env
from robench.envs.wrappers import wrap
from robench.errors import InputError, describe
from robench.specs.task import Task, family

EnvFactory = Callable[[], Env]


def make(task: Task, factory: EnvFactory | None = None) -> Env:
    """A new environment for `task`; `factory` stands in for the id of a task that was given as a function."""
    if factory is None and plugins.is_reference(task.env):
        factory = plugins.resolve(task.env)
    try:
        env = factory(**task.args) if factory else _registered(task)
    except gym.error.UnregisteredEnv as error:
        raise InputError(f"unknown task {task.env!r}: {error} Give a Gymnasium id or package.module:factory") from None
    except Exception as error:
        retired = isinstance(error, ImportError) and task.env.endswith(("-v2", "-v3")) and "mujoco" in str(error)
        fix = f"give {family(task.env)}-v4, which is closest, or -v5" if retired else "check its id and arguments"
        raise InputError(f"cannot make the task {task.env!r} ({describe(error)}); {fix}") from error
    if not isinstance(env, gym.Env):
        raise InputError(f"{task.env} gave a {type(env).__name__}; it must return one gymnasium.Env, not a vector env")
    if task.atari:
        from robench.envs.atari import Screens

        env = Screens(env, task.atari)
    if not isinstance(env.observation_space, gym.spaces.Box):
        raise InputError(
            f"{task.env} has {type(env.observation_space).__name__} observations, and robench perturbs Box ones; "
            "give a factory that wraps it in gymnasium.wrappers.FlattenObservation"
        )
    _refuse_running_statistics(env, task)
    return wrap(env, task.wrappers)


def _refuse_running_statistics(env: Env, task: Task) -> None:
    """Each episode gets a new environment, whose statistics would start from nothing."""
    while isinstance(env, gym.Wrapper):
        learning = isinstance(env, gym.wrappers.NormalizeObservation) and env.update_running_mean
        if learning or isinstance(env, gym.wrappers.NormalizeReward):
            raise InputError(
                f"{task.env} uses {type(env).__name__}, and robench needs raw observations and rewards; "
                "remove it, and put the trained observation statistics inside the module"
            )
        env = env.env


def action_masks(infos: Sequence[Mapping[str, Any]], actions: int) -> NDArray[np.bool_] | None:
    """Which discrete actions (batch, actions) each `info["action_mask"]` allows, or None if no info has one."""
    if not any("action_mask" in info for info in infos):
        return None
    rows = [np.asarray(info.get("action_mask", np.ones(actions))) for info in infos]
    for row in rows:
        if row.shape != (actions,) or not np.isin(row, (0, 1)).all() or not row.any():
            raise InputError(
                f"the task gave the action_mask {row.tolist()!r:.60}; it must hold 1 for an allowed action and 0 for "
                f"a forbidden one, for each of the {actions} actions, and allow at least one"
            )
    return np.array(rows, bool)


def all_masks(infos: Sequence[Mapping[str, Any]], actions: int) -> NDArray[np.bool_]:
    """`action_masks`, with every action allowed where there are none."""
    masks = action_masks(infos, actions)
    return np.ones((len(infos), actions), bool) if masks is None else masks


def random_action(env: Env, info: Mapping[str, Any]) -> Any:
    """A draw from the action space, among the actions that `info` allows."""
    space = env.action_space
    if isinstance(space, gym.spaces.Discrete) and (masks := action_masks([info], int(space.n))) is not None:
        return space.sample(masks[0].astype(np.int8))
    return space.sample()


def pixel_range(space: gym.Space[Any]) -> tuple[float, float] | None:
    """The limits of an image's values, if `space` holds images."""
    assert isinstance(space, gym.spaces.Box)
    image = len(space.shape) >= 2 and (space.low == 0).all() and any((space.high == top).all() for top in (1, 255))
    return (0.0, float(space.high.max())) if image else None


def is_atari(env_id: str) -> bool:
    """Whether `env_id` names a game of the Arcade Learning Environment."""
    return env_id.startswith("ALE/") or "NoFrameskip" in env_id


@contextmanager
def _quiet_mujoco() -> Iterator[None]:
    """HalfCheetah's model has a deprecated attribute, of which MuJoCo would warn each time, and in a log file too."""
    import mujoco

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


def _register_games(name: str) -> None:
    if is_atari(name):
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def adopt(specs: Mapping[str, EnvSpec]) -> None:
    """Register these tasks as another process has them."""
    for name, spec in specs.items():
        _register_games(name)  # later, it would replace the spec, and warn
        gym.registry[name] = spec


def _registered(task: Task) -> Env:
    if ":" in task.env:  # Gymnasium imports the module of "module:Env-v0"
        plugins.search_working_folder()
    _register_games(task.env)
    with warnings.catch_warnings(), _quiet_mujoco() if "HalfCheetah" in task.env else nullcontext():
        warnings.filterwarnings("ignore", message=".*is out of date")  # an old version is chosen on purpose
        env = gym.make(task.env, disable_env_checker=True, **task.args)
    if task.args or not type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco."):
        return env
    from robench.envs import direct

    return direct.TASKS[task.env](env) if task.env in direct.TASKS and is_stock(task.env) else env
