"""`robench verify` on the tables and the clean episodes of a run."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from torch import nn

import robench
from robench.certificates.branching import open_episode
from robench.errors import UnstableError
from robench.rollout import Episode, play, repeating, verification
from robench.storage.witnesses import Witness
from tests.support import linear


class Clock(gym.Env):
    """Pays the action, and shows the time in one array that it reuses."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-100, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = np.zeros(1, np.float32)
        self.bonus = self.np_random.random()
        return self.now, {}

    def step(self, action):
        self.now += 1
        return self.now, float(action[0]) + self.bonus, False, bool(self.now[0] == 20), {"is_success": False}


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verified")
    suite = f'tasks = [{{ env = "{__name__}:Clock", eps = 1, scale.state = 1 }}]\nfaults.delay.levels = [1]'
    (folder / "suite.toml").write_text(suite)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robench.reporting.plots.figures", lambda *_: {})
        robench.run(folder / "suite.toml", agent=linear(1), env=Clock, episodes=3, jobs=1, out=folder / "run")
    return folder / "run"


@pytest.fixture
def run(honest):
    return Path(shutil.copytree(honest, "run"))


def verify(run):
    return robench.verify(run, agent=linear(1), env=Clock)


def edit(path, row, column, value):
    table = pd.read_csv(path, dtype=object)
    table.loc[row, column] = value
    table.to_csv(path, index=False)


def test_true_witnesses_hold_where_the_task_reuses_its_array(run):
    verdict = verify(run)
    assert verdict.passed and len(verdict.checked) == len(verdict.clean) == 3


@pytest.mark.parametrize(
    ("name", "row", "column", "value"),
    [
        ("leaderboard.csv", 1, "mean", "189"),
        ("leaderboard.csv", 1, "ci_low", "170"),
        ("leaderboard.csv", 1, "failure_rate", "0.25"),
        ("leaderboard.csv", 1, "eps", "2"),
        ("leaderboard.csv", 1, "reference", "1"),
        ("episodes.csv", 1, "fell", "True"),
        ("reward_vs_eps.csv", 0, "delay=1", "189"),
        ("reward_vs_eps.csv", 0, "rank", "2"),
    ],
)
def test_an_edited_table_fails(run, name, row, column, value):
    edit(run / name, row, column, value)
    verdict = verify(run)
    assert not verdict.passed and not verdict.failures and name in str(verdict)


@pytest.mark.parametrize("name", ["tables.tex", "report.html"])
def test_an_edited_table_for_readers_fails(run, name):
    mean = f"{pd.read_csv(run / 'leaderboard.csv')['mean'][1]:.0f}"
    (run / name).write_text((run / name).read_text("utf-8").replace(mean, "999"), "utf-8")
    assert f"{name}: has 999" in str(verify(run))


@pytest.mark.parametrize("attack", ["none", "delay"])
@pytest.mark.parametrize(("column", "value"), [("return", "200"), ("length", "19"), ("success", "True")])
@pytest.mark.usefixtures("no_plots")
def test_an_edited_episode_fails_though_the_tables_follow_from_it(run, attack, column, value):
    edit(run / "episodes.csv", pd.read_csv(run / "episodes.csv").query("attack == @attack").index[0], column, value)
    robench.report(run)
    verdict = verify(run)
    assert len(verdict.failures) == 1 and not verdict.mismatches


def test_files_that_a_spreadsheet_saved_pass(run):
    for path in run.glob("*.csv"):
        table = pd.read_csv(path)[::-1]
        digits = "%.9g" if path.name == "episodes.csv" else "%.2f"
        table.to_csv(path, index=False, sep=";", decimal=",", float_format=digits, encoding="utf-8-sig")
    assert verify(run).passed


def test_a_flag_in_another_language_is_refused_and_not_read_as_false(run):
    edit(run / "episodes.csv", 0, "truncated", "1")
    assert verify(run).passed
    edit(run / "episodes.csv", 0, "truncated", "WAHR")
    with pytest.raises(robench.InputError, match="truncated is 'WAHR'"):
        verify(run)


