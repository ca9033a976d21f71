from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from robench.envs import TaskFactory, snapshots
from robench.envs.fast_mujoco import FastMujoco
from robench.envs.gym_stepper import GymStepper
from robench.envs.mujoco_rules import TASKS
from robench.envs.steppers import open_stepper
from robench.specs.task import Task


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(("name", "args"), [task[:2] for task in TASKS])
def test_steps_equal_gymnasiums_to_the_last_bit(name, args):
    ours, rng = open_stepper(TaskFactory(Task(env=name, args=args))), np.random.default_rng(0)
    assert isinstance(ours, FastMujoco)
    seeds = [0, 3, 9] if name.startswith(("Ant", "Half", "Swim")) else list(range(12))
    theirs, rows = [gym.make(name, **args) for _ in seeds], list(range(len(seeds)))
    expected = [env.reset(seed=seed)[0] for env, seed in zip(theirs, seeds, strict=True)]
    assert np.array_equal(ours.reset(rows, seeds).observations, expected)
    while rows:
        sizes = np.array(seeds)[rows, None] / 8
        actions = (sizes * rng.uniform(-1, 1, (len(rows), *theirs[0].action_space.shape))).astype(np.float32)
        got = ours.step(rows, actions)
        expected = zip(*(theirs[row].step(action)[:4] for row, action in zip(rows, actions, strict=True)), strict=True)
        assert all(map(np.array_equal, got[:4], expected))
        rows = np.array(rows)[~got.ended].tolist()


@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5", "Reacher-v5", "Pendulum-v1"])
def test_a_fork_and_a_snapshot_go_on_exactly_as_their_source(name):
    make_env, rng = TaskFactory(Task(env=name)), np.random.default_rng(0)
    with closing(open_stepper(make_env)) as stepper, make_env() as plain:
        actions = rng.uniform(-0.1, 0.1, (12, 1, *plain.action_space.shape)).astype(np.float32)
        stepper.reset([0], [5]), plain.reset(seed=0)
        for action in actions[:6]:
            stepper.step([0], action)
        stepper.fork([0], [2])
        stepper.restore(1, stepper.snapshot(0))
        snapshots.restore(plain, stepper.snapshot(0))
        for action in actions[6:]:
            step, (observation, reward, *_) = stepper.step([0, 1, 2], action.repeat(3, 0)), plain.step(action[0])
            assert (step.observations == observation).all() and (step.rewards == reward).all()
        assert stepper.steps_left(2) == stepper.steps_left(1) == plain.spec.max_episode_steps - 12


def test_a_task_with_other_arguments_or_another_registration_is_left_to_gymnasium(monkeypatch):
    assert isinstance(open_stepper(TaskFactory(Task(env="Hopper-v5", args={"healthy_reward": 2.0}))), GymStepper)
    monkeypatch.setattr(gym.registry["Hopper-v5"], "max_episode_steps", 3)
    assert isinstance(open_stepper(TaskFactory(Task(env="Hopper-v5"))), GymStepper)
