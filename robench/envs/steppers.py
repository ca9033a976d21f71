"""Choosing a task's stepper."""

from robench.envs import mujoco_rules
from robench.envs.builtin import is_builtin
from robench.envs.factory import EnvFactory, TaskFactory
from robench.envs.gym_stepper import Copying, GymStepper
from robench.envs.stepper import Stepper
from robench.specs.task import Task


def open_stepper(make_env: EnvFactory, copying: Copying = Copying.SNAPSHOT) -> Stepper:
    """The fast path for one of Gymnasium's own MuJoCo tasks without wrappers, and the general one for any other."""
    if isinstance(make_env, TaskFactory) and make_env.function is None and make_env.only_model_changes:
        for name, args, rules in mujoco_rules.TASKS:
            if make_env.task == Task(env=name, args=args) and is_builtin(name):
                from robench.envs.fast_mujoco import FastMujoco  # other tasks need not import MuJoCo

                return FastMujoco(make_env, rules)
    return GymStepper(make_env, copying)
