import gymnasium as gym
import numpy as np
import pytest

from robench import envs
from robench.envs.direct import TASKS, Direct, Planar
from robench.specs.task import Task


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", TASKS)
def test_steps_equal_gymnasiums_to_the_last_bit(name):
    ours, theirs = envs.make(Task(env=name)), gym.make(name)
    assert isinstance(ours, Direct)
    rng = np.random.default_rng(0)
    for seed in range(0, 12, 3 if name == "Ant-v5" else 1):
        assert np.array_equal(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])
        ended = False
        while not ended:
            action = (rng.uniform(-1, 1, ours.action_space.shape) * seed / 8).astype(np.float32)
            got, expected = ours.step(action), theirs.step(action)
            assert np.array_equal(got[0], expected[0])
            assert got[1:4] == expected[1:4]
            ended = got[2] or got[3]


def test_time_limit_truncates():
    env = Planar(gym.make("Hopper-v5", max_episode_steps=3))
    for _ in range(2):
        env.reset(seed=0)
        assert [env.step(np.zeros(3, np.float32))[3] for _ in range(3)] == [False, False, True]


def test_a_task_with_arguments_is_left_to_gymnasium():
    assert not isinstance(envs.make(Task(env="Hopper-v5", args={"healthy_reward": 2.0})), Direct)
