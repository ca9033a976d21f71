"""An output folder loses neither the user's files nor, to a failure, its earlier run."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import robench
from robench.reporting import folder, page
from robench.storage import files, records, replacing
from tests.support import ROOT, save_tracker

RELEASED, OUT = ROOT / "tests/released", Path("out")


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(
        page, "write", lambda run, out, pdf: files.write(out / "report.html", run.manifest.agents[0].agent)
    )


def stored(name):
    return replace(records.load(RELEASED / name), folder=OUT)


def contents():
    return {name: (OUT / name).read_bytes() for name in replacing.names_in(OUT)}


def write_own(*names):
    for name in names:
        files.write(OUT / name, "my own work")


@pytest.mark.parametrize(
    "name", [*folder.OF_EVERY_RUN, ".jobs/.gitignore", "replay", "witnesses", "tables.md/notes.txt"]
)
def test_a_folder_is_refused_before_any_work_if_a_users_file_is_in_the_way(name, suite, refused):
    write_own(name)
    line = refused("run", "--suite", suite, "--agent", save_tracker(Path("agent")), "--jobs", 1, "--out", OUT)
    assert Path(name).parts[0] in line and (OUT / name).read_text() == "my own work"


def test_a_users_files_outlast_two_runs_and_only_the_first_runs_own_are_removed():
    own = ["notes.md", ".draft/notes.txt", ".lock", "Reacher-v5.pdf", "replay/mine.safetensors", "failed-run/log"]
    write_own(*own)
    with files.exclusive(OUT):
        folder.publish(stored("run"))
        folder.copy_replay([records.load(RELEASED / "run")], OUT)
        write_own(inside := f"replay/{stored('run').manifest.agents[0].stored}/notes.txt")
        folder.publish(stored("poison-run"))
    left = contents()
    assert all(left[name] == b"my own work" for name in [*own, inside])
    assert "certified_returns.csv" not in left and sum(name.startswith("replay/") for name in left) == 2


@pytest.mark.parametrize("earlier", ["of today", "released"])
def test_a_file_that_only_the_new_run_has_does_not_replace_the_users(earlier):
    if earlier == "released":
        shutil.copytree(RELEASED / "run", OUT)
    else:
        folder.publish(stored("run"))
    write_own("learning_curves.csv")
    before = contents()
    with pytest.raises(robench.InputError, match=r"learning_curves\.csv: robench did not write"):
        folder.publish(stored("poison-run"))
    assert contents() == before


def test_a_damaged_run_can_be_made_again():
    folder.publish(stored("run"))
    before = contents()
    write_own("run.json", "episodes.csv")
    folder.claim(OUT)
    folder.publish(stored("run"))
    assert contents() == before


def test_a_file_that_windows_will_not_replace_leaves_the_earlier_run_whole(monkeypatch):
    folder.publish(stored("run"))
    before = contents()
    for locked in (OUT / name for name in before):

        def refusing(function, locked=locked):
            def call(*paths, **more):
                if locked in map(Path, paths):
                    raise PermissionError(errno.EACCES, "Access is denied")
                return function(*paths, **more)

            return call

        with monkeypatch.context() as patch, pytest.raises(robench.RunError, match=f"{locked.name}: Access is denied"):
            patch.setattr(os, "replace", refusing(os.replace))
            patch.setattr(os, "unlink", refusing(os.unlink))
            folder.publish(stored("poison-run"))
        assert contents() == before


def test_a_process_killed_at_any_moment_leaves_no_mixture_and_the_next_one_restores_the_run(monkeypatch):
    folder.publish(stored("run"))
    before, move, moments = contents(), os.replace, []

    def photograph(source, target):
        move(source, target)
        if Path(target).parent == OUT:
            moments.append(shutil.copytree(OUT, f"moment-{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", photograph)
        folder.publish(stored("poison-run"))
    assert len(moments) > 10
    for moment in moments[:-1]:
        shutil.rmtree(OUT)
        Path(moment).rename(OUT)
        assert (OUT / "run.json").read_text() == replacing.PLACEHOLDER
        assert records.load(OUT).episodes == stored("run").episodes
        (OUT / files.LOCK).unlink(missing_ok=True)
        assert contents() == before


def test_a_damaged_journal_reaches_no_file_outside_its_folder():
    files.write(Path("mine"), "my own work")
    files.write(OUT / replacing.SCRATCH / replacing.JOURNAL, f"../mine\n{Path('mine').resolve()}\n")
    folder.claim(OUT)
    assert Path("mine").exists() and not contents()


def test_certify_replaces_its_own_table_and_no_other(suite):
    write_own("certificates.csv")
    options = {"agent": save_tracker(Path("agent")), "suite": suite, "out": OUT}
    with pytest.raises(robench.InputError, match="robench did not write"):
        robench.certify(**options)
    (OUT / "certificates.csv").unlink()
    robench.certify(eps=0.1, **options), robench.certify(eps=0.2, **options)
    assert ",0.2," in (OUT / "certificates.csv").read_text()


def test_a_failed_run_is_written_beside_the_earlier_one_until_one_succeeds():
    folder.publish(run := stored("run"))
    before = contents()
    failed = tuple(record.model_copy(update={"failed": {"random": "no luck"}}) for record in run.manifest.agents)
    written = folder.publish(replace(run, manifest=run.manifest.model_copy(update={"agents": failed})))
    assert records.load(written).manifest.agents == failed and before.items() < contents().items()
    assert folder.publish(run) == OUT and contents() == before and not written.exists()


def test_witnesses_go_only_when_their_run_has_been_replaced(suite, monkeypatch):
    def run(seed, attack="random"):
        robench.run(suite, agent="agent", attack=attack, eps=0.1, episodes=2, seed=seed, jobs=1, out=OUT)
        return {entry.file for entry in records.load_manifest(OUT).agents[0].witnesses}

    save_tracker(Path("agent"))
    write_own("witnesses/witness-mine.npz", "witnesses/.gitignore")
    first = run(seed=0)
    with pytest.raises(robench.RunError, match="failed-run"):
        run(seed=1, attack=["random", "tests.support:Cheat"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(replacing, "replace_with_drafts", Mock(side_effect=KeyboardInterrupt))
        run(seed=2)
    assert first and len(robench.witness(OUT, "tracker", 0.1, 0).actions) == 10
    last = run(seed=3)
    assert set(replacing.names_in(OUT / "witnesses")) == last | {"witness-mine.npz", ".gitignore"} and last != first
    assert (OUT / "witnesses/.gitignore").read_text() == "my own work"


def test_a_report_copies_nothing_into_a_folder_that_it_refuses():
    write_own("tables.md")
    with pytest.raises(robench.InputError, match="robench did not write"):
        robench.report(RELEASED / "run", out=OUT)
    assert set(contents()) <= {"tables.md", files.LOCK}
