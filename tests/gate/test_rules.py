"""The gate's decisions, on returns that are given as tables."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robench import gate
from robench.gate import Stop, Tolerances
from robench.gate.more_seeds import Played
from robench.specs.manifest import AgentRecord, Manifest, RunSettings
from robench.specs.suite import load_suite
from robench.specs.task import Task
from robench.storage.records import CLEAN, EpisodeRow, Run

CELLS = [(CLEAN, 0.0), ("a", 0.1), ("b", 0.1), ("a", 0.2), ("b", 0.2)]
SEEDS = 200
BUDGET = load_suite("mujoco-linf").budget("standard").model_copy(update={"episodes": 10})
SETTINGS = RunSettings(suite="s", norm="linf", budget_name="b", budget=BUDGET, seed=0, action_mode="deterministic")


def rows(table, eps, seeds):
    """A table has a row of returns for each of CELLS, and a column for each seed."""
    cells = [(index, *cell) for index, cell in enumerate(CELLS) if cell[1] in (0, *eps)]
    return [EpisodeRow("T", "x", None, a, size, seed, table[i][seed], 1) for i, a, size in cells for seed in seeds]


def run_of(table, weights="", **changes):
    fields = {"eps": (0.1, 0.2), "attacks": ("a", "b"), "deterministic": True} | changes
    record = AgentRecord(agent="x", method="m", task=Task(env="T"), weights_sha256=weights, **fields)
    manifest = Manifest(protocol=SETTINGS, agents=(record,), versions={})
    return Run(manifest, rows(table, record.eps, SETTINGS.seeds), [], Path(weights))


def compare(old, new, players=None, **limits):
    return gate.compare(old, new, [(old.manifest.agents[0], new.manifest.agents[0])], Tolerances(**limits), players)


class Tables:
    def __init__(self, old, new):
        self.old, self.new = old, new

    def cross(self, thorough):
        return []

    def play(self, eps, seeds):
        return Played(rows(self.old, eps, seeds), rows(self.new, eps, seeds))


def check(old, new, play=True, weights="new", deterministic=True, **limits):
    runs = run_of(old, "old", deterministic=deterministic), run_of(new, weights, deterministic=deterministic)
    return compare(*runs, {"T/x": Tables(old, new)} if play else None, **limits)


def steady(level=100.0):
    return np.full((len(CELLS), SEEDS), level)


def noisy(rng, spread):
    """Each seed has its own luck, which the attacks then take a share of."""
    return rng.normal(100, spread, SEEDS) * np.array([[1], [0.8], [0.7], [0.6], [0.5]])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    spread=st.sampled_from([0.1, 5, 30, 300]),
    drop=st.sampled_from([0, 5, 8, 12, 20]),
    crashes=st.sampled_from([0.02, 0.1, 0.3]),
    depth=st.sampled_from([3, 50, 1000]),
    switches=st.fixed_dictionaries(dict.fromkeys(["play", "strict", "deterministic"], st.booleans())),
)
def test_an_agent_that_is_worse_on_every_seed_than_one_that_fails_fails(seed, spread, drop, crashes, depth, switches):
    rng = np.random.default_rng(seed)
    old, new = noisy(rng, spread), noisy(rng, spread) - drop * rng.random((len(CELLS), 1))
    crashed = new - depth * rng.random(new.shape) * (rng.random(new.shape) < crashes)
    assert check(old, new, max_episodes=50, **switches) or not check(old, crashed, max_episodes=50, **switches)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("crashes", [0, 1, 3])
def test_a_drop_on_every_seed_fails_at_once_with_or_without_crashes(sign, crashes):
    old = sign * noisy(np.random.default_rng(0), 10)
    new = old - 0.2 * abs(old)
    new[:, :crashes] = -1000
    verdict = check(old, new)
    assert len(verdict.failures) == 3 and all(finding.decided and finding.seeds == 10 for finding in verdict.findings)


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_same_agent_passes_at_once_and_a_better_one_adds_only_clean_seeds(deterministic):
    old = noisy(np.random.default_rng(0), 40)
    for new, weights, seeds in ((old, "old", [10, 10, 10]), (old + 1, "new", [20, 10, 10])):
        verdict = check(old, new, weights=weights, deterministic=deterministic, strict=True)
        assert verdict.passed and [finding.seeds for finding in verdict.findings] == seeds


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("factor", "crashes", "lowest", "highest"), [(1, 0, 0, 0.02), (0.8, 0, 0.9, 1), (1.2, 0.2, 0.9, 1)]
)
def test_error_rates_on_returns_that_vary_widely(factor, crashes, lowest, highest, deterministic):
    rng, failed = np.random.default_rng(0), []
    for _ in range(50):
        old, new = noisy(rng, 25), factor * noisy(rng, 25) * (rng.random(SEEDS) >= crashes)
        failed.append(not check(old, new, deterministic=deterministic))
    assert lowest <= np.mean(failed) <= highest


def test_a_significant_drop_fails_where_no_more_seeds_can_be_played():
    """One seed gained, and the drop is under twice the tolerance."""
    new = steady(83)
    new[:, 0] = 101
    verdict = check(steady(), new, play=False)
    assert len(verdict.failures) == 3 and not verdict.undecided
    assert len(check(steady(), new, play=False, alpha=1e-4).undecided) == 3


@pytest.mark.parametrize("play", [True, False])
def test_a_collapsed_worst_case_that_varies_widely_still_cannot_lose_a_quarter(play):
    old = steady() * np.resize([0.1, 0.2, 3], SEEDS)
    old[0] = 3000
    new = old * [[1], [0.75], [0.75], [0.75], [0.75]]
    assert [finding.passed for finding in check(old, new, play).findings] == [True, False, False]


@pytest.mark.parametrize("every", [5, 10])
def test_early_failures_count_although_the_mean_is_the_same(every):
    new = steady(100 * every / (every - 1))
    new[:, 3::every] = 0
    finding = check(steady(), new).failures[0]
    assert finding.decided and finding.new == pytest.approx(finding.baseline) and "early failures" in finding.detail


def test_early_failures_on_a_fifth_of_the_stored_seeds_fail_although_the_mean_is_the_same():
    new = steady(125)
    new[:, 3::5] = 0
    assert "early failures went from 0% to 20%" in check(steady(), new, play=False).failures[0].detail


@pytest.mark.parametrize("deterministic", [True, False])
def test_one_attacks_noise_does_not_hide_anothers_certain_drop(deterministic):
    old, new = steady(), steady()
    old[3], new[3] = np.resize([10, 130], SEEDS), np.resize([130, 10], SEEDS)
    new[4] = 80
    assert check(old, np.maximum(new, [[100], [100], [100], [0], [100]]), play=False, deterministic=deterministic)
    (finding,) = check(old, new, play=False, deterministic=deterministic).failures
    assert finding.decided and finding.check.endswith("eps 0.2")


@pytest.mark.parametrize(("old", "new", "passes"), [(0, -1e-14, True), (1e-16, -1e-7, True), (0, -1e-3, False)])
def test_rounding_around_zero_is_no_regression(old, new, passes):
    assert check(steady(old), steady(new), strict=True).passed == passes
    assert check(steady(new), steady(new), min_clean=0, min_worst=0).passed == passes


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_return_on_a_further_seed_fails(value):
    new = steady()
    new[0, 15] = value
    assert not check(steady(), new)


@pytest.mark.parametrize(("play", "stop"), [(True, Stop.CAP), (False, Stop.STORED_RUNS)])
def test_what_the_seeds_cannot_decide_is_never_called_passed(play, stop):
    def verdict(drop, **limits):
        return check(steady(), steady(100 - drop) + np.resize([30, -30], SEEDS) * 1.1, play, max_episodes=14, **limits)

    open_, strict, far = verdict(0), verdict(0, strict=True), verdict(21)
    assert open_.passed and not strict.passed and not far.passed
    for each in (open_, strict, far):
        assert len(each.undecided) == 3 and each.efforts[0].stop is stop
        assert all(
            "undecided" in shown and "passed" not in shown for shown in (str(each), each.markdown(), each.junit())
        )
    tags = [[case[0].tag for case in ElementTree.fromstring(each.junit()).iter("testcase")] for each in (open_, strict)]
    assert tags == [["skipped"] * 3, ["failure"] * 3]
    assert open_.efforts[0].new_episodes == len(CELLS) * (14 if play else 10)


def test_the_worst_case_takes_each_seeds_lowest_episode_under_one_definition():
    """Each attack keeps its mean, but the new agent's two attacks succeed on different seeds."""
    old, new = steady(), steady()
    old[1:, ::2] = 20
    new[1::2, ::2] = new[2::2, 1::2] = 20

    def worst(old_kind, new_kind, **limits):
        runs = run_of(old, deterministic=old_kind), run_of(new, deterministic=new_kind)
        return compare(*runs, **limits).findings[-1]

    assert [worst(*kinds).new for kinds in ((None, True), (True, False), (None, None))] == [20, 60, 60]
    assert not worst(True, True, min_worst=30).passed and worst(False, False, min_worst=30).passed


def test_attacks_and_eps_that_the_baseline_never_faced_count_only_for_floors():
    new = steady()
    new[[1, 2, 4]] = 0
    runs = run_of(steady(), eps=(0.2,), attacks=("a",)), run_of(new)
    assert compare(*runs, strict=True) and not compare(*runs, min_worst=1)


@pytest.mark.parametrize(("old", "new", "passes"), [(-4, -5, True), (50, 40, False)])
def test_a_worst_case_near_zero_is_measured_against_the_clean_return(old, new, passes):
    before, after = steady(old), steady(new)
    before[0] = after[0] = 3000
    assert check(before, after).passed == passes
