"""Small tasks whose honest rewards a regression cannot follow, or follows too well."""

import gymnasium as gym
import numpy as np

STEPS = 20


def dense(shape):
    """A reward of the action alone."""
    return lambda place, action, last, rng: (shape(action, rng), False)


REWARDS = {  # each gives a step's reward, and whether the episode terminates
    "linear": dense(lambda action, rng: action),
    "clipped": dense(lambda action, rng: min(action, 0.5) - 0.1 * action),
    "kinked": dense(lambda action, rng: -abs(action - 0.5)),
    "cliff": dense(lambda action, rng: action if action < 0.9 else -10),
    "noisy": dense(lambda action, rng: action + rng.normal()),
    "heavy-tailed": dense(lambda action, rng: action + 0.3 * rng.standard_t(2)),
    "lottery": dense(lambda action, rng: float(rng.random() < 0.2 + 0.1 * action)),
    "goal": lambda place, action, last, rng: (10 * (place > 1.2) + 0.01 * (1 - action**2), place > 1.2),
    "crash": lambda place, action, last, rng: (action - 100 * (place > 1.2), place > 1.2),
    "zone": lambda place, action, last, rng: (5 * (0.8 < place < 1) - 0.01 * action**2, False),
    "final score": lambda place, action, last, rng: (-10 * abs(place - 1) * last - 0.01 * action**2, False),
}


class Line(gym.Env):
    """A walk along a line. The observation is the place, the time and some noise."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reward):
        self.reward = REWARDS[reward]

    def observation(self):
        return np.float32([self.place, self.time / STEPS, *self.np_random.normal(size=2)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.1, 0.1)
        self.time = 0
        return self.observation(), {}

    def step(self, action):
        self.place += 0.2 * float(action[0])
        self.time += 1
        last = self.time == STEPS
        reward, terminated = self.reward(self.place, float(action[0]), last, self.np_random)
        return self.observation(), reward, bool(terminated), last, {}
