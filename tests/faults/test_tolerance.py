"""`tolerance`, `explain` and the gate, on a system with a known delay margin and a known critical sensor."""

import math
from pathlib import Path

import pandas as pd
import pytest

import robench
from robench.specs.faults import FaultRecord
from robench.storage.tolerances import Trial
from robench.studies import tolerance as study
from robench.studies.tolerance import next_level
from tests.faults import toys
from tests.faults.toys import earliest_fall

AGENT = ["--agent", "tests.faults.toys:controller", "--env", toys.INTEGRATOR, "--jobs", "1"]
SUITE = toys.SUITE.replace("steps = 500", "steps = 200")
ATTACKS = SUITE.replace('kind = "faults"', 'attacks = ["action"]\neps_multiples = [0.4, 0.8]')


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    """Search, confirm and scan briefly. test_tolerance_evidence.py has the real budgets."""
    monkeypatch.setattr(study, "CONFIRMING_STEPS", 0)
    monkeypatch.setattr(study, "MOST_SCANNED", 4)
    monkeypatch.setattr(toys, "SUITE", SUITE)


@pytest.fixture
def short_episodes(monkeypatch):
    """Only a delay needs long ones, in which its swings can grow."""
    monkeypatch.setattr(toys.Integrator, "STEPS", 30)


def delay_margin(gain):
    return max(delay for delay in range(20) if gain < 2 * math.sin(math.pi / (4 * delay + 2)))


@pytest.mark.parametrize("offset", [0, -5])
def test_tolerance_finds_the_delay_margin_and_the_largest_error(sheet, command, offset):
    suite = sheet(
        '[sensors.x]\nplaces = [1]\nunit = "rad"\n[faults.delay]\n[faults.bias]\nsensors = ["x"]\nlevels = [0.3]'
    )
    result = command(
        "tolerance", "--suite", suite, *AGENT, "--env-arg", f"offset={offset}", "--keep", 0.8, "--out", "out"
    )
    assert result.code == 0, result.err
    table = pd.read_csv("out/tolerance.csv")
    assert list(table.columns[:7]) == ["env", "agent", "attack", "keep", "tolerated", "broken", "unit"]
    delay, bias = table.itertuples()
    assert (delay.tolerated, delay.broken, delay.unit) == (delay_margin(toys.GAIN), 4, "steps")
    assert 0.9 < bias.tolerated <= 1 < bias.broken < 1.1
    assert (
        f"keeps 80% up to 3 steps (24 ms) of sensor delay, or {bias.tolerated:g} rad of worst sensor offset"
        in result.out
    )


def test_tolerance_takes_observation_attacks_too_and_keeps_earlier_rows():
    Path("attacks.toml").write_text(ATTACKS)
    options = {"env": toys.INTEGRATOR, "suite": "attacks.toml", "jobs": 1, "out": "out"}
    (search,) = robench.tolerance(toys.controller(), attack="search", **options).found
    assert 0.9 < search.tolerated <= 1 < search.broken < 1.1
    robench.tolerance(toys.controller(), attack=["action_delay", "mass"], **options)
    table = pd.read_csv("out/tolerance.csv").set_index("attack")
    assert table.tolerated[["search", "action_delay"]].tolist() == [search.tolerated, 3]
    assert table.note["mass"].startswith("not applicable")
    assert math.isnan(table.tolerated["mass"])


def test_seeds_are_added_until_a_level_is_decided_and_doubt_does_not_hold(sheet):
    options = {"env": toys.INTEGRATOR, "suite": sheet("[faults.noise]\nlevels = [0.4]"), "jobs": 1}
    (found,) = robench.tolerance(toys.controller(), episodes=5, max_episodes=20, **options).found
    assert {trial.episodes for trial in found.trials if trial.held is None} == {20}
    assert 5 in {trial.episodes for trial in found.trials}
    assert all(trial.held for trial in found.trials if trial.level <= found.tolerated)
    # x has a spread of half the noise's, so a fifth of the return is lost at about three of those from the edge.
    assert 0.5 < found.tolerated < 0.75


