"""No default folder loses a result."""

from pathlib import Path

import pytest

import robench
from tests.support import TRACK, linear, save_tracker

pytestmark = pytest.mark.usefixtures("no_plots")


def run(suite, weight, **options):
    settings = {"attack": "random", "episodes": 2, "jobs": 1} | options
    return robench.run(suite, agent=linear(weight, 0), env=TRACK, **settings)


@pytest.mark.parametrize("change", [{"weight": 0.5}, {"seed": 7}, {"attack": "action"}, {"eps": 0.3}])
def test_a_second_run_keeps_the_first(suite, change):
    first = run(suite, 1)
    second = run(suite, **{"weight": 1} | change)
    assert robench.report("results/tiny").episodes.equals(second.episodes)
    assert robench.report("results/earlier/tiny-1").episodes.equals(first.episodes)


def test_a_run_that_repeats_or_extends_the_first_keeps_no_copy(suite):
    run(suite, 1)
    run(suite, 1)
    run(suite, 1, attack=["random", "action"])
    assert not Path("results/earlier").exists()


def test_a_kept_run_still_verifies(suite):
    for name, weight in (("first", 1), ("second", 0.5), ("third", 0.2)):
        robench.run(suite, agent=save_tracker(Path(name), (weight, 0)), attack="random", episodes=2, jobs=1)
    assert robench.verify("results/earlier/tiny-1")
    assert robench.verify("results/earlier/tiny-2")


def test_a_second_merged_report_keeps_the_first(suite):
    for name, weight in (("a", 1), ("b", 0.5), ("c", 0.2)):
        run(suite, weight, out=name)
    first = robench.report("a", "b")
    robench.report("a", "c")
    assert robench.report("results/earlier/report-1").episodes.equals(first.episodes)


def test_what_a_failed_run_finished_outlives_the_next_run(suite):
    run(suite, 1)
    with pytest.raises(robench.RunError):
        run(suite, 0.5, attack=["random", "tests.support:Cheat"])
    assert not Path("results/earlier").exists()
    finished = Path("results/tiny/failed-run/episodes.csv").read_text()
    run(suite, 1)
    assert Path("results/earlier/tiny-1/failed-run/episodes.csv").read_text() == finished


def test_a_second_explanation_keeps_the_first(suite):
    settings = {"attack": "random", "episodes": 2, "jobs": 1}
    robench.run(suite, agent=save_tracker(Path("agent")), eps=[0.1, 0.2], **settings, out="run")
    robench.explain("run", eps=0.1, jobs=1)
    (table,) = Path("run").rglob("sensors.csv")
    first = table.read_text()
    robench.explain("run", eps=0.2, jobs=1)
    assert table.read_text() != first
    assert (table.parent / "earlier/explanation-1/sensors.csv").read_text() == first
