"""A finished run drops its jobs' tracks. Whatever later runs need of them comes from a witness, or is played again."""

import json
import shutil
from pathlib import Path

import pytest

import robench
from robench.runner import evaluation, witness_files
from robench.runner.execution.jobs import Job
from robench.runner.execution.workers import Workers
from robench.storage import files
from tests.support import Upper, save_tracker

pytestmark = pytest.mark.usefixtures("no_plots")
RESULTS = ("episodes.csv", "leaderboard.csv", "certificates.csv", "costs.csv")


@pytest.fixture
def run(suite, monkeypatch):
    """Runs, and gives the titles of the jobs that were done, without their agents."""
    save_tracker(Path("agent"))
    titles = []
    start = Workers.start
    monkeypatch.setattr(Workers, "start", lambda workers, job: titles.append(job.title) or start(workers, job))

    def call(attack=("random", "search"), agent="agent", episodes=2, out="run"):
        titles.clear()
        robench.run(suite, agent=agent, attack=attack, episodes=episodes, jobs=1, out=out)
        return sorted(title.split(", ")[1] for title in titles)

    return call


def content(folder):
    paths = [*(Path(folder, name) for name in RESULTS), *Path(folder, "witnesses").glob("*.npz")]
    return {path.name: path.read_bytes() for path in paths}


def lose_witnesses():
    shutil.rmtree("run/witnesses")


def test_a_finished_run_keeps_no_tracks_and_is_not_done_again(run):
    assert "search at 0.1" in run()
    first = content("run")
    assert not list(Path("run/.jobs").glob("*.npz"))
    assert run() == []
    assert content("run") == first
    assert not robench.verify("run").failures


def test_an_added_search_starts_from_the_witnesses(run):
    run(["random", "action"])
    done = run(["random", "action", "search"])
    assert {"none", "search at 0.1", "search at 0.2"} == set(done) - {"witnesses"}  # no witness holds a clean episode
    run(["random", "action", "search"], out="fresh")
    assert content("run") == content("fresh")


@pytest.mark.parametrize("change", [{"attack": ["random", Upper, "search"]}, {"episodes": 3}])
def test_a_larger_run_gives_what_a_fresh_one_does(run, change):
    run()
    run(**change)
    run(**change, out="fresh")
    assert content("run") == content("fresh")


def test_an_agent_whose_run_was_replaced_is_not_played_again(run):
    save_tracker(Path("other"), (1, 0.5))
    run()
    run(agent="other")
    assert run(agent=["agent", "other"]) == []
    assert not robench.verify("run").failures


@pytest.mark.parametrize("lose", [lose_witnesses, lambda: min(Path("run/witnesses").glob("*.npz")).write_bytes(b"")])
def test_lost_witnesses_are_made_again_from_jobs_that_are_played_again(run, lose):
    run()
    first = content("run")
    lose()
    assert "certificates" not in run()
    assert content("run") == first


def test_a_run_that_failed_keeps_its_tracks_while_another_finishes(run, monkeypatch):
    save_tracker(Path("other"), (1, 0.5))
    with monkeypatch.context() as patch, pytest.raises(robench.RunError):
        patch.setattr(witness_files, "_repeat", lambda *_: 1 / 0)
        run()
    run(agent="other")
    assert set(run()) == {"witnesses"}


def test_a_job_that_fails_when_played_again_fails_the_run(run, monkeypatch):
    run()
    lose_witnesses()
    monkeypatch.setattr(evaluation, "record", lambda *_: 1 / 0)
    with pytest.raises(robench.RunError, match="ZeroDivisionError"):
        run()


def test_jobs_that_now_give_other_episodes_take_the_place_of_the_earlier_ones(run, monkeypatch):
    record = evaluation.record

    def on_another_cpu(*given):
        recorded = record(*given)
        return recorded._replace(tracks=[track._replace(total=track.total + 1e-9) for track in recorded.tracks])

    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "record", on_another_cpu)
        patch.setattr(witness_files, "_repeat", lambda *_: True)
        run(["random"])
    lose_witnesses()
    run()
    run(out="fresh")
    assert content("run") == content("fresh")


def test_an_episode_that_is_the_worst_at_two_eps_is_stored_once(suite):
    class Stubborn(robench.attacks.Attack):
        def perturb(self, turn):
            return turn.box.centre + 0.05 * (turn.eps[:, None] < 0.15)

    results = robench.run(suite, agent=save_tracker(Path("agent")), attack=Stubborn, episodes=2, jobs=1, out="run")
    low, high = results.run.manifest.agents[0].witnesses
    assert (low.eps, high.eps, low.file) == (0.1, 0.2, high.file)
    assert robench.witness("run", None, 0.2, 1).total == pytest.approx(9.5, abs=1e-4)
    assert not robench.verify("run").failures


def test_a_finished_job_of_format_3_is_still_used():
    Path("job.json").write_text(json.dumps({"format_version": 3, "checksum": files.digest(7, None), "result": 7}))
    assert Job("old", lambda: 8, Path("job.json"), int).recall() == 7
