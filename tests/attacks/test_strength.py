"""The search must stay strong on real agents.

Each limit lies between what the search reaches and what it reaches when it keeps branches at random, runs no sweeps,
or makes no moves. The room is for other CPUs, whose last bits lead a search another way.
"""

import pytest

import robench

pytestmark = pytest.mark.usefixtures("no_plots")


def worst_mean(suite, agent, attack, level, budget="quick", episodes=2, **options):
    options |= {"budget": budget, "episodes": episodes, "jobs": 1}
    results = robench.run(suite, agent=agent, attack=attack, eps=level, **options)
    return results.episodes.query("attack == @attack")["return"].mean()


@pytest.mark.parametrize(
    ("agent", "eps", "budget", "limit"),
    [
        ("Hopper-v5/plain", 0.075, "standard", 400),  # it reaches 186 to 243, of a clean 3365
        ("Reacher-v5/plain", 1.5, "quick", -20),  # -22.0, of -4.6
    ],
)
def test_the_search_of_observations_gets_below_a_limit(agent, eps, budget, limit):
    assert worst_mean("mujoco-linf", agent, "search", eps, budget, bounds="ibp") < limit


def test_a_wide_sweep_finds_the_fall_that_narrow_ones_miss():
    """The TRPO Hopper can be made to lean back after a high jump, at a return of 270. Its next fall is near 950."""
    assert worst_mean("mujoco-linf", "Hopper-v5/trpo", "search", 0.075, "standard", episodes=10, bounds="ibp") < 700


@pytest.mark.parametrize(
    ("agent", "fault", "level", "limit"),
    [
        ("Hopper-v5/convex", "push", 0.5, 100),  # it reaches 50, of a clean 3312
        ("Hopper-v5/plain", "sparse", 0.5, 1200),  # 521, of 3365; without sweeps, 1960
    ],
)
def test_the_search_of_a_fault_gets_below_a_limit(agent, fault, level, limit):
    assert worst_mean("mujoco-faults", agent, fault, level) < limit
