"""The gate's decisions, on returns that are given as tables."""

import itertools
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robench import gate
from robench.gate import Stop, Tolerances, evidence
from robench.gate.more_seeds import Played
from robench.specs.manifest import AgentRecord, Manifest, RunSettings
from robench.specs.suite import load_suite
from robench.specs.task import Task
from robench.storage.records import CLEAN, SEARCH, EpisodeRow, Run

CELLS = [(CLEAN, 0.0), ("a", 0.1), ("b", 0.1), ("a", 0.2), ("b", 0.2)]
SEEDS = 200
BUDGET = load_suite("mujoco-linf").budget("standard").model_copy(update={"episodes": 10})
SETTINGS = RunSettings(suite="s", norm="linf", budget_name="b", budget=BUDGET, seed=0, action_mode="deterministic")


def rows(table, eps, seeds, second="b", successes=None):
    """A table has a row of returns for each of CELLS, and a column for each seed. `second` renames the attack b."""
    found = []
    for (index, (attack, size)), seed in itertools.product(enumerate(CELLS), seeds):
        if size in (0, *eps):
            success = None if successes is None else bool(successes[index][seed])
            name = second if attack == "b" else attack
            found.append(EpisodeRow("T", "x", None, name, size, seed, table[index][seed], 1, True, success))
    return found


def run_of(table, weights="", second="b", successes=None, episodes=10, **changes):
    fields = {"eps": (0.1, 0.2), "attacks": ("a", second), "deterministic": True} | changes
    record = AgentRecord(agent="x", method="m", task=Task(env="T"), weights_sha256=weights, **fields)
    protocol = SETTINGS.model_copy(update={"budget": BUDGET.model_copy(update={"episodes": episodes})})
    manifest = Manifest(protocol=protocol, agents=(record,), versions={})
    return Run(manifest, rows(table, record.eps, protocol.seeds, second, successes), [], Path(weights))


def compare(old, new, player=None, **limits):
    pairs = [(old.manifest.agents[0], new.manifest.agents[0])]
    players = player and {"T/x": player}
    successors = player and {"T/x": Tables(player.new, player.new, player.second).play}
    limits = Tolerances(**{"max_episodes": SEEDS} | limits)
    return gate.compare(old, new, pairs, limits, players, successors=successors)


class Tables:
    def __init__(self, old, new, second="b", successes=(None, None)):
        self.old = old
        self.new = new
        self.second = second
        self.successes = successes

    def cross(self, thorough):
        return []

    def play(self, requests):
        (request,) = requests
        old = rows(self.old, request.levels, request.seeds, self.second, self.successes[0])
        return Played(old, rows(self.new, request.levels, request.seeds, self.second, self.successes[1]))


def check(
    old, new, play=True, weights="new", second="b", successes=(None, None), deterministic=True, episodes=10, **limits
):
    baseline = run_of(old, "old", second, successes[0], episodes, deterministic=deterministic)
    run = run_of(new, weights, second, successes[1], episodes, deterministic=deterministic)
    return compare(baseline, run, Tables(old, new, second, successes) if play else None, **limits)


def steady(level=100.0):
    return np.full((len(CELLS), SEEDS), level)


def noisy(rng, spread):
    """Each seed has its own luck, which the attacks then take a share of."""
    return rng.normal(100, spread, SEEDS) * np.array([[1], [0.8], [0.7], [0.6], [0.5]])


@settings(max_examples=60, deadline=None, derandomize=True)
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
def test_the_same_agent_passes_at_once_and_another_once_a_crash_is_ruled_out(deterministic):
    old = noisy(np.random.default_rng(0), 40)
    same = check(old, old, weights="old", deterministic=deterministic)
    assert same.passed and {finding.seeds for finding in same.findings} == {10}
    for alpha in (0.05, 1e-4):
        other = check(old, old + 1, deterministic=deterministic, alpha=alpha)
        assert other.passed and all(0.8**finding.seeds <= alpha for finding in other.findings)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(("factor", "crashes", "passes"), [(1, 0, True), (0.75, 0, False), (1.2, 0.25, False)])
def test_verdicts_on_returns_that_vary_widely(factor, crashes, passes, deterministic):
    rng = np.random.default_rng(0)
    wrong = 0
    for _ in range(20):
        new = factor * noisy(rng, 25) * (rng.random(SEEDS) >= crashes)
        wrong += check(noisy(rng, 25), new, deterministic=deterministic).passed != passes
    assert wrong <= 1


