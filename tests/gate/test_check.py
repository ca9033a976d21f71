import json
import re
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import robench
from robench.attacks import Attack, Stage
from robench.attacks.search.attack import Found
from robench.runner import evaluation
from tests.faults import toys
from tests.support import ROOT, TRACK, linear, save_tracker

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def stored(suite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBENCH_CACHE", str(folder / "cache"))
        patch.setattr("robench.reporting.plots.figures", lambda *_: {})
        robench.run(
            suite, agent=save_tracker(folder / "agent", (1, 0.1)), eps=[1 / 30, 0.1], jobs=1, out=folder / "run"
        )
    return folder / "run"


@pytest.fixture
def check(stored, command):
    """Compares two copies of one run, `old` and `new`, or `old` with what is given."""
    for name in ("old", "new"):
        shutil.copytree(stored, name)
    return lambda *words: command("check", "--baseline", "old", *(words or ["new"]))


def edit(path, change):
    table = pd.read_csv(path)
    (table if (changed := change(table)) is None else changed).to_csv(path, index=False)


def edit_manifest(change):
    content = json.loads(Path("new/run.json").read_text())
    change(content)
    Path("new/run.json").write_text(json.dumps(content))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_nudged_agent_passes_and_also_faces_the_baselines_attacks(check, monkeypatch):
    before = contents("old")
    batches = []
    find_worst = evaluation.find_worst

    def noted(target, problem, hints):
        batches.append(problem.seeds)
        return find_worst(target, problem, hints)

    monkeypatch.setattr(evaluation, "find_worst", noted)
    nudged = save_tracker(Path("nudged"), (1 + 1e-7, 0.1), "other")
    assert check("--agent", nudged, "--jobs", 1, "--alpha", 0.5, "--tolerance", 0.2).code == 0
    assert {len(seeds) for seeds in batches if seeds[0] > 0} == {1}
    as_folders = "results/check", "--out", "other"
    assert [check(*as_folders, *flag).code for flag in ([], ["--strict"], ["--no-strict"])] == [1, 1, 0]
    assert {"sarsa", "sarsa@baseline", "search@baseline"} <= set(pd.read_csv("results/check/episodes.csv").attack)
    assert contents("old") == before


def test_a_fragile_agent_fails_in_every_output_until_it_is_accepted(check):
    words = "--agent", save_tracker(Path("fragile"), (1, 1)), "--jobs", 1
    result = check(*words)
    assert result.code == 1 and re.search(r"FAIL .* worst-case return at eps 0.1 .* regression", result.out)
    failed = [case.get("name") for case in ElementTree.parse("results/check/junit.xml").iterfind(".//failure/..")]
    assert {"clean return", "worst-case return at eps 0.1", "certified l2 at eps 0.1"} <= set(failed)
    assert Path("results/check/summary.md").read_text().count("**FAIL**") == len(failed)
    assert check(*words, "--update-baseline", "--min-clean", 9.9).code == 1
    assert check(*words, "--update-baseline").code == 0
    assert check(*words).code == 0
    assert "@" not in Path("old/episodes.csv").read_text()


class Lucky(Attack):
    """Its preparation succeeds only on an agent whose weights are not round."""

    @classmethod
    def stages(cls, target):
        return [Stage("luck", None, lambda target, _: {"on": (target.policy.net[0].weight[0, :1] != 1).float()})]

    def perturb(self, turn):
        return turn.box.sample(self.prepared["on"].expand_as(turn.box.centre))


@pytest.mark.parametrize("stored_agents", [True, False])
def test_a_luckier_preparation_is_no_regression(suite, stored_agents, monkeypatch):
    monkeypatch.setitem(robench.attacks.ATTACKS, "lucky", Lucky)
    old, new = (save_tracker(Path(f"a{w}"), (w, 0)) if stored_agents else linear(w, 0) for w in (1, 1 + 1e-6))
    robench.run(suite, agent=old, env=TRACK, attack="lucky", eps=0.5, jobs=1, out="old")
    assert robench.check("old", agent=new, jobs=1).passed
    assert set(pd.read_csv("results/check/baseline_episodes.csv").attack) == {"lucky@new"}
    assert not robench.check("old", "results/check", out="plain").passed


def test_a_search_that_a_luckier_preparation_helped_is_no_regression_and_no_cover(suite, monkeypatch):
    """This search only keeps the best episode that it starts from."""
    monkeypatch.setitem(robench.attacks.ATTACKS, "lucky", Lucky)
    monkeypatch.setattr(evaluation, "find_worst", lambda _, problem, hints: Found(problem.known, None))
    unlucky, lucky = linear(1, 0), linear(1 + 1e-6, 0)
    for name, old, new in (("unlucky", unlucky, lucky), ("lucky", lucky, unlucky)):
        robench.run(suite, agent=old, env=TRACK, attack=["lucky", "search"], eps=0.5, jobs=1, out=name)
        assert robench.check(name, agent=new, alpha=0.5, tolerance=0.2, jobs=1, out=f"{name}-check")

    def means(path):
        return pd.read_csv(path).groupby("attack")["return"].mean()

    crossed, borrowed = means("unlucky-check/baseline_episodes.csv"), means("lucky-check/episodes.csv")
    assert crossed["search@new"] == borrowed["search@baseline"] == borrowed["lucky@baseline"] < borrowed["search"] - 1


@pytest.mark.parametrize("following_works", [True, False])
def test_further_seeds_are_followed_or_explored_as_the_first_ones_advise(following_works, monkeypatch):
    find_worst = evaluation.find_worst
    explored = []
    followed = []

    def noted(target, problem, hints):
        (followed if problem.rivals else explored).extend(seed for seed in problem.seeds if seed)
        return (
            Found(problem.known, None) if problem.rivals and not following_works else find_worst(target, problem, hints)
        )

    monkeypatch.setattr(evaluation, "find_worst", noted)
    monkeypatch.setattr(toys.Integrator, "STEPS", 20)
    Path("s.toml").write_text(
        toys.SUITE.replace('kind = "faults"', 'attacks = ["random"]').replace("steps = 500", "steps = 100")
    )
    options = {"env": toys.INTEGRATOR, "attack": "search", "eps": 2, "episodes": 1, "jobs": 1}
    robench.run("s.toml", agent=toys.controller(), out="old", **options)
    verdict = robench.check("old", agent=toys.controller(toys.GAIN + 1e-6), alpha=0.5, tolerance=0.2, jobs=1)
    further = verdict.findings[1].seeds - 1
    assert verdict.passed and further and bool(followed) == following_works
    assert len(explored) == (1 if following_works else 2) * further


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("episodes.csv", lambda table: table.drop(index=20)),
        ("episodes.csv", lambda table: table[table.attack != "sarsa"]),
        ("episodes.csv", lambda table: table[:0]),
        ("episodes.csv", lambda table: table.assign(**{"return": table["return"].mask(table.index == 20)})),
        ("episodes.csv", lambda table: table.assign(**{"return": table["return"].mask(table.index == 2, np.inf)})),
        ("leaderboard.csv", lambda table: table[table.attack != "worst"]),
        ("leaderboard.csv", lambda table: table.assign(mean=np.nan)),
        ("certificates.csv", lambda table: table.assign(l2=np.nan)),
        ("certificates.csv", lambda table: table[1:]),
    ],
)
def test_a_missing_or_non_finite_row_never_passes(check, side, name, change):
    edit(f"{side}/{name}", change)
    result = check()
    assert result.code == {"old": 2, "new": 1}[side] and name in result.out + result.err


