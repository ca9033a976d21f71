"""A screen for rewards, which comes before GAE can spread a poisoned one over its neighbours' advantages.

Most rewards are nearly a smooth function of their step: the state, the action and the next state. A regression that
ignores its worst residuals finds that function (least trimmed squares; Rousseeuw, JASA 1984), and a reward far from it
is a suspect. But so is a goal's bonus, or the far side of a kink. `evidence.py` tells those from poison, and only the
poison is replaced.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from robench.envs.stepper import Array
from robench.specs.trpo import Screen
from robench.training.trpo.evidence import UNKNOWN_CEILING, Ceiling, Steps, narrowed_ceiling, unconfirmed

TRIMMED_ROUNDS = 4
WIDENING_ROUNDS = 2
WIDER_SHARES = (0.9, 1.0)
RIDGE = 1e-6  # for each row, so that features which are constant or alike leave the regression solvable
MEDIAN_TO_SD = 1.4826  # for normal residuals
ROUNDING = 1e-3  # of the typical reward: the least residual that can count as far
NEGLIGIBLE = 0.1  # of the rewards' standard deviation: errors this small hardly turn an update
LEAST_STRETCHES = 10  # a longer episode is cut into pieces, so that a batch of one episode has independent parts


class Screened(NamedTuple):
    """The rewards to learn from, and a mask of the `replaced` ones. No reward within `tolerance` of its `fit` is.

    `ceiling` is what the next batch's screen must know of this batch and the earlier ones.
    """

    rewards: Array
    replaced: Array
    fit: Array
    tolerance: float
    ceiling: Ceiling


def feature_count(inputs: int, actions: int, settings: Screen) -> int:
    return 2 * inputs + 2 * actions + settings.random_features + 2


def describe_steps(
    states: Array, actions: Array, next_states: Array, terminated: Array, ended: Array, settings: Screen, seed: int
) -> Steps:
    """Describe a batch's steps for the screen. Rows run episode after episode, and discrete `actions` are one-hot."""
    count = len(states)
    parts = _standardised(np.hstack([states, next_states - states, actions, actions**2]))
    size = parts.shape[1]
    rng = np.random.default_rng([seed, 2])
    weights = rng.standard_normal((size, settings.random_features)) / np.sqrt(size)
    random_features = np.tanh(parts @ weights + rng.standard_normal(settings.random_features))
    episodes = np.cumsum(ended) - ended
    return Steps(
        features=np.column_stack([parts, random_features, terminated, np.ones(count)]),
        places=_standardised(np.hstack([states, actions, next_states, next_states - states])),
        endings=ended.astype(int) + terminated,
        stretches=episodes + np.arange(count) * LEAST_STRETCHES // count,
    )


def screened(steps: Steps, rewards: Array, settings: Screen, ceiling: Ceiling = UNKNOWN_CEILING) -> Screened:
    """Replace the rewards that are poison by the evidence. `ceiling` comes from the screen of the batch before."""
    fit, tolerance = _best_fit(steps.features, rewards, settings)
    residuals = rewards - fit
    suspects = np.abs(residuals) > tolerance
    replaced, estimates = unconfirmed(steps, np.where(suspects, residuals, 0))
    cleaned = np.where(replaced, fit + estimates, rewards)

    underpaid = suspects & (residuals < 0)
    ceiling = narrowed_ceiling(ceiling, rewards, fit, underpaid & (steps.endings == 0), tolerance)
    if ceiling.has_moved:
        cut = underpaid & (fit > rewards.max() - tolerance)
        cleaned[cut] = fit[cut]
        replaced |= cut
    return Screened(cleaned, replaced, fit, tolerance, ceiling)


def _best_fit(features: Array, rewards: Array, settings: Screen) -> tuple[Array, float]:
    """Fit the rewards robustly, and say how far from that fit an honest one may lie.

    Where most steps are the same, as when the action is at its limit, the trusted ones tell nothing of the others.
    So fits that trust more are tried too, and count if they leave far fewer suspects.
    """
    fit, tolerance = _trimmed_fit(features, rewards, settings.trusted, settings.threshold)
    for trusted in WIDER_SHARES:
        far = (np.abs(rewards - fit) > tolerance).mean()
        if far <= 1 - trusted:
            continue
        wider, _ = _trimmed_fit(features, rewards, trusted, settings.threshold)
        if (np.abs(rewards - wider) > tolerance).mean() < far / 2:
            fit = wider
    return fit, tolerance


def _trimmed_fit(features: Array, rewards: Array, trusted: float, threshold: float) -> tuple[Array, float]:
    """Fit the `trusted` share of the steps that fits best, then all steps near that fit. Returns a tolerance too."""
    least_tolerance = max(ROUNDING * float(np.median(np.abs(rewards))), 2 * _sparse_prize(rewards))

    def tolerance(distances: Array) -> float:
        noise = MEDIAN_TO_SD * float(np.median(distances))
        near = distances <= np.quantile(distances, trusted)
        return max(threshold * noise, NEGLIGIBLE * float(rewards[near].std()), least_tolerance)

    fit = np.full_like(rewards, np.median(rewards))  # a start that no minority of the rewards can move far
    for _ in range(TRIMMED_ROUNDS):
        distances = np.abs(rewards - fit)
        fit = _least_squares(features, rewards, distances <= np.quantile(distances, trusted))
    for _ in range(WIDENING_ROUNDS):
        distances = np.abs(rewards - fit)
        fit = _least_squares(features, rewards, distances <= tolerance(distances))
    return fit, tolerance(np.abs(rewards - fit))


def _sparse_prize(rewards: Array) -> float:
    """The typical size of the values that a sparse task pays again and again. It is 0 unless most rewards are 0.

    Such prizes are all that the task teaches, even where they are won by luck.
    """
    sizes = np.abs(rewards[rewards != 0])
    _, value_of_row, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    repeated = sizes[counts[value_of_row] > 1]
    if 2 * len(sizes) > len(rewards) or len(repeated) == 0:
        return 0.0
    return float(np.median(repeated))


def _least_squares(features: Array, rewards: Array, rows: Array) -> Array:
    """Predict every step's reward by a regression on the chosen `rows`."""
    chosen = features[rows]
    centre = rewards[rows].mean()
    gram = chosen.T @ chosen + RIDGE * len(chosen) * np.eye(features.shape[1])
    weights = scipy.linalg.solve(gram, chosen.T @ (rewards[rows] - centre), assume_a="pos")
    fit: Array = centre + features @ weights
    return fit


def _standardised(columns: Array) -> Array:
    columns = columns.astype(float)
    spread = columns.std(0)
    scaled: Array = (columns - columns.mean(0)) / np.where(spread > 0, spread, 1)
    return scaled
