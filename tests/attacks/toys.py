"""Toy tasks whose optimal adversary is known exactly."""

import random
import threading
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

from tests.support import linear

GAINS = np.array([-1.0, -0.4])


class Spring(gym.Env):
    """A linear system with a linear reward. The worst push changes its sign in time, so a greedy attack misses it."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-50, 50, (1,))
    A, B, REWARD, STEPS = np.array([[1, 0.8], [0, 1]]), np.array([0.0, 0.5]), np.array([1.0, 0.0]), 12

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-0.5, 0.5, 2), 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state, self.time = self.A @ self.state + self.B * float(action[0]), self.time + 1
        weight = 1 if self.time < self.STEPS else 8
        return (
            self.state.astype(np.float32),
            weight * float(self.REWARD @ self.state),
            False,
            self.time == self.STEPS,
            {},
        )

    @classmethod
    def harm(cls, eps, norm):
        """What the optimal adversary takes from the clean return of `spring_policy`, by the adjoint equation."""
        closed, adjoint, total = cls.A + np.outer(cls.B, GAINS), 8 * cls.REWARD, 0
        for _ in range(cls.STEPS):
            total += abs(adjoint @ cls.B)
            adjoint = cls.REWARD + closed.T @ adjoint
        return total * eps * np.linalg.norm(GAINS, 1 if norm == "linf" else 2)


def spring_policy():
    return linear(*GAINS)


def opaque_spring_policy():
    module = spring_policy()
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    return module


def rough_spring_policy():
    """Its outputs are `spring_policy`'s, and its gradient is that of a ripple on the inputs."""

    def ripple(_, inputs):
        wave = 1e-4 * (60_000 * inputs[0]).sin()
        return inputs[0] + (wave - wave.detach())

    module = spring_policy()
    module.register_forward_pre_hook(ripple)
    return module


class LockedSpring(Spring):
    """Cannot be pickled or copied, so it is restored by replaying."""

    def __init__(self):
        self.lock = threading.Lock()


class HiddenSpring(Spring):
    """Keeps its state in a closure, which a copy shares with its original."""

    def __init__(self):
        box = {}
        self.read, self.write = lambda: box["state"], lambda state: box.update(state=state)

    state = property(lambda self: self.read(), lambda self, state: self.write(state))


class Ledge(gym.Env):
    """Pays 1 a step until the position leaves ±1. With the policy `-x/10`, the attacker adds eps/10 to it a step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-5, 5, (1,))
    STEPS = 100

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-0.3, 0.3), 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x, self.time = self.x + float(action[0]), self.time + 1
        return np.float32([self.x]), 1.0, abs(self.x) > 1, self.time == self.STEPS, {}

    @classmethod
    def earliest_fall(cls, seed, eps):
        x = abs(float(cls().reset(seed=seed)[0][0]))
        return next((step for step in range(1, cls.STEPS) if eps + (x - eps) * 0.9**step > 1), cls.STEPS)


def ledge_policy():
    return linear(-0.1)


class Coin(gym.Env):
    """Pays the action times a coin that is tossed afterwards, less `tilt` times the action."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    STEPS = 20

    def __init__(self, tilt=0.0, first_toss=0):
        self.tilt, self.first_toss = tilt, first_toss

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def toss(self):
        return 2 * int(self.np_random.integers(2)) - 1

    def step(self, action):
        self.time += 1
        coin = self.toss() if self.time > self.first_toss else 0
        return np.zeros(1, np.float32), float(action[0]) * (coin - self.tilt), False, self.time == self.STEPS, {}


class GlobalCoin(Coin):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)

    def toss(self):
        return random.choice([-1, 1])


class LateCoin(Coin):
    """Tosses only after any short probe has ended."""

    STEPS = 90

    def __init__(self):
        super().__init__(first_toss=70)


class Unseeded(Coin):
    def toss(self):
        return random.SystemRandom().uniform(-1, 1)


def coin_policy():
    return linear(1)


class DeepCoin(Coin):
    """Its generator lies far down among its attributes."""

    def reset(self, *, seed=None, options=None):
        self.world = SimpleNamespace(teams={"a": [SimpleNamespace(draw=np.random.default_rng(seed).choice)]})
        return super().reset(seed=seed)

    def toss(self):
        return self.world.teams["a"][0].draw([-1, 1])


class LateGlobalCoin(LateCoin, GlobalCoin):
    pass


class Slope(gym.Env):
    """Never ends early, and pays 1 less the action."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    STEPS = 300

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), 1 - float(action[0]), False, self.time == self.STEPS, {}


class Swing(gym.Env):
    """A damped swing that pays 1 a step. Only pushes that keep time with it take it far."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-5, 5, (1,))
    STEPS, PERIOD, DAMPING = 60, 14, 0.97

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = complex(*self.np_random.uniform(-0.01, 0.01, 2)), 0
        return self._observe(), {}

    def _observe(self):
        return np.float32([self.state.real, self.state.imag, 0])

    def step(self, action):
        self.state = self.DAMPING * np.exp(2j * np.pi / self.PERIOD) * self.state + float(action[0])
        self.time += 1
        return self._observe(), 1.0, False, self.time == self.STEPS, {}

    @classmethod
    def reach(cls, eps, steps):
        """How far the best pushes get it in so many steps, if the policy passes on its last input."""
        lags = np.arange(steps)
        return eps * np.sum(cls.DAMPING**lags * np.abs(np.cos(2 * np.pi * lags / cls.PERIOD)))
