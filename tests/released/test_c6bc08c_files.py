"""What commit c6bc08c stored still opens whole. `c6bc08c/make.py` tells how it wrote these files."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import robench

RELEASE = Path(__file__).parent / "c6bc08c"
CELL = ["env", "agent", "attack", "eps"]
RUNS = ["run", "fault-run"]


@pytest.fixture(autouse=True)
def _copied(tmp_path, no_plots):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.py", "examples"))


def then_and_now(path):
    return pd.read_csv(RELEASE / path), pd.read_csv(path)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_reports_the_same_figures(name):
    robench.report(name)
    old, new = (table.set_index(CELL) for table in then_and_now(f"{name}/leaderboard.csv"))
    figures = ["episodes", "mean", "std", "failure_rate"]
    pd.testing.assert_frame_equal(new.loc[old.index, figures], old[figures])
    for table in ("episodes.csv", "certificates.csv"):
        old, new = then_and_now(f"{name}/{table}")
        pd.testing.assert_frame_equal(new[old.columns], old)


def test_a_new_page_still_shows_the_explanation_and_the_tolerances():
    for name in RUNS:
        robench.report(name)
    assert "slider.position does most harm" in Path("run/report.html").read_text(encoding="utf-8")
    assert "41.8" in Path("fault-run/report.html").read_text(encoding="utf-8")  # the delay that broke it, in ms


@pytest.mark.parametrize(
    ("name", "row", "fault", "eps"), [("run", "search", None, 0.5), ("fault-run", "push", "push", 0.3)]
)
def test_its_witnesses_open_and_hold(name, row, fault, eps):
    stored = pd.read_csv(f"{name}/episodes.csv").set_index(["attack", "seed"]).loc[row, 1]
    witness = robench.witness(name, "ppo", eps, seed=1, fault=fault)
    assert witness.total == stored["return"]
    assert len(witness.shown) == len(witness.actions) == stored["length"]
    verification = robench.verify(name)
    assert verification.passed, verification
    assert len(verification.checked) == (20 if fault else 4)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_serves_as_a_baseline(name):
    assert robench.check(RELEASE / name, name).passed
    verdict = robench.check(name, agent="ppo", max_episodes=4, jobs=1)
    assert verdict.passed, verdict


def test_a_run_of_faults_resumes_to_the_same_episodes():
    robench.run("faults.toml", agent="ppo", attack=["noise", "delay", "mass"], jobs=1, out="fault-run")
    old, new = (table.set_index([*CELL, "seed"]) for table in then_and_now("fault-run/episodes.csv"))
    pd.testing.assert_series_equal(new["return"], old.loc[new.index, "return"], atol=1)
    assert len(new) == 16


def test_its_tolerances_are_kept_beside_a_new_one():
    robench.tolerance("ppo", suite="faults.toml", attack="mass", max_episodes=4, jobs=1, out="fault-run")
    old, new = (table.set_index("attack") for table in then_and_now("fault-run/tolerance.csv"))
    assert set(new.index) == {"delay", "noise", "mass"}
    levels = ["tolerated", "broken", "unit"]
    pd.testing.assert_frame_equal(new.loc[old.index, levels], old[levels])


def test_a_checkpoint_resumes_to_the_agent_of_an_undisturbed_run(capsys):
    earlier = pd.read_csv("interrupted/metrics.csv")
    card = robench.train("ppo.toml", out="interrupted")
    metrics = pd.read_csv("interrupted/metrics.csv")
    assert len(earlier) < len(metrics)
    assert card.training.steps == 1024
    pd.testing.assert_frame_equal(metrics.loc[earlier.index, earlier.columns], earlier, check_dtype=False)
    resumed = robench.load_agent("interrupted")
    torch.testing.assert_close(resumed.state_dict(), robench.load_agent("ppo").state_dict(), rtol=0, atol=2e-3)
    assert "warning" not in capsys.readouterr().err
