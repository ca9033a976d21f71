"""What a tolerance rests on: the share that is kept, rare crashes, windows, success, scales and earlier results."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import robench
from robench.reporting import shares, tolerances, trials
from robench.specs.faults import FaultRecord
from robench.storage import records
from robench.storage import tolerances as stored
from robench.studies import tolerance as study
from tests.faults import toys
from tests.support import linear

HERE = "tests.faults.test_tolerance_evidence"
DIAL = f"{HERE}:Dial"


class Dial(gym.Env):
    """One step, which pays `gain` times the action plus `offset`. With a `goal`, an action that high is a success."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, gain=1.0, offset=0.0, goal=None):
        self.gain = gain
        self.offset = offset
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1]), {}

    def step(self, action):
        info = {} if self.goal is None else {"is_success": action[0] >= self.goal}
        return np.float32([1]), self.gain * float(action[0]) + self.offset, False, True, info


class Unstable(gym.Env):
    """x grows by a tenth a step unless it is pulled back, and costs its square."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        self.x = 1.0
        self.time = 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x = 1.1 * self.x + float(action[0])
        self.time += 1
        return np.float32([self.x]), -(self.x**2), False, self.time == 40, {}


class Window(robench.Fault):
    levels = (0.1, 0.2, 0.4)
    fails_from = np.inf

    def act(self, action):
        return action * (not 0.25 < self.level < 0.35 and self.level < self.fails_from)


class WindowAndEdge(Window):
    fails_from = 0.9


class Glitch(robench.Fault):
    """From level 1 up, the motor is dead in one episode of twenty."""

    levels = (1,)
    highest = 2

    def begin(self):
        self.dead = self.level >= 1 and self.rng.random() < 0.05

    def act(self, action):
        return action * (not self.dead)


class Crushing(robench.Fault):
    """Above 0.1 it pulls so hard that MuJoCo gives up."""

    levels = (0.1,)

    def configure(self, env):
        env.unwrapped.model.opt.gravity[0] = 1e15 * (self.level > 0.1)


class Cliff(Dial):
    """A dead motor costs twenty times what a good episode earns."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward or -20.0, *rest


class Push(robench.Attack):
    def perturb(self, turn):
        return turn.box.lower


class Slope(Dial):
    """Fails on a share of the seeds that grows slowly as the motor weakens, so that the edge is wide and noisy."""

    def step(self, action):
        lost = 1 - float(action[0])
        draw = np.random.default_rng([self.np_random_seed, int(1e6 * abs(lost))]).random()
        return np.float32([1]), float(draw >= 0.25 * abs(lost) ** 0.2), False, True, {}


def suite_on(env, tables="[faults.weak_motors]", scale=1, name="suite.toml"):
    task = f'{{ env = "{env}", eps = 0.1, scale.state = {scale} }}'
    Path(name).write_text(f'kind = "faults"\ntasks = [{task}]\n{tables}\n')
    return name


def tolerance_of(attack, env=DIAL, agent=None, **options):
    options = {"suite": suite_on(env)} | options
    return robench.tolerance(agent or linear(1), env=env, attack=attack, jobs=1, **options)


@pytest.fixture
def short_scan(monkeypatch):
    monkeypatch.setattr(study, "FEWEST_SCANNED", 1)
    monkeypatch.setattr(study, "MOST_SCANNED", 1)
    monkeypatch.setattr(study, "MOST_CONFIRMING", 1)


@pytest.mark.parametrize(
    ("clean", "random", "least"),
    [
        ([1000], 500, 900),  # what random actions earn is not the agent's
        ([1000], -1e9, 800),
        ([-10], -1e9, -12),
        ([-480], -600, -504),
        ([-10, 10], -1e9, -2),  # a mean of 0 still has a size
        ([0], -1e9, 0),
    ],
)
def test_the_least_return_is_right_for_any_sign_and_any_random_policy(clean, random, least):
    found = shares.least_returns(clean, random, 0.8)
    assert found.mean() == pytest.approx(least)
    assert shares.share_kept(clean, clean, random) == 1
    assert shares.share_kept(found - 1e-3, clean, random) < 0.8
    assert shares.share_kept(found + 1e-3, clean, random) > 0.8


def test_dead_motors_fail_however_bad_a_random_policy_is(short_scan):
    env = f"{HERE}:Unstable"
    assert not robench.check(agent=linear(-0.6), env=env, suite=suite_on(env), min_tolerance={"weak_motors": 1}, jobs=1)
    found = tolerance_of("weak_motors", env, linear(-0.6), episodes=2)
    (row,) = found.table.itertuples()

    def cost(lost):
        pole = 1.1 - 0.6 * (1 - lost)
        return pole**2 / (1 - pole**2)

    assert cost(row.tolerated) <= 1.2 * cost(0) < cost(row.broken)
    expected = [-cost(0), -cost(row.tolerated), -cost(row.broken)]
    assert [row.clean_return, row.tolerated_return, row.broken_return] == pytest.approx(expected, rel=1e-4)
    for shown in (repr(found), Path("results/tolerance/tolerance.html").read_text(encoding="utf-8")):
        assert "-0.3333" in shown and f"{row.tolerated_return:.4g}" in shown