@pytest.mark.parametrize("alpha", [0.2, 0.01])
@pytest.mark.parametrize("loss", [0.2, 0.5])
def test_the_bet_on_a_mean_of_0_wins_at_most_alpha_of_the_time(alpha, loss):
    """The exact chance, over all patterns of crashes, for one who looks after every seed."""
    playing = {0: 1.0}  # the chance of each number of crashes, among those who have not won yet
    for seeds in range(1, 61):
        grown = {k: playing.get(k, 0) * (1 - loss) + playing.get(k - 1, 0) * loss for k in range(seeds + 1)}
        samples = {k: loss - (np.arange(seeds) < k) for k in grown}
        playing = {k: p for k, p in grown.items() if evidence.of_positive_mean(samples[k], 1 - loss) < 1 / alpha}
    assert alpha / 3 < 1 - sum(playing.values()) <= alpha


def test_the_permutation_test_equals_a_count_of_all_signs_and_has_no_floor():
    drops = np.random.default_rng(0).normal(0.5, 1, 12)
    signs = np.array(list(itertools.product([-1, 1], repeat=12)))
    assert evidence.permutation_p(drops) == pytest.approx(np.mean(signs @ drops >= drops.sum() - 1e-9), rel=0.02)
    binomial_tail = sum(math.comb(100, k) for k in range(85, 101)) / 2**100
    assert evidence.permutation_p(np.repeat([3.0, -3.0], [85, 15])) == pytest.approx(binomial_tail, rel=1e-9, abs=0)


def test_a_significant_drop_is_decided_where_no_more_seeds_can_be_played():
    """70 of 100 seeds fell, which has a chance of 3.9e-5. Each of the three cells may take a sixth of alpha."""
    old = steady() + 30 * np.cos(2.4 * np.arange(SEEDS))
    new = old - np.where(np.arange(SEEDS) % 10 < 7, 30, -30)
    assert not check(old, new, play=False, episodes=100, alpha=6 * 4e-5).undecided
    assert len(check(old, new, play=False, episodes=100, alpha=6 * 3.8e-5).undecided) == 3


def test_ten_unlucky_seeds_are_no_regression_where_a_check_has_many_chances_of_them():
    """Ten seeds all fall once in 1024 tries. A tenth of alpha is what each cell of a check of 30 gets."""
    old = steady() + 30 * np.cos(2.4 * np.arange(SEEDS))
    new = old - 15 * (np.arange(SEEDS) < 10)
    assert check(old, new, alpha=0.001).passed
    assert not check(old, new).passed


@pytest.mark.parametrize("kind", ["near 0", "two peaks"])
def test_an_equally_good_agent_passes_by_default_however_noisy_its_returns(kind):
    rng = np.random.default_rng(0)
    old, new = np.repeat(rng.normal(size=(2, 1, 5000)), len(CELLS), axis=1)
    if kind == "two peaks":
        old, new = 300 + 2700 * (np.array([old, new]) > 0.5)
    verdict = check(old, new, max_episodes=None)
    assert verdict.passed and verdict.findings[0].seeds > 200


def test_a_small_drop_is_not_taken_for_a_regression_after_an_unlucky_start():
    """The first 54 seeds lose 11% on average, which is surely more than 0. All later ones lose 4%."""
    old = steady() + 30 * np.cos(2.4 * np.arange(SEEDS))
    new = old - np.where(np.arange(SEEDS) < 54, np.resize([-15, 24, 24], SEEDS), 4)
    assert check(old, new).passed


class Followed(Tables):
    """The baseline's search ends at `followed` where it only follows the new agent's."""

    def __init__(self, old, new, followed):
        super().__init__(old, new, SEARCH)
        self.explored = old
        self.followed = followed
        self.thorough = set()

    def play(self, requests):
        self.thorough.add(requests[0].thorough)
        self.old = self.explored if requests[0].thorough else self.followed
        return super().play(requests)


@pytest.mark.parametrize(
    ("followed", "new", "explores", "passes"), [(50, 50, False, True), (100, 50, True, True), (50, 30, True, False)]
)
def test_the_baselines_search_explores_only_where_following_leaves_doubt(followed, new, explores, passes):
    def searched_down_to(level):
        table = steady()
        table[[2, 4]] = level
        return table

    player = Followed(*map(searched_down_to, (50, new, followed)))
    verdict = compare(run_of(player.old, "old", SEARCH), run_of(player.new, "new", SEARCH), player)
    assert (verdict.passed, True in player.thorough) == (passes, explores)


def test_the_same_weights_in_edited_code_are_another_agent():
    def module(key):
        return run_of(steady(), "same", structure="layers", policy_code={"policy.py": key})

    assert compare(module("a"), module("a")).passed
    assert len(compare(module("a"), module("b")).undecided) == 3


def test_a_loose_floor_on_a_cost_still_looks_for_crashes():
    costs = steady(-0.2)
    assert check(costs, costs, weights="old", min_clean=-2).passed
    costs[:, 14::5] = -50_000
    assert not check(costs, costs, weights="old", min_clean=-2).passed


