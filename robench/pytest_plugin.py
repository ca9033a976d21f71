"""The `robench_check` fixture. pytest loads this file in every run, so it imports nothing heavy until used."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import robench

if TYPE_CHECKING:
    from robench.gate import Verdict


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "accept each agent given to robench_check as its baseline, and make the baselines that are missing"
    parser.getgroup("robench").addoption("--robench-update", action="store_true", help=text)


@pytest.fixture
def robench_check(request: pytest.FixtureRequest, tmp_path: Path) -> Callable[..., "Verdict"]:
    """`robench.check`, failing the test on a regression. A relative baseline starts at pytest's root folder."""
    update = request.config.getoption("--robench-update")

    def check(baseline: str | Path, run: str | Path | None = None, **options: Any) -> "Verdict":
        __tracebackhide__ = True
        folder = request.config.rootpath / baseline
        try:
            if update and not folder.exists() and options.get("agent") is not None:
                shared = options.keys() & {"agent", "env", "env_args", "config", "vecnormalize", "jobs"}
                robench.run(out=folder, **{key: options[key] for key in shared})
            verdict = robench.check(folder, run, **{"out": tmp_path / "robench", "update": update, **options})
        except robench.RobenchError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        for warning in verdict.warnings:
            warnings.warn(warning, stacklevel=2)
        if not (verdict.passed or verdict.updated):
            pytest.fail(str(verdict), pytrace=False)
        return verdict

    return check