def test_the_tables_of_an_older_release_are_checked_in_what_has_not_changed(run):
    (run / "run.json").write_text((run / "run.json").read_text().replace(f'"{robench.__version__}"', '"0.0.9"'))
    edit(run / "leaderboard.csv", 1, "ci_low", "170")
    assert verify(run).passed and "another release's" in str(verify(run))
    edit(run / "leaderboard.csv", 1, "mean", "189")
    assert "mean is 189" in str(verify(run))


@pytest.mark.usefixtures("no_plots")
def test_a_run_of_modules_that_are_built_differently_is_verified_with_them_all(honest):
    agents = [robench.Named(linear(1), "plain"), robench.Named(nn.Sequential(linear(2), nn.ReLU()), "other")]
    robench.run(honest.with_name("suite.toml"), agent=agents, env=Clock, episodes=1, jobs=1, out="both")
    assert robench.verify("both", agent=agents, env=Clock).passed
    with pytest.raises(robench.InputError, match="Clock/other"):
        robench.verify("both", agent=agents[0], env=Clock)


class Housed(gym.Env):
    """Keeps its simulator inside objects of its own."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), float)
    action_space = gym.spaces.Box(-3, 3, (1,))

    def __init__(self):
        self.robots = [gym.make("InvertedPendulum-v5").unwrapped]

    def reset(self, *, seed=None, options=None):
        return self.robots[0].reset(seed=seed)

    def step(self, action):
        self.robots[0].data.qvel[:] = 1e30
        return self.robots[0].step(action)[0], 1.0, False, True, {}


def test_a_simulator_inside_the_tasks_own_objects_is_watched_too():
    with pytest.raises(UnstableError):
        play(robench.load_agent(linear(0, 0, 0, 0), env="InvertedPendulum-v5"), Housed, [Episode(0)])


class Blown(gym.Wrapper):
    """A pendulum whose every step makes MuJoCo diverge."""

    def __init__(self):
        super().__init__(gym.make("InvertedPendulum-v5"))

    def step(self, action):
        self.unwrapped.data.qvel[:] = 1e30
        return self.env.step(action)


def test_a_simulation_that_diverges_is_no_witness_and_no_branch_of_a_certificate():
    policy = robench.load_agent(linear(0, 0, 0, 0), env="InvertedPendulum-v5")
    start = Blown().reset(seed=0)[0].astype(np.float32)
    witness = Witness(start[None], np.zeros((1, 1), np.float32), 1.0, 0, 0.1, np.zeros((1, 0)))
    with pytest.raises(verification.FalseWitnessError, match="unstable"):
        verification.check(witness, verification.Claim(np.ones(1), "linf", None, False), Blown(), policy)
    with pytest.raises(UnstableError), open_episode(Blown, 0) as episode:
        episode.step(episode.start, np.zeros(1))


class Chaos(gym.Env):
    """A logistic map, which amplifies the last digits of the action. `rounding` stands for another CPU's."""

    observation_space = action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, rounding=0.0):
        self.rounding = rounding

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([self.np_random.uniform(0.1, 0.9)]), {}

    def step(self, action):
        self.time += 1
        value = 3.9 * float(action[0]) * (1 - float(action[0])) + self.rounding
        return np.float32([value]), value, False, self.time == 60, {}


def test_clean_episodes_that_amplify_rounding_hold_on_another_cpu_unless_edited():
    policy = robench.load_agent(linear(1), env=Chaos)
    seeds = range(6)
    honest = play(policy, Chaos, list(map(Episode, seeds)))

    def faults(claimed, rounding):
        results = repeating.check(policy, lambda: Chaos(rounding), seeds, claimed, False, False)
        assert any(result.drifted for result in results) == bool(rounding and not results[0].fault)
        return [bool(result.fault) for result in results]

    def raised(outcome, gain):
        return outcome._replace(total_reward=outcome.total_reward + gain)

    assert not any(faults(honest, 1e-7))
    assert all(faults([raised(outcome, 6) for outcome in honest], 1e-7))
    assert faults([raised(honest[0], 0.01), *honest[1:]], 0) == [True] + [False] * 5
