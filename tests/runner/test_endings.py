"""How an episode ends: in success, in failure, in a way that nothing tells, or in a simulation that diverged."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import robench
from robench.envs import TaskFactory
from robench.envs.gym_stepper import GymStepper
from robench.envs.steppers import open_stepper
from robench.specs.task import Task
from robench.storage.falls import Judge
from robench.storage.tracks import Outcome
from tests.support import linear

CAPPED, CRASH, GOAL = Outcome(10, 100, True), Outcome(-5, 7, False), Outcome(50, 7, False)


@pytest.mark.parametrize(
    ("termination", "clean", "episode", "failed"),
    [
        ("failure", GOAL, GOAL, True),
        ("failure", CRASH, CAPPED, False),
        ("success", GOAL, CRASH, False),
        ("success", GOAL, CAPPED, True),
        (None, CAPPED, CRASH, True),
        (None, CAPPED, CAPPED, False),
        (None, CAPPED, GOAL, None),
        (None, GOAL, CRASH, None),
        (None, GOAL, CAPPED, None),
        (None, GOAL._replace(success=True), CRASH, True),
        (None, CAPPED._replace(success=True), CAPPED._replace(success=False), True),
        (None, CAPPED._replace(success=False), CRASH._replace(success=True), False),
    ],
)
def test_a_failure_is_told_only_where_something_shows_it(termination, clean, episode, failed):
    assert Judge.of(termination, [clean], [clean, episode]).failed(episode) is failed


class Dock(gym.Env):
    """One step, which succeeds if the action is within 0.05 of the first input."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-2, 2, (1,))

    def __init__(self, key):
        self.key = key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.5, 0.5, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        miss = abs(float(action[0] - self.state[0]))
        return self.state, -miss, True, False, {self.key: np.float32(miss < 0.05)}


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_success_is_read_from_the_info_and_stored(key, no_plots):
    options = {"attack": "weak_motors", "eps": 1, "env_args": {"key": key}, "jobs": 1, "out": "run"}
    robench.run("mujoco-faults", agent=linear(1, 0), env=f"{__name__}:Dock", **options)
    episodes = robench.report("run").episodes
    assert episodes.success.tolist() == (episodes["return"] > -0.05).tolist()
    assert set(episodes.success) == {True, False}


@pytest.mark.parametrize("opened", [open_stepper, GymStepper])
def test_only_the_row_that_diverged_is_unstable(opened):
    with closing(opened(TaskFactory(Task(env="HalfCheetah-v5")))) as stepper:
        stepper.reset([0, 1, 2], [0, 1, 2])
        stepper.kick(1, np.full(9, 1e12))
        step = stepper.step([0, 1, 2], np.zeros((3, 6), np.float32))
        assert step.unstable.tolist() == step.terminated.tolist() == [False, True, False]
        assert not stepper.step([0, 2], np.zeros((2, 6), np.float32)).unstable.any()


def test_a_simulation_that_diverged_gets_no_return(no_plots):
    agent = linear(*[0] * 8)
    agent[0].weight.data = agent[0].weight.data.repeat(2, 1)
    agent[0].bias.data = agent[0].bias.data.new_tensor([1, -1])
    agent[0].out_features = 2
    options = {"env_args": {"max_episode_steps": 100}, "episodes": 2, "jobs": 1, "out": "run"}
    with pytest.raises(robench.RunError, match="unstable"):
        robench.run("mujoco-faults", agent=agent, env="Swimmer-v5", attack="mass", eps=32, **options)
    assert "mass" not in Path("run/episodes.csv").read_text()
