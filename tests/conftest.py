import gc
import pkgutil
import sys
from types import SimpleNamespace

import pytest
import threadpoolctl
import torch
from PIL import Image

from robench import cli
from tests import support

pytest_plugins = ["pytester"]
torch.set_num_threads(1)
threadpoolctl.threadpool_limits(1)  # idle threads of NumPy's BLAS spin, on the cores of the other test processes
gc.set_threshold(20_000)  # a full collection walks every library that any test has imported

# Work that every run does beside its episodes. In full, it takes longer than the rest of a toy run.
LITTLE_SIDE_WORK = {
    "robench.envs.branching.PROBED_STEPS": 16,
    "robench.runner.random_policy.MOST_EPISODES": 10,
    "robench.runner.random_policy.MOST_STEPS": 1000,
    "robench.certificates.action_metrics.RESTARTS": 1,
}
FULL_SIDE_WORK = {name: pkgutil.resolve_name(name) for name in LITTLE_SIDE_WORK}


@pytest.fixture(scope="session", autouse=True)
def _little_side_work():
    with pytest.MonkeyPatch.context() as patch:
        for name, amount in LITTLE_SIDE_WORK.items():
            patch.setattr(name, amount)
        yield


@pytest.fixture
def full_side_work(monkeypatch):
    """For tests of that work, and for comparisons with figures that another process made."""
    for name, amount in FULL_SIDE_WORK.items():
        monkeypatch.setattr(name, amount)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def coarse_plots(monkeypatch):
    """Print resolution takes longer than a toy run. A test of it overrides this fixture."""
    monkeypatch.setattr("robench.reporting.drawing.PRINT_DPI", 30)
    monkeypatch.setattr("robench.reporting.drawing.SCREEN_DPI", 30)


@pytest.fixture(scope="session")
def suite(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "tiny.toml"
    path.write_text(support.SUITE)
    return path


@pytest.fixture(scope="session")
def least_suite(tmp_path_factory):
    """The same, but its learned attacks hardly train. For tests that do not judge how strong they are."""
    path = tmp_path_factory.mktemp("suite") / "tiny.toml"
    path.write_text(support.SUITE.replace("steps = 8000", "steps = 1000"))
    return path


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["robench", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def refused(command, monkeypatch):
    """Runs a command that must exit with 2 and one line before any episode, and returns that line."""

    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr("robench.rollout.episodes.MAX_EPISODE_STEPS", 0)
            result = command(*words)
        assert result.code == 2, result.err
        (line,) = result.err.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """For tests of figures alone: drawing takes longer than a toy run."""
    monkeypatch.setattr("robench.reporting.plots.figures", lambda *_: {})
    blank = Image.new("RGB", (8, 8))
    blank.info["dpi"] = (30, 30)
    monkeypatch.setattr("robench.reporting.drawing.picture", lambda _: blank)  # for an explanation's plots