@pytest.mark.parametrize(("crashes", "episodes"), [(0, 300), (3, 40), (16, 17)])
def test_the_bound_is_the_rate_at_which_so_few_crashes_have_a_chance_of_5_percent(crashes, episodes):
    assert binom.cdf(crashes, episodes, trials.highest_rate(crashes, episodes)) == pytest.approx(0.05)


def test_cheap_episodes_show_a_rare_crash(monkeypatch):
    monkeypatch.setattr(study, "MOST_SCANNED", 1)
    (bearable,) = tolerance_of(Glitch).table.itertuples()
    assert (bearable.tolerated, bearable.episodes) == (2, 300)
    assert 0 < bearable.crashes / 300 < bearable.crash_rate_below < 0.1

    found = tolerance_of(Glitch, f"{HERE}:Cliff")
    assert 0.9 < found.found[0].tolerated < 1
    assert "0 of 300, rate at most 1%" in repr(found)


@pytest.mark.parametrize("fault", [WindowAndEdge, Window])
def test_a_window_of_failing_levels_is_found(fault):
    (found,) = tolerance_of(fault, max_episodes=17).found
    assert 0.235 < found.tolerated <= 0.25 < found.broken < 0.265
    assert found.spacing < 0.015


def test_an_answer_that_fails_on_a_noisy_edge_is_followed_by_a_clearly_lower_one(monkeypatch):
    backed_off = []
    back_off = study._Trying.back_off

    def noted(trying, least):
        yield from back_off(trying, least)
        held, broken = stored.bracket(trying.trials)
        confirmed = any(trial.level == held and trial.episodes >= trying.confirming for trial in trying.trials)
        backed_off.append(confirmed or held <= 0.81 * broken)

    monkeypatch.setattr(study._Trying, "back_off", noted)
    monkeypatch.setattr(study, "MOST_SCANNED", 16)
    monkeypatch.setattr(study, "MOST_CONFIRMING", 100)
    found = [tolerance_of("weak_motors", f"{HERE}:Slope", seed=seed).found[0] for seed in (0, 1000)]
    assert backed_off and all(backed_off)
    assert all(0.25 * each.tolerated**0.2 <= 0.2 for each in found)


def test_few_episodes_seldom_let_an_agent_hold_that_falls_just_too_often():
    """The exact chance for 21 episodes, where 21% of all earn nothing."""
    clean = [records.EpisodeRow(DIAL, "agent", None, "none", 0, seed, 1.0, 1, True) for seed in range(21)]
    chance = 0
    for falls in range(6):
        rows = [row._replace(total_reward=float(row.seed >= falls)) for row in clean]
        if trials.trial_of(1, rows, clean, 0, 0.8, searched=False, facts=robench.TaskFacts()).held:
            chance += binom.pmf(falls, 21, 0.21)
    assert 0 < chance < 0.01


def test_a_worst_case_succeeds_only_where_every_attack_lets_it(short_scan, no_plots):
    """The return is always the same, so the lowest episode says nothing of success."""
    task = f'tasks = [{{ env = "{DIAL}", eps = 0.3, scale.state = 1 }}]'
    Path("attacks.toml").write_text(f'attacks = ["{HERE}:Push"]\neps_multiples = [1]\n{task}\n[budgets.standard]')
    options = {"env_args": {"gain": 0, "offset": 5, "goal": 0.8}, "episodes": 2}
    robench.run("attacks.toml", agent=linear(1), env=DIAL, attack=Push, jobs=1, out="run", **options)
    run = records.load(Path("run"))
    assert tolerances.on_grid(run, run.manifest.agents[0], "combined").at_broken.success_rate == 0
    Path("attacks.toml").write_text(Path("attacks.toml").read_text() + "\nsearch.steps = 0\nmore_attacks = []")
    (found,) = tolerance_of("combined", suite="attacks.toml", **options).found
    assert 0.18 < found.tolerated <= 0.2


