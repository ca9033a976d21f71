import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import torch

import robench
from robench.runner import Workspace, evaluation, preparation
from robench.runner.execution.workers import Resources
from robench.runner.line_up import batteries_of
from robench.specs.card import zoo_folders
from robench.studies import request
from robench.studies.agent_request import AgentRequest
from robench.studies.request import RunOptions
from tests.support import TRACK, Upper, save_tracker

COLUMNS = {
    "leaderboard.csv": "env agent method train_seeds attack eps episodes mean std ci_low ci_high note unit task_args"
    " failure_rate mean_length reference success_rate success_ci_low success_ci_high failure_ci_low failure_ci_high"
    " best_method second_method method_gap",
    "episodes.csv": "env agent train_seed attack eps seed return length truncated fell success",
    "certificates.csv": "env agent eps method states l1 l2 linf range attained_l2 kl certified_rate attained_rate note",
    "reward_vs_eps.csv": "env agent method rank eps=0 eps=0.1 eps=0.2",
}


def test_a_run_gives_the_closed_form_figures_in_every_file(suite, command):
    agents = save_tracker(Path("noisy"), (1, 0.5), "noisy"), save_tracker(Path("exact"))
    result = command("run", "--suite", suite, "--agent", agents[0], "--agent", agents[1], "--jobs", 1)
    assert result.code == 0 and result.out.index("tracker") < result.out.index("noisy")
    tables = {name: pd.read_csv(f"results/tiny/{name}") for name in COLUMNS}
    assert {name: " ".join(table.columns) for name, table in tables.items()} == COLUMNS
    ranked = tables["reward_vs_eps.csv"]
    assert ranked[["agent", "rank"]].values.tolist() == [["tracker", 1], ["noisy", 2]]
    assert ranked.iloc[0, 4:].tolist() == pytest.approx([10, 9, 8], abs=1e-4)  # ten steps, each eps off
    board = tables["leaderboard.csv"]
    assert (board[board.attack == "critic"].note == "not applicable: the agent has no Q function").all()
    means = tables["episodes.csv"].groupby(["agent", "attack", "eps"])["return"].mean()
    for row in board[board.attack == "worst"].itertuples():
        assert row.mean == pytest.approx(means[row.agent, row.note, row.eps])
        assert row.mean == pytest.approx(means[row.agent, :, row.eps].min())
        assert row.ci_low <= row.mean <= row.ci_high
    assert (bounds := tables["certificates.csv"].query("agent == 'noisy'")).l2.tolist() == pytest.approx(
        (2 * bounds.eps).tolist(), rel=1e-4
    )
    assert json.loads(Path("results/tiny/run.json").read_text())["format_version"] == 4
    assert len(list(Path("results/tiny").glob("*.png"))) == 2


@pytest.mark.usefixtures("no_plots")
def test_killing_resuming_and_the_number_of_processes_change_nothing(suite, command, monkeypatch):
    words = ["run", "--suite", str(suite), "--agent", "Reacher-v5/plain", "--episodes", "3"]
    process = subprocess.Popen([sys.executable, "-m", "robench", *words, "--jobs", "1", "--out", "killed"])
    while not list(Path("killed/.jobs").glob("*.json")) and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0 and not Path("killed/run.json").exists()
    assert command(*words, "--jobs", 2, "--out", "killed").code == 0
    monkeypatch.setenv("ROBENCH_CACHE", "another")
    assert command(*words, "--jobs", 1, "--out", "whole").code == 0
    assert Path("killed/episodes.csv").read_bytes() == Path("whole/episodes.csv").read_bytes()


@pytest.mark.usefixtures("no_plots")
def test_finished_work_is_reused_and_changed_work_is_not(suite, monkeypatch):
    played, record = [], evaluation.record
    monkeypatch.setattr(evaluation, "record", lambda *given: played.append(given) or record(*given))

    def batches(**options):
        played.clear()
        robench.run(suite, agent="agent", attack=Upper, jobs=1, **options)
        return len(played)

    save_tracker(Path("agent"))
    assert [batches(), batches(), batches(seed=1)] == [3, 0, 3]  # clean, attacked, audit
    assert batches(eps=0.3) == 3  # its certificates need the clean tracks, which were dropped
    for file in Path("results/tiny/.jobs").glob("*.json"):
        file.write_text("{")
    assert batches() == 3
    save_tracker(Path("agent"), (1, 1e-7))
    assert batches() == 3
    assert len(list(Path("results/tiny/replay").iterdir())) == 1