def test_one_searchs_luck_neither_fails_an_agent_nor_passes_one():
    lucky = steady()
    lucky[[2, 4], :10] = 20
    assert check(steady(), lucky, second=SEARCH).passed and not check(steady(), lucky).passed
    lucky[[2, 4]] = 20
    assert "regression" in check(steady(), lucky, second=SEARCH).failures[0].detail

    assert check(steady(), steady(), play=False, episodes=50).passed
    five_searches = check(steady(), steady(), play=False, episodes=50, second=SEARCH)
    assert [finding.passed for finding in five_searches.findings] == [True, False, False]
    assert "which leaves 5" in five_searches.failures[0].detail
    searched_alone = check(steady(), steady(), second=SEARCH)
    assert searched_alone.passed and 0.8 ** (searched_alone.findings[-1].seeds - 9) <= 0.01


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("cell", [0, 3])
def test_a_drop_in_success_fails_although_the_returns_are_the_same(cell, deterministic):
    always = np.ones((len(CELLS), SEEDS), bool)
    fewer = always.copy()
    fewer[cell, 2::4] = False
    (failure, *_) = check(steady(), steady(), successes=(always, fewer), deterministic=deterministic).failures
    assert failure.decided and "regression; failures went from 0% to 2" in failure.detail
    assert check(steady(), steady(), successes=(fewer, always), deterministic=deterministic)
    assert check(steady(), steady(), successes=(None, fewer), deterministic=deterministic)
    assert not check(steady(), steady(), successes=(always, None), deterministic=deterministic)


def test_a_floor_is_not_passed_in_doubt():
    def floor(new, **options):
        return check(new, new, weights="old", min_clean=90, **options).findings[-1]

    late_crashes = steady()
    late_crashes[:, 14::5] = 0
    assert not floor(late_crashes).passed and floor(steady()).passed
    stored = floor(late_crashes, play=False)
    assert not stored.passed and not stored.decided and "give --agent" in stored.detail
    assert floor(late_crashes, play=False, strict=False).passed
    assert floor(steady(200), play=False).passed and floor(steady(90)).passed
    lucky_start = steady(89) + np.resize([20, -20], SEEDS)
    lucky_start[:, :10] += 5
    assert not floor(lucky_start).passed
    assert floor(200 - lucky_start - 20 * (np.arange(SEEDS) < 10)).passed


@pytest.mark.parametrize("play", [True, False])
def test_a_collapsed_worst_case_that_varies_widely_still_cannot_lose_a_quarter(play):
    old = steady() * np.resize([0.1, 0.2, 3], SEEDS)
    old[0] = 3000
    new = old * [[1], [0.75], [0.75], [0.75], [0.75]]
    assert [finding.passed for finding in check(old, new, play, strict=False).findings] == [True, False, False]


@pytest.mark.parametrize("every", [5, 10])
def test_early_failures_count_although_the_mean_is_the_same(every):
    new = steady(100 * every / (every - 1))
    new[:, 3::every] = 0
    finding = check(steady(), new).failures[0]
    assert finding.decided and finding.new >= finding.baseline and "early failures" in finding.detail


def test_early_failures_on_a_fifth_of_the_stored_seeds_fail_although_the_mean_is_the_same():
    new = steady(125)
    new[:, 3::5] = 0
    assert "early failures went from 0% to 20%" in check(steady(), new, play=False, strict=False).failures[0].detail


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

    open_ = verdict(0, strict=False)
    strict = verdict(0)
    far = verdict(21, strict=False)
    assert open_.passed and not strict.passed and not far.passed
    for each in (open_, strict, far):
        assert len(each.undecided) == 3 and each.efforts[0].stop is stop
        assert all(
            "to decide it" in shown and "passed" not in shown for shown in (str(each), each.markdown(), each.junit())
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
        return compare(*runs, strict=False, **limits).findings[-1]

    assert [worst(*kinds).new for kinds in ((None, True), (True, False), (None, None))] == [20, 60, 60]
    assert not worst(True, True, min_worst=30).passed and worst(False, False, min_worst=30).passed


def test_attacks_and_eps_that_the_baseline_never_faced_count_only_for_floors():
    new = steady()
    new[[1, 2, 4]] = 0
    runs = run_of(steady(), eps=(0.2,), attacks=("a",)), run_of(new)
    assert compare(*runs) and not compare(*runs, min_worst=1, strict=False)


@pytest.mark.parametrize(("old", "new", "passes"), [(-4, -5, True), (50, 40, False)])
def test_a_worst_case_near_zero_is_measured_against_the_clean_return(old, new, passes):
    before, after = steady(old), steady(new)
    before[0] = after[0] = 3000
    assert check(before, after).passed == passes