def test_tolerances_from_before_an_edit_of_the_task_do_not_stay_beside_new_ones(short_scan, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for offset, fault in ((0, "weak_motors"), (0.25, "delay")):
        source = f"from {HERE} import Dial\nclass Task(Dial):\n    def __init__(self): super().__init__(1, {offset})"
        Path("edited_task.py").write_text(source)
        tolerance_of(fault, "edited_task:Task", episodes=2)
        del sys.modules["edited_task"]
    assert [each.attack for each in stored.load(Path("results/tolerance"))] == ["delay"]


def test_the_gate_finds_a_window_too():
    options = {"agent": linear(1), "env": DIAL, "suite": suite_on(DIAL), "jobs": 1}
    assert not robench.check(min_tolerance={f"{HERE}:Window": 0.8}, **options)


def test_the_scan_takes_whole_steps_and_repeats_no_level():
    fault = FaultRecord(parts=(), levels=(1, 2), unit="", meaning="", style="steps")
    assert study.levels_to_scan(fault, [1, 2, 4, 8, 16], 8, 64) == [3, 5, 6, 7]


@pytest.mark.parametrize("gain", [1, 0])
def test_success_counts_where_the_return_hides_it(gain, short_scan, no_plots):
    args = {"gain": gain, "offset": 5, "goal": 0.9}
    (row,) = tolerance_of("weak_motors", env_args=args, episodes=2).table.itertuples()
    assert 0.095 <= row.tolerated <= 0.1 <= row.broken < 0.106
    assert (row.clean_success_rate, row.tolerated_success_rate) == (1, 1)

    suite = suite_on(DIAL, "[faults.weak_motors]\nlevels = [0.05, 0.15]")
    robench.run(suite, agent=linear(1), env=DIAL, env_args=args, jobs=1, out="run")
    run = records.load(Path("run"))
    on_grid = tolerances.on_grid(run, run.manifest.agents[0], "weak_motors")
    assert (on_grid.tolerated, on_grid.at_broken.success_rate) == (0.05, 0)
    assert on_grid.at_broken.kept > 0.8


def test_a_level_at_which_the_simulation_diverges_does_not_hold(short_scan):
    Path("puck.xml").write_text(toys.PUCK)
    (found,) = tolerance_of(Crushing, "tests.faults.toys:Puck", toys.full_thrust(), episodes=2).found
    assert 0.095 <= found.tolerated <= 0.1
    assert "diverged" in found.note


def test_a_search_rules_out_no_crash_rate():
    rows = [records.EpisodeRow(DIAL, "agent", None, "search", 1, seed, 1.0, 1, True) for seed in range(20)]
    assert trials.trial_of(1, rows, rows, 0, 0.8, searched=True, facts=robench.TaskFacts()).crash_rate_below is None


def test_rows_on_two_scales_each_name_their_own(short_scan):
    tolerance_of("noise", suite=suite_on(DIAL, scale=1, name="one.toml"), keep=0.5, episodes=2, max_episodes=2)
    Path("other.py").write_text("from tests.support import linear\ndef agent():\n    return linear(2)")
    tolerance_of("noise", agent="other:agent", suite=suite_on(DIAL, scale=9, name="nine.toml"), max_episodes=2)
    found = stored.load(Path("results/tolerance"))
    header, *rows = tolerances.levels.table(found)
    assert header[-1] == "scale"
    assert len({row[-1] for row in rows}) == 2
    assert pd.read_csv("results/tolerance/tolerance.csv").scale.tolist() == [row[-1] for row in rows]
    assert "scale" not in tolerances.levels.table(found[:1])[0]


def test_an_edited_copy_of_the_built_in_suite_gives_its_scale_to_attacks_too(short_scan):
    suite = suite_on(DIAL, 'name = "mujoco-faults"\n[faults.noise]', scale=3, name="copy.toml")
    noise, attack = tolerance_of(["noise", "random"], suite=suite, episodes=2, max_episodes=2, keep=0.5).found
    assert noise.scale_key == attack.scale_key != ""


def test_the_default_folder_loses_no_tolerance(short_scan):
    def levels_in(folder):
        return pd.read_csv(f"results/{folder}/tolerance.csv").tolerated.tolist()

    first = tolerance_of("weak_motors", episodes=2).found[0].tolerated
    tolerance_of("weak_motors", episodes=2)
    assert not Path("results/earlier").exists()
    second = tolerance_of("weak_motors", episodes=2, env_args={"offset": -0.5}).found[0].tolerated
    assert first != second
    assert (levels_in("earlier/tolerance-1"), levels_in("tolerance")) == ([first], [second])
    tolerance_of("weak_motors", episodes=3, env_args={"offset": -0.5}, seed=7, max_episodes=30)
    assert levels_in("earlier/tolerance-2") == [second]


def test_a_file_of_version_1_opens_whole_and_is_marked():
    played = [{"level": 1.0, "episodes": 20, "kept": 0.89, "held": True}]
    played += [{"level": 2.0, "episodes": 10, "kept": 0.1, "held": False}]
    fault = {"parts": [], "levels": [1.0], "unit": "N", "meaning": "wind"}
    old = {"env": "E", "agent": "a", "attack": "wind", "keep": 0.8, "trials": played, "fault": fault}
    content = {"format_version": 1, "tolerances": [old | {"weights_sha256": ""}]}
    Path("tolerance.json").write_text(json.dumps(content))
    stored.save(Path(), stored.load(Path()))
    (found,) = stored.load(Path())
    assert [trial.model_dump(include=set(played[0])) for trial in found.trials] == played
    assert (found.tolerated, found.broken, found.note) == (1, 2, stored.OUTDATED)
    assert stored.OUTDATED in tolerances.levels.holding(found)
