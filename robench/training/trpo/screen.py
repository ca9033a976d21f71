"""A screen for rewards, which comes before GAE can spread a poisoned one over its neighbours' advantages.

Most rewards are nearly a smooth function of their step: the state, the action and the next state. A regression that
ignores its worst residuals finds that function (least trimmed squares; Rousseeuw, JASA 1984), and its value takes the
place of any reward that lies far from it.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from robench.envs.stepper import Array
from robench.specs.trpo import Screen

TRIMMED_ROUNDS, WIDENING_ROUNDS = 4, 2
RIDGE = 1e-6  # for each row, so that features which are constant or alike leave the regression solvable
MEDIAN_TO_SD = 1.4826  # for normal residuals
ROUNDING = 1e-4  # of the typical reward: the least residual that can count as far


class Screened(NamedTuple):
    """The rewards to learn from, and a mask of the `replaced` ones: those more than `tolerance` from their `fit`."""

    rewards: Array
    replaced: Array
    fit: Array
    tolerance: float


def feature_count(inputs: int, actions: int, settings: Screen) -> int:
    return 2 * inputs + 2 * actions + settings.random_features + 2


def step_features(
    states: Array, actions: Array, next_states: Array, terminated: Array, settings: Screen, seed: int
) -> Array:
    """What a reward is regressed on, with a row for each step. Discrete `actions` are one-hot."""
    parts = np.hstack([states, next_states - states, actions, actions**2]).astype(float)
    spread = parts.std(0)
    parts = (parts - parts.mean(0)) / np.where(spread > 0, spread, 1)
    rng, size = np.random.default_rng([seed, 2]), parts.shape[1]
    weights = rng.standard_normal((size, settings.random_features)) / np.sqrt(size)
    random_features = np.tanh(parts @ weights + rng.standard_normal(settings.random_features))
    return np.column_stack([parts, random_features, terminated, np.ones(len(parts))])


def screened(features: Array, rewards: Array, settings: Screen) -> Screened:
    """Fit the `trusted` share of the steps that fits best, then all steps near that fit, and replace the rest."""
    typical = float(np.median(np.abs(rewards)))
    fit = np.full_like(rewards, np.median(rewards))  # a start that no minority of the rewards can move far

    def tolerance(distances: Array) -> float:
        return max(settings.threshold * MEDIAN_TO_SD * float(np.median(distances)), ROUNDING * typical)

    for _ in range(TRIMMED_ROUNDS):
        distances = np.abs(rewards - fit)
        fit = _least_squares(features, rewards, distances <= np.quantile(distances, settings.trusted))
    for _ in range(WIDENING_ROUNDS):
        distances = np.abs(rewards - fit)
        fit = _least_squares(features, rewards, distances <= tolerance(distances))
    distances = np.abs(rewards - fit)
    replaced = distances > tolerance(distances)
    return Screened(np.where(replaced, fit, rewards), replaced, fit, tolerance(distances))


def _least_squares(features: Array, rewards: Array, rows: Array) -> Array:
    """Every step's reward, as a regression on the chosen `rows` predicts it."""
    chosen, centre = features[rows], rewards[rows].mean()
    gram = chosen.T @ chosen + RIDGE * len(chosen) * np.eye(features.shape[1])
    fit: Array = centre + features @ scipy.linalg.solve(gram, chosen.T @ (rewards[rows] - centre), assume_a="pos")
    return fit
