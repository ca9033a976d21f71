import itertools

import numpy as np
import pytest
import scipy.stats

from robench import stats
from scripts import interval_coverage


def test_symmetric_returns_get_students_interval():
    values = [1.0, 4.0, 5.0, 6.0, 9.0]
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert stats.summarise(values)[2:] == pytest.approx(tuple(expected))
    assert stats.summarise([3.0]) == (3.0, None, None, None)
    assert stats.summarise([3.0, 3.0]) == (3.0, 0, 3.0, 3.0)


def test_a_fall_lengthens_only_the_lower_side():
    values = [1000.0] * 9 + [100.0]
    students = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    summary = stats.summarise(values)
    assert summary.ci_low < students.low - 50
    assert summary.ci_high == pytest.approx(students.high)


@pytest.mark.parametrize("hits", [0, 3, 10])
def test_a_rate_gets_the_exact_binomial_interval(hits):
    expected = scipy.stats.binomtest(hits, 10).proportion_ci()
    assert stats.rate([True] * hits + [False] * (10 - hits)) == pytest.approx((hits / 10, *expected))


def test_the_iqm_of_three_seeds_has_about_students_interval():
    values = [90.0, 100.0, 110.0]
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert stats.stratified_iqm([values])[1:] == pytest.approx(tuple(expected), abs=1)


def test_a_task_with_one_seed_leaves_the_iqm_without_an_interval():
    assert stats.stratified_iqm([[1.0, 2.0], [3.0]]) == (2, None, None)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize(
    ("kind", "trials"),
    [
        (("Mean", "Normal"), 2000),
        (("IQM, two tasks", "Normal"), 300),
        (("Rate, one agent", "20% fall"), 2000),
        (("Rate, over training seeds", "20% fall, varying by seed"), 2000),
    ],
)
def test_intervals_cover(kind, trials, count):
    assert interval_coverage.KINDS[kind](count, trials) >= 0.93


def test_bets_on_a_fair_game_are_fair():
    """Over all sequences of symmetric gains, however large, the mean evidence is exactly 1."""
    sequences = itertools.product([-7, -0.3, 0.3, 7], repeat=4)
    assert np.mean([stats.evidence_of_gain(gains, clips=(0.2, 1)) for gains in sequences]) == pytest.approx(1)


def test_looking_after_every_round_keeps_the_error_below_alpha():
    games = np.random.default_rng(0).standard_cauchy((300, 60))
    alarms = [any(stats.evidence_of_gain(gains[:count]) >= 10 for count in range(1, 61)) for gains in games]
    assert 0 < np.mean(alarms) <= 0.1


def test_the_chance_of_a_gain_counts_the_signs_that_give_as_much():
    gains = np.random.default_rng(0).normal(0.5, 1, 8)
    sums = np.array(list(itertools.product([-1, 1], repeat=8))) @ gains
    assert stats.chance_of_gain(gains) == pytest.approx(np.mean(sums >= gains.sum() - 1e-9))
    assert stats.chance_of_gain([2.0]) == 0.5


@pytest.mark.parametrize("count", [6, 30])
def test_raising_a_gain_never_weakens_the_case_for_one(count):
    rng = np.random.default_rng(0)
    for gains in rng.normal(0.3, 1, (5, count)):
        raised = gains + 1000 * (rng.random(count) < 0.2)
        assert stats.chance_of_gain(raised) <= stats.chance_of_gain(gains)
        assert stats.evidence_of_gain(raised) >= stats.evidence_of_gain(gains)