def test_an_attack_or_eps_that_was_left_out_fails(check):
    edit_manifest(lambda content: content["agents"][0]["attacks"].remove("sarsa"))
    assert (result := check()).code == 1 and "attack sarsa" in result.out
    edit_manifest(lambda content: content["agents"][0]["eps"].pop())
    assert (result := check()).code == 1 and "eps 0.1" in result.out


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["protocol"].update(action_mode="stochastic"),
        lambda content: content["protocol"].update(seed=3),
        lambda content: content["protocol"].update(units="agent"),
        lambda content: content["protocol"]["budget"]["sarsa"].update(updates=1),
        lambda content: content["protocol"]["budget"].update(search={"steps": 1}),
        lambda content: content["agents"][0]["scale"].update(state=[1, 1]),
        lambda content: content["agents"][0]["task"].update(env="Hopper-v4"),
        lambda content: content["agents"][0]["task"].update(args={"offset": 3}),
    ],
)
def test_another_protocol_is_not_comparable(check, change):
    assert check().code == 0
    edit_manifest(change)
    assert (result := check()).code == 2 and "not comparable" in result.err
    assert "not comparable" in Path("results/check/junit.xml").read_text()


def test_an_agent_on_another_task_is_not_comparable(check):
    assert (result := check("--agent", "Hopper-v5/plain")).code == 2 and "not comparable" in result.err


