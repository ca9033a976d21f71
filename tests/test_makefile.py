"""Where `make` looks for torch. A stand-in for pip notes each call, and succeeds if it is given the word `FOUND`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("make"), reason="needs make on Linux")
PIP = 'echo "$*" >> calls; case "$*" in *--editable*|*"$FOUND"*) ;; *) exit 1;; esac'


@pytest.mark.parametrize(
    ("settings", "tries", "warned"),
    [
        ("FOUND=--no-index", 1, False),
        ("FOUND=torch==1.2.3+cpu", 2, False),
        ("FOUND=my-index TORCH_INDEX=my-index", 3, False),
        ("FOUND=nowhere", 3, True),
        ("FOUND=nowhere TORCH=gpu", 0, False),
    ],
)
def test_the_cpu_build_of_torch_comes_first_from_the_nearest_place(settings, tries, warned):
    Path("pip.sh").write_text(PIP), Path("constraints.txt").write_text("torch==1.2.3\n"), Path("pyproject.toml").touch()
    Path(".venv").mkdir()
    words = ["make", "-f", ROOT / "Makefile", "PYTHON=true", "PIP=sh pip.sh", *settings.split(), ".venv/.installed"]
    errors = subprocess.run(words, check=True, capture_output=True, text=True).stderr
    *for_torch, last = Path("calls").read_text().splitlines()
    assert len(for_torch) == tries and "--editable" in last and ("No CPU build" in errors) == warned
