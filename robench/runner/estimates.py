"""How long jobs will take, from their expected steps. Only the display of the time left depends on it."""

import time
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from robench.envs import EnvFactory, random_action
from robench.envs.steppers import open_stepper

TIMED_STEPS = 30
USUAL_LENGTH, SURVIVED = 1000, 0.75  # of an episode without a time limit, and the share of the limit that one lasts
ATTACK_SECONDS, SECONDS_PER_INPUT = 8e-5, 3e-7  # that an attack adds to each step


class Speed(NamedTuple):
    step: float  # seconds for one step of the simulator
    attacked_step: float
    length: float  # of a typical episode


def speed_of(make_env: EnvFactory, inputs: int) -> Speed:
    seconds, limit = 1e-4, np.inf
    # A task that fails here fails in its episodes too, which report the cause.
    with suppress(Exception), make_env() as env, closing(open_stepper(make_env)) as stepper:
        env.action_space.seed(0)
        step, times = stepper.reset([0], [0]), list[float]()
        limit = stepper.steps_left(0)
        while len(times) < TIMED_STEPS and not step.ended[0]:
            action, began = np.array([random_action(env, step.infos[0])]), time.perf_counter()
            step = stepper.step([0], action)
            times.append(time.perf_counter() - began)
        seconds = float(np.median(times))
    length = SURVIVED * limit if np.isfinite(limit) else USUAL_LENGTH
    return Speed(seconds, seconds + ATTACK_SECONDS + SECONDS_PER_INPUT * inputs, length)
