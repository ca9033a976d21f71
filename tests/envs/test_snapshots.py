import gymnasium as gym
import numpy as np
import pytest

from robench import envs
from robench.envs import snapshots
from robench.specs.task import Atari, Task
from tests.support import Track

TASKS = [
    *(Task(env=name) for name in ("CartPole-v1", "Acrobot-v1", "Hopper-v5", "Reacher-v5", "Ant-v5", "Ant-v4")),
    Task(env="PongNoFrameskip-v4", atari=Atari()),
]


@pytest.mark.parametrize("task", TASKS, ids=str)
def test_a_twin_repeats_100_steps_bit_for_bit(task):
    env, twin = envs.make(task), envs.make(task)
    env.reset(seed=0), twin.reset(seed=1), env.action_space.seed(0)
    for _ in range(5):
        env.step(env.action_space.sample())
    snapshots.restore(twin, snapshots.save(env))
    assert snapshots.steps_left(twin) == snapshots.steps_left(env)
    for _ in range(100):
        action = env.action_space.sample()
        ours, theirs = env.step(action), twin.step(action)
        assert np.array_equal(ours[0], theirs[0]) and ours[1:4] == theirs[1:4]
        if any(ours[2:4]):
            break


class Windy(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation + np.random.random(), *rest


class Shared(Track):
    """A helper holds the task's own generator, and a snapshot would give it a copy."""

    def reset(self, **options):
        result = super().reset(**options)
        self.helper = [self.np_random]
        return result

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.helper[0].random(), *rest


def test_a_task_that_does_not_repeat_is_named():
    assert snapshots.why_not_restorable(lambda: gym.make("CartPole-v1")) is None
    assert "does not repeat" in snapshots.why_not_restorable(lambda: Windy(gym.make("CartPole-v1")))
    assert "does not repeat" in snapshots.why_not_restorable(Shared)
    sticky = Task(env="ALE/Pong-v5", args={"frameskip": 1}, atari=Atari())
    assert "sticky" in snapshots.why_not_restorable(lambda: envs.make(sticky))


class Slippery(Track):
    def reset(self, **options):
        self.slips = gym.spaces.Discrete(1000, seed=0)
        return super().reset(**options)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.slips.sample(), *rest


def test_a_space_that_the_task_draws_from_is_saved():
    assert snapshots.why_not_restorable(Slippery) is None
