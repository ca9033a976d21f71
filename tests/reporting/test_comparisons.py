"""Differences between methods, and what a merge says of runs that differ."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import robench
from robench import stats
from robench.reporting import comparisons, paper, tables, text
from robench.reporting.merging import merge
from robench.specs.faults import FaultRecord
from robench.specs.manifest import AgentRecord, Manifest
from robench.specs.suite import load_suite
from robench.specs.task import Task
from robench.storage.records import EpisodeRow, Run
from robench.studies.request import RunOptions
from scripts import comparison_errors

pytestmark = pytest.mark.usefixtures("no_plots")
SPREAD = np.array([-40.0, -10, 0, 15, 35])


def run_of(means, release=robench.__version__, episodes=2, **faced):
    """Make a run in which each method's training seeds have these attacked means, and all clean returns are alike."""
    settings = RunOptions(episodes=episodes).settings(load_suite("mujoco-linf")).model_copy(update={"bounds": ()})
    records = []
    rows = []
    for method, own in means.items():
        for seed, mean in enumerate(own):
            labels = {"agent": f"{method}-{seed}", "method": method, "train_seed": seed, "task": Task(env="Hopper-v5")}
            record = AgentRecord(**labels | {"eps": (0.1,), "attacks": ("random",)} | faced)
            records.append(record)
            for (attack, eps), total in [(("none", 0.0), 3000.0 + seed), *((cell, mean) for cell in record.cells)]:
                rows += [EpisodeRow(*record.key, seed, attack, eps, each, total, 9) for each in range(episodes)]
    manifest = Manifest(protocol=settings, agents=tuple(records), versions={"robench": release})
    return Run(manifest, rows, [], Path("-".join(means)))


def bold_in_last_column(run):
    table = paper.latex(run).split(r"\midrule")[1].split(r"\bottomrule")[0]
    rows = [line.split(" & ") for line in table.strip().splitlines()]
    return [row[0] for row in rows if "textbf" in row[-1]]


def test_the_statistic_is_welchs_with_the_smaller_samples_freedom():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 20)) * [[1], [3]] + [[2.5], [0]]
    welch = scipy.stats.ttest_ind(ours, theirs[:15], equal_var=False)
    found = stats.difference(ours, theirs[:15], comparisons=3)
    assert found.p == pytest.approx(3 * 2 * scipy.stats.t.sf(abs(welch.statistic), 14), rel=1e-4)
    assert 3 * welch.pvalue < found.p < 1
    interval = scipy.stats.t.interval(1 - 0.05 / 3, 14, found.value, found.value / welch.statistic)
    assert (found.ci_low, found.ci_high) == pytest.approx(interval, rel=1e-4)


def test_runs_without_any_spread_are_no_proof():
    assert stats.difference([500, 500], [9, 9]) == (491, None, None, 1 / 8)
    assert stats.difference([0.1] * 3, [0.1] * 5).p == 1
    assert stats.difference([1000] * 3, [125, 160, 111], comparisons=2) == (868, None, None, 1 / 16)
    assert stats.difference([1000] * 5, [125, 160, 111, 130, 140], comparisons=2).ci_low > 0


@pytest.mark.parametrize("returns", comparison_errors.PROMISED.values(), ids=comparison_errors.PROMISED)
def test_equal_methods_differ_in_at_most_6_percent_of_tables(returns):
    for seeds in comparison_errors.SEEDS:
        assert comparison_errors.error_rate(returns, seeds, width=4, tables=2000) <= 0.06, seeds


def test_true_differences_are_found():
    assert comparison_errors.gap_found(seeds=5, comparisons=2) < 3.2
    assert comparison_errors.gap_found(seeds=10, comparisons=30) < 3


def test_the_simulation_calls_what_the_file_does():
    methods = np.random.default_rng(0).normal(size=(2, 20, 2, 5)) + np.reshape([2.2, 0], (2, 1, 1, 1))
    methods[:, :, 0] = 3000 + np.arange(5)  # the clean returns
    verdicts = []
    for ours, theirs in zip(*methods[:, :, 1], strict=True):
        _, attacked = comparisons.rows(run_of({"a": ours, "b": theirs}))
        assert (attacked.p < 0.05) == (attacked.ci_low > 0)
        verdicts.append(attacked.p < 0.05)
    assert verdicts == comparison_errors.called(list(methods)).tolist() and 0 < sum(verdicts) < 20


