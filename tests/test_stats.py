import numpy as np
import pytest
from scipy import stats as scipy_stats

from robench import stats


def test_the_interval_agrees_with_scipys_bootstrap():
    values = np.random.default_rng(0).exponential(size=50)
    expected = scipy_stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert stats.summarise(values)[2:] == pytest.approx(tuple(expected), rel=0.02)
    assert stats.summarise([3.0]) == (3.0, None, None, None)


def test_the_p_value_agrees_with_scipys_paired_test():
    old, new = np.random.default_rng(0).normal(size=(2, 12))
    assert stats.drop_p_value(old - new) == pytest.approx(scipy_stats.ttest_rel(old, new, alternative="greater").pvalue)
    assert [stats.drop_p_value([drop] * 3) for drop in (1.0, 0.0, -1.0)] == [0, 1, 1]


def test_holm():
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_the_episodes_needed_give_the_stated_power():
    count = stats.episodes_needed(drop=1, spread=2, alpha=0.0125)
    draws = np.random.default_rng(0).normal(1, 2, (2000, count))
    assert np.mean([stats.drop_p_value(drops) < 0.0125 for drops in draws]) == pytest.approx(0.8, abs=0.04)
