from pathlib import Path

import pytest

import robench
from tests.faults import toys


@pytest.fixture
def sheet():
    """Writes a suite on the integrator with these tables."""

    def write(tables="[faults.delay]", name="faults.toml"):
        Path(name).write_text(toys.SUITE + tables)
        return name

    return write


@pytest.fixture
def played(sheet, no_plots):
    """Runs the integrator's controller under such a suite."""

    def run(tables="[faults.delay]", **options):
        usual = {"agent": "tests.faults.toys:controller", "env": toys.INTEGRATOR, "jobs": 1, "out": "run"}
        return robench.run(sheet(tables), **usual | options)

    return run
