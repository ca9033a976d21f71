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
