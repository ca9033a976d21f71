"""`check --agent` on a one-step task whose returns the agent sets: more seeds, simulators, and the output folder."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import robench
from robench.gate import Stop
from robench.runner import evaluation
from tests.support import TRACK, linear

TASK = "tests.gate.test_more_seeds:Lottery"


class Lottery(gym.Env):
    """Pays 100 times the action, and noise that the least change of the action draws anew, as a chaotic task does."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first_seed = seed or 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        noise = np.random.default_rng([self.first_seed, int(abs(action[0]) * 1e7)]).normal()
        return np.ones(1, np.float32), 100 * float(action[0]) + 25 * noise, True, False, {}


class Ledge(Lottery):
    """Pays 100 with little noise. An action over 1.5 crashes on a fifth of the seeds, though on none of the first."""

    def step(self, action):
        crashes = action[0] > 1.5 and self.first_seed > 10 and self.first_seed % 5 == 0
        return np.ones(1, np.float32), (100 + np.cos(self.first_seed)) * (not crashes), True, False, {}


pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lottery")
    suite = folder / "suite.toml"
    suite.write_text(
        f'attacks = ["action"]\neps_multiples = [1]\n[[tasks]]\nenv = "{TASK}"\neps = 0.1\nscale.state = [1]'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robench.reporting.plots.figures", lambda *_: {})
        robench.run(suite, agent=linear(1), env=TASK, attack="action", jobs=1, out=folder / "run")
    return folder / "run"


@pytest.fixture
def check(stored):
    shutil.copytree(stored, "old")
    return lambda weight, **options: robench.check("old", agent=linear(weight), jobs=1, **options)


def test_both_sides_play_the_same_further_seeds_until_it_is_decided(check):
    verdict = check(0.8)
    clean, more = verdict.findings[0], pd.read_csv("results/check/more_episodes.csv")
    assert not clean.passed and clean.decided and clean.seeds > 10
    for side, folder, mean in (("baseline", "old", clean.baseline), ("new", "results/check", clean.new)):
        played = pd.concat([pd.read_csv(f"{folder}/episodes.csv"), more[more.side == side]])
        assert list(played[played.attack == "none"].seed) == list(range(clean.seeds))
        assert played[played.attack == "none"]["return"].mean() == pytest.approx(mean)
    assert verdict.efforts[0].new_episodes == len(played) and f"used {len(played)} episodes" in str(verdict)

    assert check(1).passed and not Path("results/check/more_episodes.csv").exists()


def test_a_nudged_agent_passes_on_more_seeds_and_is_undecided_without_them(check):
    verdict = check(1 + 1e-6)
    assert verdict.passed and verdict.findings[1].seeds > 10
    assert check(1 + 1e-6, max_episodes=10).efforts[0].stop is Stop.CAP
    shutil.rmtree("old/replay")
    verdict = check(1 + 1e-6)
    assert not verdict.passed and verdict.undecided and verdict.efforts[0].stop is Stop.NO_WEIGHTS


def test_a_module_of_another_shape_can_pass_although_the_baselines_cannot_be_rebuilt():
    ledge = "tests.gate.test_more_seeds:Ledge"
    Path("s.toml").write_text(f'tasks = [{{ env = "{ledge}", eps = 1, scale.state = 1 }}]\nfaults.delay.levels = [1]')
    robench.run("s.toml", agent=linear(1), env=ledge, jobs=1, out="old")
    good, crashing = (robench.check("old", agent=torch.nn.Sequential(linear(w), linear(1)), jobs=1) for w in (1, 2))
    assert good.passed and all(each.seeds >= 24 and "best episode" in each.detail for each in good.findings)
    assert not crashing.passed and crashing.efforts[0].stop is Stop.NO_WEIGHTS


def test_on_another_simulator_the_baselines_agent_is_played_again(check):
    """The old simulator paid 50 less, which would let a far worse agent pass."""
    episodes, manifest = pd.read_csv("old/episodes.csv"), json.loads(Path("old/run.json").read_text())
    episodes.assign(**{"return": episodes["return"] - 50}).to_csv("old/episodes.csv", index=False)
    manifest["versions"]["mujoco"] = "0.9"
    Path("old/run.json").write_text(json.dumps(manifest))
    assert not check(0.6)
    verdict = check(1)
    assert verdict.passed and verdict.findings[0].baseline == verdict.findings[0].new
    assert "mujoco 0.9" in verdict.warnings[0] and "played again" in verdict.warnings[0]

    as_folders = robench.check("old", check(1.2) and "results/check", out="other")
    assert len(as_folders.undecided) == 2 and "mujoco 0.9" in as_folders.warnings[0]


@pytest.mark.parametrize("shift", [1000, -50])
def test_a_baseline_of_another_release_is_played_again(check, shift):
    """Its stored returns would fail the same agent, or let a far worse one pass."""
    episodes = pd.read_csv("old/episodes.csv")
    episodes.assign(**{"return": episodes["return"] + shift}).to_csv("old/episodes.csv", index=False)
    assert check(1).passed == (shift < 0)
    manifest = json.loads(Path("old/run.json").read_text())
    manifest["versions"]["robench"] = "0.1.0"
    Path("old/run.json").write_text(json.dumps(manifest))
    assert not check(0.6) and check(1)
    replayed = pd.read_csv("results/check/baseline_episodes.csv")
    assert list(replayed["return"]) == pytest.approx(list(episodes["return"]))


def test_a_floor_gets_more_seeds_with_or_without_a_baseline(check, stored):
    """The mean is 100, with a standard deviation of 25."""
    alone = {"agent": linear(1), "env": TASK, "suite": stored.parent / "suite.toml", "jobs": 1}
    for verdict in (check(1, min_clean=85), robench.check(min_clean=85, **alone)):
        (floor,) = (finding for finding in verdict.findings if finding.check.startswith("floor"))
        assert verdict.passed and floor.seeds > 10
    assert not robench.check(min_clean=105, **alone)
    (doubt,) = robench.check(None, "old", min_clean=85).failures
    assert not doubt.decided


def test_further_seeds_of_a_searched_fault_are_searched_alone(monkeypatch):
    Path("faults.toml").write_text(
        f'tasks = [{{ env = "{TRACK}", eps = 0.1, scale.state = 1 }}]\n'
        "faults.action_attack.levels = [0.05]\n"
        "budgets.standard = { episodes = 2, search.steps = 20, sarsa = { steps = 200, updates = 2, trials = 1 } }"
    )
    robench.run("faults.toml", agent=linear(1, 0), env=TRACK, jobs=1, out="old")
    searched = []
    problem = evaluation.Problem

    def noted(*arguments, **options):
        searched.append(problem(*arguments, **options))
        return searched[-1]

    monkeypatch.setattr(evaluation, "Problem", noted)
    assert robench.check("old", agent=linear(1 + 1e-6, 0), alpha=0.5, tolerance=0.2, jobs=1)
    assert {len(each.seeds) for each in searched if each.seeds[0] > 0} == {1}


def test_the_default_folder_loses_no_run(check):
    check(1)
    first = Path("results/check/episodes.csv").read_text()
    check(1)
    assert not Path("results/earlier").exists()
    check(0.5)
    assert Path("results/earlier/check-1/episodes.csv").read_text() == first


def test_a_run_that_another_command_put_in_the_checks_folder_is_kept(check, stored):
    check(1, out="mine")
    check(0.5, out="mine")
    assert not Path("earlier").exists()
    robench.run(stored.parent / "suite.toml", agent=linear(2), env=TASK, attack="action", jobs=1, out="mine")
    theirs = Path("mine/episodes.csv").read_text()
    check(1, out="mine")
    assert Path("earlier/mine-1/episodes.csv").read_text() == theirs


@pytest.mark.parametrize("name", ["summary.md", "junit.xml", "baseline_episodes.csv", "more_episodes.csv", "tables.md"])
def test_a_file_that_robench_did_not_write_is_never_destroyed(check, name):
    Path("mine").mkdir()
    Path("mine", name).write_text(notes := "## robench check notes")
    with pytest.raises(robench.InputError, match=name):
        check(1, out="mine")
    assert Path("mine", name).read_text() == notes