def test_a_few_lucky_episodes_do_not_show_a_tolerance(sheet, short_episodes):
    """Three episodes in a row go well with a chance of 0.34, where 30% fail and the agent keeps about 70%."""
    options = {"env": toys.INTEGRATOR, "suite": sheet(), "jobs": 1, "attack": toys.Rare}
    for seed in (0, 100):
        (found,) = robench.tolerance(toys.controller(), seed=seed, max_episodes=40, **options).found
        assert found.tolerated < 0.25
        assert all(trial.episodes >= 17 for trial in found.trials if trial.level == found.tolerated)


def test_a_low_limit_on_episodes_does_not_cut_the_confirmation_short(sheet):
    options = {"env": toys.INTEGRATOR, "suite": sheet(), "jobs": 1, "attack": "delay"}
    (found,) = robench.tolerance(toys.controller(), episodes=3, max_episodes=4, **options).found
    (answer,) = (trial for trial in found.trials if trial.level == found.tolerated)
    assert answer.episodes == 17


def test_the_page_shows_a_tolerance_only_beside_a_run_under_the_same_conditions(played, sheet):
    played("[faults.delay]\nlevels = [1]")
    options = {"env": toys.INTEGRATOR, "suite": sheet(), "jobs": 1, "out": "run"}
    for args, shown in (({"offset": 1}, False), ({}, True)):
        robench.tolerance("tests.faults.toys:controller", env_args=args, **options)
        assert ("3 steps (24 ms)" in Path("run/report.html").read_text()) == shown


def test_sparse_has_the_tasks_eps_whatever_eps_the_baseline_had(no_plots, short_episodes):
    Path("attacks.toml").write_text(ATTACKS)
    robench.run("attacks.toml", agent=toys.controller(), env=toys.INTEGRATOR, eps=0.01, jobs=1, out="run")
    (failure,) = robench.check("run", agent=toys.controller(), min_tolerance={"sparse": 0.5}, jobs=1).failures
    assert "sparse" in failure.check


@pytest.mark.parametrize("limit", [0, 0.004, 0.3, 0.99, 5])
@pytest.mark.parametrize("style", ["plain", "steps"])
def test_bisection_brackets_any_limit(limit, style):
    whole = style == "steps"
    fault = FaultRecord(parts=(), levels=(0.1, 0.2), unit="", meaning="", style=style, highest=1)
    if whole:
        fault, limit = fault.model_copy(update={"levels": (1, 4), "highest": 100}), 100 * limit
    trials = []
    while (level := next_level(fault, trials, 0.8)) is not None:
        trials.append(Trial(level=level, episodes=1, kept=0, held=level <= limit))
    held = max((trial.level for trial in trials if trial.held), default=0)
    broken = min((trial.level for trial in trials if not trial.held), default=None)
    assert len(trials) < 32
    if broken is None:
        assert held == fault.highest
    else:
        assert broken == held + 1 if whole else broken <= max(1.05 * held, 0.1 / 64)


@pytest.mark.parametrize("suite", ["attacks", "faults"])
def test_explain_finds_the_critical_sensor_and_the_last_step_of_recovery(sheet, command, suite, short_episodes):
    Path("attacks.toml").write_text(ATTACKS)
    sheet("[faults.error]\nlevels = [0.6, 1.2]")
    assert command("run", "--suite", f"{suite}.toml", *AGENT, "--out", "run").code == 0
    (found,) = robench.explain("run", jobs=1).found
    assert (found.eps, found.failure_rate, found.clean_failure_rate) == (1.2, 1, 0)
    critical, *others = found.groups
    assert (critical.group, critical.only, critical.protected) == ("input_1", found.loss, 0)
    assert [(other.only, other.protected) for other in others] == [(0, found.loss)] * 2
    fall = min(earliest_fall(seed, 1.2) for seed in range(3))
    assert (found.worst.length, found.worst.last_recovery) == (fall, fall - 1)  # the controller always pulls back

    (folder,) = Path("run/explain").glob("*/controller*")
    curve = pd.read_csv(folder / "survival.csv").groupby("episodes").not_fallen.last()
    assert sorted(curve) == [0, 1, 1]
    steps = pd.read_csv(folder / "episode.csv").query("episode == 'worst'")
    assert steps["perturbation input_1"].tolist() == pytest.approx([-1.2] * fall, abs=1e-4)
    assert "input_1 does most harm alone" in Path("run/report.html").read_text()
    assert command("run", "--suite", f"{suite}.toml", *AGENT, "--episodes", 2, "--out", "run").code == 0
    assert "does most harm" not in Path("run/report.html").read_text()  # it explains other episodes


