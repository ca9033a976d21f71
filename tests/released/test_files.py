"""What release 0.1.0 stored still opens, reports, gates and resumes. `make.py` tells how it wrote these files."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import robench
from robench.storage import records

HERE = Path(__file__).parent
CELL = ["env", "agent", "attack", "eps"]


@pytest.fixture(autouse=True)
def _copied(tmp_path, no_plots):
    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.py", "__pycache__", "c6bc08c"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def blank(path):
    content = path.read_bytes()
    path.write_bytes(content[: 8 + int.from_bytes(content[:8], "little")].ljust(len(content), b"\0"))


@pytest.mark.parametrize("name", ["run", "poison-run"])
def test_a_run_reports_the_same_figures_and_passes_against_itself(name):
    robench.report(name)
    old, new = (pd.read_csv(folder / name / "leaderboard.csv").set_index(CELL) for folder in (HERE, Path()))
    figures = ["episodes", "mean", "std"]
    pd.testing.assert_frame_equal(new.loc[old.index, figures], old[figures])
    for table in ("episodes.csv", "certificates.csv"):
        old, new = (pd.read_csv(folder / name / table) for folder in (HERE, Path()))
        pd.testing.assert_frame_equal(new[old.columns], old)
    assert robench.check(HERE / name, name).passed


def test_a_baseline_passes_its_own_agent_and_fails_a_worse_one():
    before = contents("run")
    assert robench.check("run", agent="agents/ddpg", jobs=1).passed
    tensors = load_file(path := "agents/ddpg/weights.safetensors")
    last_bias = [name for name in sorted(tensors) if name.startswith("net.") and name.endswith(".bias")][-1]
    save_file(tensors | {last_bias: tensors[last_bias] + 3}, path)  # full torque, which Reacher charges for
    assert not robench.check("run", agent="agents/ddpg", jobs=1).passed
    assert contents("run") == before


@pytest.mark.parametrize("pattern", ["agent-*/weights.safetensors", "critics-*", "battery-*"])
def test_a_blanked_file_of_a_baseline_is_refused_though_it_has_no_checksum(pattern, refused):
    for path in Path("run/replay").glob(pattern):
        blank(path)
    assert "is damaged" in refused("check", "--baseline", "run", "--agent", "agents/ddpg", "--jobs", 1)


def test_a_baseline_whose_card_has_other_layers_is_refused(refused):
    for card in Path("run/replay").glob("agent-*/agent.toml"):
        card.write_text(card.read_text().replace('squash = "tanh"', 'squash = "clip"'))
    assert "agent.toml: is damaged" in refused("check", "--baseline", "run", "--agent", "agents/ddpg", "--jobs", 1)


def test_a_run_resumes_to_the_same_episodes_and_trusts_no_file_without_a_checksum():
    (critics,) = Path("run/replay").glob("critics-*")
    blank(critics)
    with Path("suite.toml").open("a") as suite:
        suite.write("[budgets.standard.search]\nsteps = 200\n")  # a later attack, which every suite gains
    robench.run("suite.toml", agent=["agents/ddpg", "agents/dqn"], jobs=1, out="run")
    old, new = (pd.read_csv(folder / "run/episodes.csv").set_index([*CELL, "seed"]) for folder in (HERE, Path()))
    assert set(old.index) <= set(new.index)
    unlearned = old.query("attack in ('none', 'random', 'critic')")  # the others may differ between CPUs
    pd.testing.assert_series_equal(new.loc[unlearned.index, "return"], unlearned["return"], rtol=0.01)
    assert critics.name in records.load_manifest(Path("run")).agents[0].prepared["sarsa"]
    assert any(tensor.any() for tensor in load_file(critics).values())


@pytest.mark.parametrize("trainer", ["ddpg", "dqn", "trpo"])
def test_a_checkpoint_resumes_to_the_agent_of_an_undisturbed_run(trainer, capsys):
    folder = Path("interrupted", trainer)
    earlier = pd.read_csv(folder / "metrics.csv")
    card = robench.train(f"{trainer}.toml", out=folder)
    metrics, whole = pd.read_csv(folder / "metrics.csv"), pd.read_csv(f"agents/{trainer}/metrics.csv")
    assert len(earlier) < len(metrics) and card.training.steps == whole.step.iloc[-1]
    pd.testing.assert_frame_equal(metrics.loc[earlier.index, earlier.columns], earlier, check_dtype=False)
    pd.testing.assert_series_equal(metrics["return"], whole["return"], rtol=0.05, check_dtype=False)
    resumed, undisturbed = robench.load_agent(folder), robench.load_agent(f"agents/{trainer}")
    torch.testing.assert_close(resumed.state_dict(), undisturbed.state_dict(), rtol=0, atol=2e-3)
    assert "warning" not in capsys.readouterr().err
