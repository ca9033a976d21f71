"""How often each kind of 95% interval holds the true figure, in a seeded simulation.

    python scripts/interval_coverage.py

Normal returns have a mean of 1000 and a standard deviation of 50. Two-peaked returns are the same, but a share of them
are falls, which earn 800 less. Across tasks, each task has a level and a spread of its own.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.stats import trim_mean

from robench import stats
from robench.reporting.text import markdown_table

COUNTS = (2, 3, 5, 10, 30)
POPULATION = 200_000  # the values of each task from which the true interquartile mean is taken
EPISODES_OF_A_RUN = 10
ONE_TASK = ((1000, 50),)  # each task's mean and standard deviation
TWO_TASKS = ((1000, 50), (1100, 200))
FIVE_TASKS = ((1000, 50), (1100, 200), (400, 20), (1500, 100), (700, 10))
FALL = 800

Coverage = Callable[[int, int], float]  # from the number of episodes or seeds, and that of trials


def draw(rng: np.random.Generator, task: tuple[float, float], falls: float, count: int) -> NDArray[np.float64]:
    mean, deviation = task
    return rng.normal(mean, deviation, count) - FALL * (rng.random(count) < falls)


def holds(low: float | None, high: float | None, truth: float) -> bool:
    return low is not None and high is not None and low <= truth <= high


def of_mean(falls: float, count: int, trials: int) -> float:
    rng = np.random.default_rng(0)
    (task,) = ONE_TASK
    truth = task[0] - FALL * falls
    held = 0
    for _ in range(trials):
        summary = stats.summarise(draw(rng, task, falls, count).tolist())
        held += holds(summary.ci_low, summary.ci_high, truth)
    return held / trials


def of_iqm(tasks: Sequence[tuple[float, float]], falls: float, count: int, trials: int) -> float:
    rng = np.random.default_rng(0)
    population = np.concatenate([draw(rng, task, falls, POPULATION) for task in tasks])
    truth = trim_mean(population, 0.25)
    held = 0
    for _ in range(trials):
        _, low, high = stats.stratified_iqm([draw(rng, task, falls, count).tolist() for task in tasks])
        held += holds(low, high, truth)
    return held / trials


def of_rate(truth: float, count: int, trials: int) -> float:
    rng = np.random.default_rng(0)
    held = 0
    for _ in range(trials):
        found = stats.rate((rng.random(count) < truth).tolist())
        held += holds(found.ci_low, found.ci_high, truth)
    return held / trials


def of_rate_over_runs(truth: float, count: int, trials: int) -> float:
    """Each training run has a rate of its own, from a beta distribution whose mean is `truth`."""
    rng = np.random.default_rng(0)
    held = 0
    for _ in range(trials):
        rates = rng.beta(5 * truth, 5 * (1 - truth), count)
        found = stats.rate((rng.binomial(EPISODES_OF_A_RUN, rates) / EPISODES_OF_A_RUN).tolist())
        held += holds(found.ci_low, found.ci_high, truth)
    return held / trials


KINDS: dict[tuple[str, str], Coverage] = {
    ("Mean", "Normal"): partial(of_mean, 0),
    ("IQM, one task", "Normal"): partial(of_iqm, ONE_TASK, 0),
    ("IQM, two tasks", "Normal"): partial(of_iqm, TWO_TASKS, 0),
    ("IQM, five tasks", "Normal"): partial(of_iqm, FIVE_TASKS, 0),
    ("Rate, one agent", "20% fall"): partial(of_rate, 0.2),
    ("Rate, over training seeds", "20% fall, varying by seed"): partial(of_rate_over_runs, 0.2),
    ("Mean", "50% fall"): partial(of_mean, 0.5),
    ("Mean", "20% fall"): partial(of_mean, 0.2),
    ("Mean", "5% fall"): partial(of_mean, 0.05),
    ("IQM, one task", "50% fall"): partial(of_iqm, ONE_TASK, 0.5),
    ("IQM, one task", "20% fall"): partial(of_iqm, ONE_TASK, 0.2),
    ("IQM, five tasks", "20% fall"): partial(of_iqm, FIVE_TASKS, 0.2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--counts", type=int, nargs="+", default=COUNTS, help="numbers of episodes or seeds")
    options = parser.parse_args()
    rows = [["Interval", "Returns", *map(str, options.counts)]]
    for names, coverage in KINDS.items():
        rows.append([*names, *(f"{coverage(count, options.trials):.1%}" for count in options.counts)])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