def test_explain_needs_no_witnesses_and_tells_motors_apart(played):
    played("[faults.action_delay]\nlevels = [6]\n[faults.tilt]\nfault = 'tests.faults.toys:Drifting'")
    for path in Path("run/witnesses").glob("*.npz"):
        path.unlink()
    (found,) = robench.explain("run", attack="action_delay", jobs=1).found
    assert (found.parts, found.groups, found.worst.fell) == ("motors", (), True)
    with pytest.raises(robench.InputError, match="unknown fault 'mass'"):
        robench.explain("run", attack="mass")


def test_floors_alone_need_no_baseline(sheet, command, no_plots):
    def check(*words):
        return command("check", "--suite", sheet(), *words)

    assert check(*AGENT, "--min-tolerance", "delay=3", "--min-tolerance", "bias=0.9").code == 0
    failed = check(*AGENT, "--min-tolerance", "delay=4")
    assert (failed.code, "keeps 80% at 4 steps (32 ms) of delay" in failed.out) == (1, True)
    assert "<failure" in Path("results/check/junit.xml").read_text()
    assert check(*AGENT, "--min-tolerance", "delay=4", "--keep", 0.05).code == 0
    assert check(*AGENT, "--min-tolerance", "mass=0.1").code == 1  # it cannot apply, so it is not shown to hold
    assert [check(*AGENT, "--min-clean", floor).code for floor in (100, 121)] == [0, 1]
    assert [check(*AGENT, "--min-worst", floor).code for floor in ("2=100", "4=120")] == [0, 1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["check", *AGENT], "nothing to check against"),
        (["check", *AGENT, "--min-tolerance", "delay"], "NAME=LEVEL"),
        (["check", *AGENT, "--min-tolerance", "delay=-1"], "min_tolerance.delay"),
        (["check", *AGENT, "--min-tolerance", "delay=16ms"], "bare number"),
        (["check", *AGENT, "--min-tolerance", "dealy=1"], "unknown attack or fault 'dealy'"),
        (["check", *AGENT, "--min-clean", "1", "--update-baseline"], "need a baseline"),
        (["tolerance", *AGENT, "--keep", "80"], "write 0.8 for 80%"),
        (["explain", "nowhere"], "no finished run"),
    ],
)
def test_bad_options_get_one_line(refused, words, cause):
    assert cause in refused(*words)


def test_tolerance_leaves_a_users_file_alone(sheet, command):
    Path("tolerance.csv").write_text("mine")
    result = command("tolerance", "--suite", sheet(), *AGENT, "--out", ".")
    assert (result.code, Path("tolerance.csv").read_text()) == (2, "mine")


def test_a_run_of_faults_serves_as_a_baseline(played, command):
    played("[faults]\ndelay.levels = [1, 3]\nnoise.levels = [0.3]\nbias.levels = [0.9]", episodes=5)
    assert command("check", "--baseline", "run", *AGENT, "--min-tolerance", "action_delay=3").code == 0
    assert command("check", "--baseline", "run", *AGENT, "--min-tolerance", "action_delay=4").code == 1
    verdict = robench.check("run", agent=toys.nervous_controller(), jobs=1)
    assert "return under delay at 3 steps (24 ms)" in [finding.check for finding in verdict.failures]
    assert [
        command("check", "run", "--no-strict", "--min-tolerance", f"delay={level}").code for level in (2, 3, 4)
    ] == [0, 0, 2]
    assert command("check", "--baseline", "run", "run").code == 0

    played("[faults.delay]\nlevels = [1]", episodes=5, out="fewer")
    assert robench.check("run", "fewer").failures[0].check == "missing results"
    played('[faults.delay]\nlevels = [1, 3]\nsensors = ["input_0"]', episodes=5, out="easier")
    with pytest.raises(robench.NotComparableError, match="other settings"):
        robench.check("run", "easier")


def test_the_gate_adds_seeds_to_a_noisy_fault(played):
    played("[faults.noise]\nlevels = [0.75]", episodes=3)
    verdict = robench.check("run", agent=toys.controller(0.6), jobs=1)
    (failure,) = verdict.failures
    assert failure.check.startswith("return under noise")
    assert failure.seeds > 3