def test_a_loosened_certificate_fails_past_its_tolerance(check):
    edit("new/certificates.csv", lambda table: table.assign(l2=1.3 * table.l2))
    assert [check().code, check("new", "--certificate-tolerance", 0.4).code] == [1, 0]


@pytest.mark.parametrize("kind", ["bounds", "return"])
def test_a_falsified_certificate_fails_and_is_never_gated_on(check, kind):
    edit_manifest(lambda content: content["agents"][0].update(falsified=kind))
    assert (result := check()).code == 1 and re.search("FAIL .* sound certificates", result.out)
    assert not any(row.new for row in robench.check("old", "new").findings if row.check.startswith("certified"))
    verdict = robench.check("new", "old")
    assert verdict.passed and not any("certified" in finding.check for finding in verdict.findings)
    assert "falsified" in verdict.warnings[0]


def test_an_accepted_run_equals_a_fresh_one_although_it_also_met_the_baselines_attacks(check, suite):
    agent = save_tracker(Path("other"), (1.3, 0.2))
    assert check("--agent", agent, "--jobs", 1, "--update-baseline").code == 0
    robench.run(suite, agent=agent, eps=[1 / 30, 0.1], jobs=1, out="fresh")
    accepted, fresh = (pd.read_csv(f"{folder}/episodes.csv").drop(columns="agent") for folder in ("old", "fresh"))
    assert "search" in set(fresh.attack) and accepted.equals(fresh)


def test_floors(check):
    floors = [
        ("--min-clean", 9),
        ("--min-clean", 9.9),
        ("--min-worst", 9),
        ("--min-worst", "1/30=9"),
        ("--min-worst", "7=0"),
    ]
    assert [check("new", "--no-strict", *floor).code for floor in floors] == [0, 1, 1, 0, 2]


@pytest.mark.parametrize("options", [{"sep": ";", "decimal": ","}, {"decimal": ","}, {"sep": "\t"}])
def test_a_baseline_saved_by_a_spreadsheet_reads_the_same(check, options):
    expected = check().out.replace("-0.0%", "+0.0%")
    for path in Path("old").glob("*.csv"):
        pd.read_csv(path)[::-1].to_csv(
            path, index=False, encoding="utf-8-sig", lineterminator="\r\n", float_format="%.9G", **options
        )
    assert re.sub("action|sarsa(_action)?|, was| +", "", check().out.replace("-0.0%", "+0.0%")) == re.sub(
        "action|sarsa(_action)?|, was| +", "", expected
    )


@pytest.fixture
def run_pytest(pytester, capsys):
    """Runs pytest in this process. Pytester's own way unloads modules afterwards, which torch does not survive."""

    def run(*words):
        capsys.readouterr()
        code = pytest.main(["--import-mode=importlib", "--capture=sys", f"--basetemp={pytester.path}-tmp", *words])
        return pytest.RunResult(code, capsys.readouterr().out.splitlines(), [], 0)

    return run


def test_the_pytest_fixture(check, pytester, run_pytest, tmp_path):
    good, bad = save_tracker(tmp_path / "good", (1, 0.1)), save_tracker(tmp_path / "bad", (1, 1))
    test = "def test_{}(robench_check): robench_check({!r}, agent={!r}, jobs=1)\n"
    pytester.makepyfile("".join(test.format(agent.name, str(tmp_path / "old"), str(agent)) for agent in (good, bad)))
    result = run_pytest()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAIL*worst-case return*"])


def test_the_fixture_makes_a_missing_baseline_only_if_it_meets_the_floors(suite, pytester, run_pytest):
    save_tracker(pytester.path / "agent")
    options = f"agent='agent', suite={str(suite)!r}, attack='random', episodes=3, jobs=1"
    test = "def test_{0}(robench_check, tmp_path): os.chdir(tmp_path); robench_check('{0}', min_clean={1}, {2})\n"
    pytester.makepyfile("import os\n" + test.format("good", 5, options) + test.format("bad", 11, options))
    run_pytest("--robench-update").assert_outcomes(passed=1, failed=1)
    result = run_pytest()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*bad: no baseline here*--robench-update*"])


def test_the_plugin_loads_without_the_classes_that_pytest_6_lacks(monkeypatch):
    for name in ("Parser", "FixtureRequest"):
        monkeypatch.delattr(pytest, name)
    assert "robench_check" in runpy.run_path(str(ROOT / "robench" / "pytest_plugin.py"))
