"""What an ordinary install lacks is refused before any work, with the command that installs it."""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from robench import errors
from robench.importers.robots import mjlab
from robench.nn.onnx_runtime import Session
from robench.runner import provenance
from tests.support import ROOT, save_tracker

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
GO1 = ROOT / "robots/go1/policy.onnx"


@pytest.fixture
def ordinary_install(monkeypatch):
    for modules in errors.EXTRAS.values():
        for name in modules:
            monkeypatch.setitem(sys.modules, name, None)


def test_the_extra_test_installs_every_other():
    extras = PROJECT["optional-dependencies"]
    assert set(errors.EXTRAS) <= set(extras)
    assert set().union(*extras.values()) == set(extras["test"])


@pytest.mark.usefixtures("ordinary_install")
@pytest.mark.parametrize("words", [["--agent", GO1, "--env", "Hopper-v5"], ["--suite", "robots", "--agent", "go1"]])
def test_an_onnx_policy_names_its_extra(refused, words):
    assert "pip install '.[onnx]'" in refused("run", *words, "--jobs", 1)


@pytest.mark.usefixtures("ordinary_install")
@pytest.mark.parametrize("use", [lambda: Session(b""), lambda: mjlab._metadata(GO1)])
def test_a_stored_onnx_policy_and_mjlabs_metadata_name_it_too(use):
    with pytest.raises(errors.InputError, match=r"pip install '\.\[onnx\]'"):
        use()


@pytest.mark.usefixtures("ordinary_install")
def test_a_cluster_names_its_extra(refused, suite):
    words = ["--suite", suite, "--agent", save_tracker(Path("agent")), "--cluster", "tcp://127.0.0.1:1"]
    assert "pip install '.[cluster]'" in refused("run", *words)


def test_a_run_notes_its_versions_without_onnxruntime(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version("absent" if name == "onnxruntime" else name))
    assert {"torch", "mujoco"} <= set(versions := provenance.versions.__wrapped__())
    assert "onnxruntime" not in versions
