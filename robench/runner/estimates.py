"""How long jobs will take, from their expected steps. Only the display of the time left depends on it."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import torch

from robench.ascent import gradient_of
from robench.attacks import Attack, GradientAttack
from robench.envs import random_action
from robench.envs.steppers import open_stepper
from robench.policies import DiscretePolicy, Policy
from robench.rollout.recording import LARGE_OBSERVATIONS
from robench.specs.suite import Budget
from robench.zoo import Agent

TIMED_STEPS, TIMED_ROWS = 30, 5
USUAL_LENGTH, SURVIVED = 1000, 0.75  # of an episode without a time limit, and the share of the limit that one lasts
GAME_LENGTH = 1600  # of an Atari game, between a lost one and a whole one
ATTACK_SECONDS, SECONDS_PER_INPUT = 8e-5, 3e-7  # that an attack adds to each step of a small input
COPY_SECONDS = 4e-4  # to restore and to save a simulator
# What these cost, in gradients of the policy: the search in one state, and bounds on one state.
SEARCH_GRADIENTS, BOUND_GRADIENTS = 3, 5
# The shares of their budgets that a search over actions and a certified return take, as a mean over a suite's cells.
# Most end at once, since the bracket is closed or plainly cannot be.
SEARCHED, EXPLORED = 0.5, 0.05


class Speed(NamedTuple):
    step: float  # seconds for one step of the simulator
    length: float  # of a typical episode
    gradient: float  # seconds for one state's, if the actions are discrete
    inputs: int

    @property
    def is_over_actions(self) -> bool:
        return self.inputs > LARGE_OBSERVATIONS and self.gradient > 0

    def of_episode(self, kind: type[Attack] | None, budget: Budget) -> float:
        """Estimate the seconds of one episode under an attack that perturbs step by step, or under none."""
        if self.is_over_actions:
            climbs = kind is not None and issubclass(kind, GradientAttack)
            return self.length * (self.step + self.gradient * (1 + budget.pgd_steps * climbs))
        return self.length * (self.step + (ATTACK_SECONDS + SECONDS_PER_INPUT * self.inputs if kind else 0))

    def of_search(self, budget: Budget) -> float:
        """Estimate the seconds that the search takes for one episode."""
        if self.is_over_actions:
            return SEARCHED * budget.search.steps * (self.step + COPY_SECONDS + SEARCH_GRADIENTS * self.gradient)
        return budget.search.steps * self.step

    def of_certified_return(self, budget: Budget) -> float:
        """Estimate the seconds for one episode's, with its greedy episode."""
        nodes = self.length + EXPLORED * budget.search_nodes
        return nodes * (self.step + COPY_SECONDS + BOUND_GRADIENTS * self.gradient)


def speed_of(agent: Agent, inputs: int) -> Speed:
    seconds = 1e-4
    limit = np.inf
    gradient = 0.0
    # A task that fails here fails in its episodes too, which report the cause.
    with suppress(Exception), agent.make_env() as env, closing(open_stepper(agent.make_env)) as stepper:
        env.action_space.seed(0)
        step = stepper.reset([0], [0])
        limit = stepper.steps_left(0)
        times: list[float] = []
        while len(times) < TIMED_STEPS and not step.ended[0]:
            action = np.array([random_action(env, step.infos[0])])
            began = time.perf_counter()
            step = stepper.step([0], action)
            times.append(time.perf_counter() - began)
        seconds = float(np.median(times))
    if isinstance(agent.policy, DiscretePolicy):
        gradient = _gradient_seconds(agent.policy)
    unlimited = GAME_LENGTH if agent.card.task.is_game else USUAL_LENGTH
    return Speed(seconds, SURVIVED * limit if np.isfinite(limit) else unlimited, gradient, inputs)


def _gradient_seconds(policy: Policy) -> float:
    """Time the gradient of one state in a small batch. For a policy without one, the outputs stand in."""
    view = policy.at(policy.initial_state(1))
    batch = torch.zeros(TIMED_ROWS, *policy.observation_shape)
    for work in (gradient_of(lambda points: view(points).sum(1)), view):
        with suppress(Exception):  # as for the task
            return min(_seconds(work, batch) for _ in range(3)) / TIMED_ROWS
    return 0.0


def _seconds(work: Callable[[torch.Tensor], object], batch: torch.Tensor) -> float:
    began = time.perf_counter()
    work(batch)
    return time.perf_counter() - began
