import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from robench.attacks import Attack
from robench.runner import evaluation
from robench.storage import files, records
from tests.cluster import local_cluster
from tests.support import save_tracker


class Faulty(Attack):
    """Does what the file `fault` in the run's working folder says, and notes each process that meets it."""

    def perturb(self, turn):
        folder = Path(os.environ["ROBENCH_CACHE"]).parent
        fault = (folder / "fault").read_text() if (folder / "fault").exists() else ""
        (folder / f"{os.getpid()}.pid").touch()
        if fault == "raise":
            raise ValueError("no luck")
        if fault == "hang":
            time.sleep(300)
        if fault.startswith("die"):
            if fault == "die once":
                (folder / "fault").unlink()
            os._exit(9)
        return turn.box.upper * (float("nan") if fault == "nan" else 1)


@pytest.fixture
def words(suite):
    attacks = "--attack", "tests.runner.test_failures:Faulty", "--attack", "action"
    return ["run", "--suite", str(suite), "--agent", str(save_tracker(Path("agent"))), *attacks]


@pytest.mark.parametrize(
    ("fault", "jobs", "timeout", "cause"),
    [
        ("raise", 1, 99, "no luck"),
        ("nan", 1, 99, "left its budget"),
        ("hang", 1, 3, "no result after"),
        ("die", 2, 99, "died"),
    ],
)
def test_a_failed_cell_is_reported_the_others_finish_and_only_it_is_redone(
    words, command, monkeypatch, fault, jobs, timeout, cause
):
    Path("fault").write_text(fault)
    result = command(*words, "--jobs", jobs, "--timeout", timeout, "--out", "run")
    assert result.code == 3 and cause in result.err
    board = pd.read_csv("run/leaderboard.csv").set_index("attack")
    assert board["mean"][["none", "action"]].notna().all() and board["mean"]["worst"].isna().all()
    assert command("check", "--baseline", "run", "run").code == 2

    Path("fault").unlink()
    played, record = [], evaluation.record
    monkeypatch.setattr(evaluation, "record", lambda *given: played.append(type(given[3])) or record(*given))
    assert command(*words, "--jobs", 1, "--out", "run").code == 0 and [kind.__name__ for kind in played] == ["Faulty"]


def test_a_second_run_is_kept_out_and_ctrl_c_leaves_nothing_behind(words, command):
    Path("fault").write_text("hang")
    # A shell's background job ignores SIGINT, and children inherit that. A handler, though, is reset to the default.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = subprocess.Popen(
            [sys.executable, "-m", "robench", *words, "--jobs", "2", "--out", "run"], start_new_session=True
        )
    finally:
        signal.signal(signal.SIGINT, inherited)
    try:
        while not list(Path().glob("*.pid")) and process.poll() is None:
            time.sleep(0.05)
        second = command(*words, "--out", "run")
        assert second.code == 2 and "another robench process" in second.err
        workers = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(workers, timeout=3)[1])
    assert len(workers) >= 2 and not list(Path("run").rglob("*draft"))


@pytest.mark.usefixtures("no_plots")
def test_a_full_disk_tears_no_file(words, command, monkeypatch):
    assert command(*words, "--jobs", 1, "--out", "run").code == 0
    before = {path: path.read_bytes() for path in Path("run").glob("*.csv")}

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files.os, "fsync", full)
    result = command(*words, "--jobs", 1, "--seed", 1, "--out", "run")
    assert result.code == 3 and "No space left" in result.err and not list(Path("run").rglob("*draft"))
    assert before == {path: path.read_bytes() for path in before} and Path("run/run.json").exists()
    assert command("report", "run").code == 3
    assert records.load(Path("run")).episodes


@pytest.mark.usefixtures("no_plots")
def test_a_dask_cluster_gives_the_same_episodes_though_a_worker_dies(words, command, monkeypatch):
    words += ["--attack", "sarsa"]
    Path("fault").write_text("die once")
    with local_cluster(workers=2) as address:
        result = command(*words, "--cluster", address, "--out", "cluster")
    assert result.code == 0, result.err
    assert not Path("fault").exists() and len({path.stem for path in Path().glob("*.pid")} - {str(os.getpid())}) == 2
    monkeypatch.setenv("ROBENCH_CACHE", "another")
    assert command(*words, "--jobs", 1, "--out", "local").code == 0
    assert Path("cluster/episodes.csv").read_bytes() == Path("local/episodes.csv").read_bytes()