@pytest.mark.usefixtures("no_plots")
def test_an_unlisted_task_gets_the_measured_scale_for_all_its_agents():
    agents = [save_tracker(Path(name, "agent"), offset=2.0) for name in ("one", "two")]
    one, two = robench.run(agent=agents, attack="random", eps="1/255", jobs=1).run.manifest.agents
    assert one.scale == two.scale and one.scale.state == pytest.approx([12**-0.5] * 2, rel=0.1)
    assert (one.agent, two.agent, one.eps) == ("one/agent", "two/agent", pytest.approx([1 / 255]))


def test_a_discrete_agent_meets_every_attack_that_applies(suite):
    torch.manual_seed(0)
    results = robench.run(suite, agent=torch.nn.Linear(4, 2), env="CartPole-v1", stochastic=True, episodes=2, jobs=1)
    assert results.run.manifest.agents[0].played == ["random", "action", "pgd", "margin", "search"]
    assert results.certificates.certified_rate.isna().all() and results.certificates.note.str.contains("sampled").all()


@pytest.mark.usefixtures("no_plots")
def test_an_attack_that_cheats_fails_the_run(suite, command):
    words = "--agent", "tests.support:tracker", "--env", TRACK, "--attack", "tests.support:Cheat", "--jobs", 1
    result = command("run", "--suite", suite, *words)
    assert result.code == 3 and "Cheat: the attack left its budget" in result.err


def test_certify_agrees_with_the_run(suite, command):
    agent = save_tracker(Path("agent"), (1, 0.5))
    result = command(
        "certify", "--suite", suite, "--agent", agent, "--eps", 0, "--eps", "1/4", "--method", "crown", "--out", "c"
    )
    assert result.code == 0 and "attained_l2" in result.out
    assert pd.read_csv("c/certificates.csv").l2.tolist() == pytest.approx([0, 0.5], abs=1e-5)


MAIN_SUITE = request.open_suite("mujoco-linf")
PREPARED = [
    name for name, folder in zoo_folders().items() if MAIN_SUITE.plays(folder.name) and "NoFrameskip" not in name
]


@pytest.mark.parametrize("name", PREPARED)
def test_the_zoo_ships_all_that_a_standard_run_prepares(name, tmp_path):
    suite = request.open_suite("mujoco-linf" if "-v5/" in name else "classic-linf")
    protocol = RunOptions().settings(suite)
    workspace, shipped = Workspace(protocol, tmp_path, Resources()), set()
    (plan,) = request.plans_of(AgentRequest(name).open(suite), suite, workspace, [], [])
    for adversary in batteries_of(plan)[0].playable:
        chain, results = preparation.prepare(plan, adversary), None
        with suppress(StopIteration):
            while True:
                jobs = chain.send(results)
                results = [job.recall() for job in jobs]
                assert None not in results, "run scripts/prepare_zoo.py"
                shipped |= {job.file.name for job in jobs}
    assert shipped == {path.name for path in (plan.agent.folder / "prepared").iterdir()}


@pytest.mark.usefixtures("no_plots", "full_side_work")
def test_under_l2_attacks_and_certificates_meet_the_same_closed_form(suite):
    Path("l2.toml").write_text('norm = "l2"\n' + suite.read_text())
    agent = save_tracker(Path("agent"), (1, 0.5))  # with the scales 1 and 2, the action moves by eps × √2
    results = robench.run("l2.toml", agent=agent, attack=["action", "lookahead"], eps=1, jobs=1)
    assert results.certificates[["l2", "attained_l2"]].values == pytest.approx(2**0.5, rel=1e-3)
    assert 10 - 10 * (2**0.5 + 0.25) < results.leaderboard["mean"].min() < 10 - 10 * 2**0.5
