"""Prepare the zoo's learned attacks for the standard budget, so that a first run trains nothing.

    python scripts/prepare_zoo.py [--suite NAME] [ZOO_NAME]...

Run it after changing an agent's weights, the suite's scales or budget, or an attack's `METHOD_VERSION`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from robench import runner
from robench.nn import compute
from robench.planning.threat_settings import SHIPPED
from robench.runner.execution.workers import Resources
from robench.specs.manifest import REPLAY
from robench.specs.suite import DEFAULT_SUITE
from robench.studies import request
from robench.studies.agent_request import AgentRequest
from robench.studies.benchmark import prepare_attacks
from robench.studies.request import RunOptions


@compute.one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*")
    parser.add_argument("--suite", default=DEFAULT_SUITE)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    suite = request.open_suite(options.suite)
    protocol = RunOptions().settings(suite)
    with tempfile.TemporaryDirectory() as scratch:
        workspace = runner.Workspace(protocol, Path(scratch), Resources(options.jobs))
        plans = request.plans_of(AgentRequest(options.agents).open(suite), suite, workspace, [], [])
        for plan, names in zip(plans, prepare_attacks(plans), strict=True):
            assert plan.agent.folder is not None
            shutil.rmtree(folder := plan.agent.folder / SHIPPED, ignore_errors=True)
            folder.mkdir()
            for name in names:
                shutil.copy(Path(scratch, REPLAY, name), folder)


if __name__ == "__main__":
    main()
