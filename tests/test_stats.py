import itertools

import numpy as np
import pytest

from robench import stats


def test_the_interval_of_a_large_sample_is_the_normal_one():
    values = np.random.default_rng(0).normal(size=400)
    half_width = 1.96 * values.std() / 20
    assert stats.summarise(values)[2:] == pytest.approx(values.mean() + half_width * np.array([-1, 1]), abs=0.01)
    assert stats.summarise([3.0]) == (3.0, None, None, None)
    assert stats.summarise([3.0, 3.0]) == (3.0, 0, 3.0, 3.0)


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
