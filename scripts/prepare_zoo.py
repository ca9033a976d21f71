"""Prepare the zoo's learned attacks for the standard budget, so that a first run trains nothing.

    python scripts/prepare_zoo.py [--suite NAME] [ZOO_NAME]...

Run it after changing an agent's weights, the suite's scales or budget, or an attack's `METHOD_VERSION`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from robench import compute, runner
from robench.api import setup
from robench.runner.exposure import SHIPPED
from robench.runner.workers import Resources
from robench.specs.manifest import REPLAY
from robench.specs.suite import DEFAULT_SUITE


@compute.one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*")
    parser.add_argument("--suite", default=DEFAULT_SUITE)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    suite = setup.open_suite(options.suite)
    protocol = setup.protocol_of(suite, "standard", episodes=None, seed=0, stochastic=False)
    subjects = setup.subjects_of(setup.open_agents(options.agents, [], suite), suite, protocol, [], [])
    with tempfile.TemporaryDirectory() as scratch:
        for subject, names in zip(
            subjects, runner.prepare(subjects, protocol, Path(scratch), Resources(options.jobs)), strict=True
        ):
            assert subject.agent.folder is not None
            shutil.rmtree(folder := subject.agent.folder / SHIPPED, ignore_errors=True)
            folder.mkdir()
            for name in names:
                shutil.copy(Path(scratch, REPLAY, name), folder)


if __name__ == "__main__":
    main()
