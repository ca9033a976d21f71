"""What all the jobs of one run share."""

from dataclasses import dataclass
from pathlib import Path

from robench.runner.execution.workers import Resources
from robench.specs.faced import SEARCHED_TOGETHER
from robench.specs.manifest import RunSettings


@dataclass(frozen=True)
class Workspace:
    """A run's settings, the folder that keeps its finished jobs, and where the jobs are done."""

    settings: RunSettings
    folder: Path
    resources: Resources
    searched_together: int = SEARCHED_TOGETHER  # how many seeds share one search
