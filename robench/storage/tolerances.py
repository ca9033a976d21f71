"""Tolerances: the largest level of an attack or a fault at which an agent keeps a share of its clean return."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from robench.specs.base import FORMAT_VERSION, Spec, validate
from robench.specs.faults import FaultRecord
from robench.specs.manifest import RunSettings, ThreatSettings
from robench.specs.task import Task
from robench.storage import csvfile, files

TABLE, RECORDS, PAGE = "tolerance.csv", "tolerance.json", "tolerance.html"
COLUMNS = ("env", "agent", "attack", "keep", "tolerated", "broken", "unit", "note")
DEFAULT_KEEP = 0.8
NO_BETTER_THAN_RANDOM = "its clean return is no higher than a random policy's, so it has nothing to keep"


def _share(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"{value:g} is no share between 0 and 1; write 0.8 for 80%")
    return value


Keep = Annotated[float, AfterValidator(_share)]


def conditions_of(task: Task, threat: ThreatSettings, settings: RunSettings) -> str:
    return files.digest(task.plain(), threat.scale.plain(), settings.action_mode)


class Trial(Spec):
    """One level that was played. `kept` is the share of the clean return, measured from a random policy's."""

    level: float
    episodes: int
    kept: float
    held: bool | None  # None if the episodes left it open, which counts as not held


def bracket(trials: Sequence[Trial]) -> tuple[float, float]:
    """The level up to which all held, or 0, and the smallest that did not hold, or infinity."""
    broken = min((trial.level for trial in trials if not trial.held), default=math.inf)
    return max((trial.level for trial in trials if trial.level < broken), default=0.0), broken


class Tolerance(Spec):
    """How much of one attack or fault an agent tolerates.

    Attributes:
        env: The task.
        agent: The agent's name.
        attack: The name of the attack or fault.
        keep: The share of the clean return that had to be kept.
        trials: Each level that was played, with its `episodes`, the share that was `kept`, and whether that `held`.
        fault: Its `unit`, and how its levels are put into words.
        weights_sha256: The hash of the agent's weights.
        conditions: A hash of the task's arguments, the scale, and how actions were chosen.
        norm: That of an observation attack, or None for a fault.
        why_not: Why nothing was measured, or None.
    """

    env: str
    agent: str
    attack: str
    keep: Keep
    trials: tuple[Trial, ...]
    fault: FaultRecord
    weights_sha256: str
    conditions: str = ""
    norm: str | None = None
    why_not: str | None = None

    @property
    def broken(self) -> float | None:
        """The smallest level that did not hold, or None if all did."""
        _, broken = bracket(self.trials)
        return None if broken == math.inf else broken

    @property
    def tolerated(self) -> float | None:
        """The largest level below `broken` that held. It is 0 if none did, and None if nothing was measured."""
        held, _ = bracket(self.trials)
        return None if self.why_not else held

    @property
    def unit(self) -> str:
        """The unit of the levels."""
        return self.fault.unit

    @property
    def note(self) -> str:
        """What qualifies the two levels."""
        if self.why_not:
            return f"not applicable: {self.why_not}"
        if self.broken is None:
            unchanged = all(trial.kept == 1 for trial in self.trials)
            return (
                "no level that was tried changed the return" if unchanged else "it held at every level that was tried"
            )
        first = next(trial for trial in self.trials if trial.level == self.broken)
        return f"{first.episodes} episodes left the higher level undecided" if first.held is None else ""


class _Stored(Spec):
    format_version: int = FORMAT_VERSION
    tolerances: tuple[Tolerance, ...]


def claim(folder: Path) -> None:
    """Refuse a folder in which the user's own files would be replaced."""
    files.require_ours(folder / RECORDS, '"tolerances"')
    files.require_ours(folder / TABLE, "env" if (folder / RECORDS).exists() else ",".join(COLUMNS))
    files.require_ours(folder / PAGE, "<title>robench")


def load(folder: Path) -> list[Tolerance]:
    path = folder / RECORDS
    return list(validate(_Stored, files.read_json(path), path).tolerances) if path.is_file() else []


def save(folder: Path, found: Sequence[Tolerance]) -> None:
    csvfile.write(folder / TABLE, COLUMNS, [[getattr(each, name) for name in COLUMNS] for each in found])
    files.write(folder / RECORDS, json.dumps(_Stored(tolerances=tuple(found)).model_dump(mode="json"), indent=1) + "\n")