def test_the_best_and_all_that_cannot_be_told_from_it_are_bold():
    run = run_of({"a": 247 + SPREAD, "b": 233 + 2 * SPREAD, "low": 20 + SPREAD, "lone": [240]})
    assert bold_in_last_column(run) == ["a", "lone-0", "b"]
    assert text.differences(run).rows[-1] == ["Hopper-v5", "eps 0.1", "a, b, lone", "low"]
    merge([run], Path("out"))
    found = pd.read_csv("out/comparisons.csv").query("eps > 0").set_index(["method", "other"])
    assert found.difference["a", "b"] == pytest.approx(14)
    assert found.p["a", "low"] == pytest.approx(stats.difference(247 + SPREAD, 20 + SPREAD, comparisons=6).p)
    assert found.loc[("a", "lone"), ["ci_low", "ci_high", "p"]].isna().all()
    assert 'id="differences"' in Path("out/report.html").read_text(encoding="utf-8")


def test_episodes_do_not_stand_in_for_training_seeds():
    run = run_of({"a": [2000], "b": [10]}, episodes=50)
    assert [row.p for row in comparisons.rows(run)] == [None, None]
    assert "not the methods that trained them" in paper.latex(run)


def test_single_agents_are_bold_unless_their_episodes_tell_them_from_the_best():
    run = run_of({"a": [247], "b": [233], "low": [20]}, episodes=5)
    spread = [row._replace(total_reward=row.total_reward + SPREAD[row.seed]) for row in run.episodes]
    assert bold_in_last_column(replace(run, episodes=spread)) == ["a-0", "b-0"]


def test_agents_of_one_seed_are_not_independent_runs():
    run = run_of({"a": 900 + SPREAD, "b": 20 + SPREAD})
    records = tuple(record.model_copy(update={"train_seed": 0}) for record in run.manifest.agents)
    run = replace(run, manifest=run.manifest.model_copy(update={"agents": records}))
    assert {row.p for row in comparisons.rows(run)} == {None}


def test_methods_are_compared_under_faults_too():
    delay = FaultRecord(parts=(), levels=(1, 2), unit="steps", meaning="delay")
    run = run_of({"a": 900 + SPREAD, "b": 20 + SPREAD}, eps=(), attacks=("delay",), faults={"delay": delay})
    assert [(row.attack, row.eps) for row in comparisons.rows(run) if row.p < 0.05] == [("delay", 1), ("delay", 2)]
    assert bold_in_last_column(run) == ["a"]


def test_a_users_own_comparisons_are_kept():
    Path("out").mkdir()
    Path("out/comparisons.csv").write_text("mine")
    with pytest.raises(robench.InputError, match=r"comparisons\.csv"):
        merge([run_of({"a": [1]})], Path("out"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"episodes": 3}, r"differ in --episodes \(2 against 3\)"),
        ({"eps": (0.2,)}, r"differ in --eps \(0.1 against 0.2\)"),
        ({"attacks": ("action",)}, r"differ in the attacks \(random against action\)"),
        ({"scale": {"state": (2.0,)}}, "differ in the scale of eps"),
    ],
)
def test_a_merge_that_fails_names_the_cause(change, cause):
    with pytest.raises(robench.NotComparableError, match=cause):
        merge([run_of({"a": [1]}), run_of({"b": [1]}, **change)], Path("out"))


def test_the_scale_of_inputs_that_an_agent_never_sees_does_not_stop_a_merge():
    seeing = run_of({"a": [1]}, scale={"state": (1.0, 2.0, 3.0)})
    task = Task(env="Hopper-v5", wrappers=[{"kind": "zeroed_inputs", "inputs": (2, 3)}])
    blind = run_of({"b": [1]}, scale={"state": (1.0, 2.0, 0.0)}, task=task)
    assert len(merge([seeing, blind], Path("out")).manifest.agents) == 2
    for other in ({"scale": {"state": (1.0, 4.0, 0.0)}, "task": task}, {"scale": {"state": (1.0, 2.0, 0.0)}}):
        with pytest.raises(robench.NotComparableError, match="the scale of eps"):
            merge([seeing, run_of({"b": [1]}, **other)], Path("refused"))


def test_agents_that_other_releases_measured_are_not_ranked_together():
    merged = merge([run_of({"new": 20 + SPREAD}), run_of({"old": 900 + SPREAD}, release="0.0.1")], Path("out"))
    assert [agent.rank for agent in tables.standings(merged)["Hopper-v5"]] == [None] * 5 + [1, 2, 3, 4, 5]
    assert comparisons.rows(merged) == [] and merged.manifest.versions["robench"] == "0.0.1"
    for name in ("tables.md", "tables.tex", "report.html"):
        content = Path("out", name).read_text(encoding="utf-8")
        assert "(robench 0.0.1)" in content and "only within a release" in content
    alone = merge([merged.select(lambda record: record.method == "new")], Path("alone"))
    assert alone.manifest.versions["robench"] == robench.__version__ and alone.manifest.agents[0].release is None
