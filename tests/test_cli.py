import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import ROOT, SUITE, save_tracker


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --suite nope", "unknown suite 'nope'"),
        ("run --env Reacher-v5 --attack nope", "unknown attack 'nope'"),
        ("run --env Hoper-v5", "unknown task 'Hoper-v5'"),
        ("run --env Swimmer-v5", "no agent for Swimmer-v5"),
        ("run --agent nope", "unknown agent 'nope'"),
        ("run --agent nope.module:make --env Hopper-v5", "cannot import"),
        ("run --budget nope", "unknown budget 'nope'"),
        ("run --eps -0.1", "eps must be"),
        ("run --eps nan", "eps must be"),
        ("run --eps 1/0", "eps must be"),
        ("run --episodes 0", "episodes is 0"),
        ("run --episodes 1000000000", "10000"),
        ("run --episodes many", "--episodes"),
        ("run --jobs 0", "--jobs"),
        ("run --nope", "--nope"),
        ("run --agent Hopper-v5/plain --env Walker2d-v5", "shape (11,)"),
        ("run --agent Hopper-v5/plain --env-arg nope=1", "nope"),
        ("run --agent Hopper-v5/plain --stochastic", "no action distribution"),
        ("certify --agent Hopper-v5/plain --eps 0.1 --method nope", "unknown bound method"),
        ("check --baseline nope", "either"),
        ("check --baseline nope other", "no finished run"),
        ("report nope", "no finished run"),
        ("list nope", "agents"),
    ],
)
def test_bad_options_get_one_line_before_any_episode(words, cause, refused):
    assert cause in refused(*words.split())
    assert not Path("results").exists() or words == "check --baseline nope other"  # its summaries give the error


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("eps_multiples", "eps_multiple", "did you mean 'eps_multiples'"),
        ("eps = 0.1", "eps = nan", "eps must be"),
        ("eps = 0.1", "eps = 0,1", "not valid TOML"),
        ('"random"', '"nope"', "unknown attack"),
        ("tests.support:Track", "Nope-v0", "unknown task"),
        ("state = [1, 2]", "state = [1, 2, 3]", "2 inputs"),
        ("state = [1, 2]", "state = [0, 0]", "zero everywhere"),
        ("attacks", "format_version = 2\nattacks", "upgrade robench"),
    ],
)
def test_a_bad_suite_file_is_named(old, new, cause, refused):
    Path("suite.toml").write_text(SUITE.replace(old, new, 1))
    line = refused("run", "--suite", "suite.toml", "--agent", save_tracker(Path("agent")))
    assert cause in line and "suite.toml" in line


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "truncated"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (lambda path: save_file({"other": torch.ones(1)}, path), "not this agent's weights"),
        (lambda path: shutil.copy(ROOT / "agents/Reacher-v5/plain/weights.safetensors", path), "not this agent's"),
        (lambda path: save_tracker(path.parent, (float("nan"), 0)), "NaN"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_damaged_weights_are_named(damage, cause, refused):
    damage(save_tracker(Path("agent")) / "weights.safetensors")
    line = refused("run", "--agent", "agent")
    assert cause in line and "weights.safetensors" in line


@pytest.mark.parametrize(
    ("what", "name"),
    [("agents", "Hopper-v5/convex"), ("suites", "mujoco-linf"), ("attacks", "sarsa_action"), ("recipes", "paper-sgld")],
)
def test_list(what, name, command):
    assert name in command("list", what).out


def test_help_and_the_pytest_plugin_import_nothing_heavy():
    script = """
import sys, robench.pytest_plugin
assert not {"numpy", "pydantic", "typer"} & set(sys.modules)
import robench.cli, robench.api.checking, robench.api.results
assert not {"torch", "gymnasium", "matplotlib", "pandas"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
