import io
import logging
import sys
import warnings
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest

import robench
from robench import progress
from robench.runner.execution.jobs import Job
from robench.runner.execution.workers import Resources, Workers
from robench.runner.provenance import differences
from tests.support import Track, save_tracker, tracker

LOGGER = logging.getLogger("robench")


def talk():
    progress.say("100% done")
    progress.warn("mind this")


def test_messages_reach_stderr_once_and_can_be_silenced_or_redirected(capsys, monkeypatch, caplog):
    talk()
    assert capsys.readouterr() == ("", "100% done\nwarning: mind this\n")
    with caplog.at_level(logging.WARNING, "robench"):
        talk()
    assert capsys.readouterr().err == "warning: mind this\n"

    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    talk()
    assert capsys.readouterr().err == "100% done\nmind this\n"
    with progress.command_line():
        talk()
    assert capsys.readouterr().err == "100% done\nwarning: mind this\n"

    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(LOGGER, "handlers", [*LOGGER.handlers, kept := BufferingHandler(9)])
    talk()
    assert capsys.readouterr().err == "" and [record.levelname for record in kept.buffer] == ["INFO", "WARNING"]


def test_a_name_that_the_terminal_cannot_show_is_escaped(suite, command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", narrow := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert command("certify", "--suite", suite, "--agent", save_tracker(Path("agent"), name="日")).code == 0
    assert b"\\u65e5" in narrow.buffer.getvalue()


def noisy():
    warnings.simplefilter("always")  # as Gymnasium does for its own
    for category in (DeprecationWarning, FutureWarning, UserWarning):
        warnings.warn(f"a {category.__name__}", category, stacklevel=1)
    progress.warn("from the job")
    return "done"


@pytest.mark.parametrize(("debug", "shown"), [("", 1), ("1", 3)])
def test_deprecations_are_shown_only_for_debugging(debug, shown, monkeypatch, recwarn):
    monkeypatch.setenv("ROBENCH_DEBUG", debug)
    with progress.command_line():
        noisy()
    assert len(recwarn) == shown and recwarn[-1].category is UserWarning


def test_a_call_from_python_shows_no_deprecation_either(suite, recwarn):
    def make_env():
        noisy()
        return Track()

    robench.certify(tracker(), 0.1, env=make_env, suite=suite)
    assert {warning.category for warning in recwarn} == {UserWarning}


def test_a_workers_messages_go_to_the_drivers_logger_and_its_deprecations_nowhere(capfd, monkeypatch):
    monkeypatch.setattr(LOGGER, "handlers", [*LOGGER.handlers, kept := BufferingHandler(9)])
    workers = Workers(Resources(jobs=2), [])
    try:
        workers.start(Job("noisy", noisy, Path("unused")))
        while (finished := workers.finished()) is None:
            pass
    finally:
        workers.close()
    printed = capfd.readouterr().err
    assert finished[1] == "done" and [record.getMessage() for record in kept.buffer] == ["from the job"]
    assert "a UserWarning" in printed and not any(word in printed for word in ("Deprecation", "Future", "the job"))


def test_a_dask_worker_may_have_another_build_but_not_another_release():
    driver = {"torch": "2.13.0+cpu", "numpy": "2.4.6"}
    assert differences({"torch": "2.13.0", "numpy": "2.4.6"}, driver) == []
    assert differences({"torch": "2.13.0+cu128", "numpy": "2.4.5", "auto_LiRPA": "0.3"}, driver) == [
        "numpy",
        "auto_LiRPA",
    ]
