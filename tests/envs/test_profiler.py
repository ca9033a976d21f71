"""MuJoCo's profiler is off during robench's work, and only then."""

import gymnasium as gym
import mujoco
import numpy as np

from robench.envs import profiler


def play(env):
    """Give the last state of a short episode, and the seconds that the profiler has counted."""
    env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (50, 3)):
        observation, *_ = env.step(action)
    return observation, env.unwrapped.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration


def test_a_simulation_is_the_same_without_the_profiler_which_then_comes_back():
    with gym.make("Hopper-v5") as env:
        with profiler.switched_off():
            unprofiled, uncounted = play(env)
        profiled, counted = play(env)
    assert np.array_equal(unprofiled, profiled)
    assert uncounted == 0 < counted
