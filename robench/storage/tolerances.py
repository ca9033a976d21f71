"""Tolerances: the largest level of an attack or a fault at which an agent keeps a share of its clean return."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from robench.specs.base import Spec, validate
from robench.specs.faults import OWN_SCALE, TASK_SCALE, FaultRecord
from robench.specs.manifest import RunSettings, ThreatSettings
from robench.specs.task import Task
from robench.storage import csvfile, files, formats

TABLE, RECORDS, PAGE = "tolerance.csv", "tolerance.json", "tolerance.html"
ANSWER_COLUMNS = ("env", "agent", "attack", "keep", "tolerated", "broken", "unit", "note")
EVIDENCE_COLUMNS = (
    "scale",
    "clean_return",
    "tolerated_return",
    "broken_return",
    "clean_success_rate",
    "tolerated_success_rate",
    "episodes",
    "crashes",
    "crash_rate_below",
    "spacing",
)
COLUMNS = (*ANSWER_COLUMNS, *EVIDENCE_COLUMNS)
DEFAULT_KEEP = 0.8
DEFAULT_FOLDER = "results/tolerance"
NO_BETTER_THAN_RANDOM = "its clean return is no higher than a random policy's, so it has nothing to keep"
OUTDATED = "robench 0.1 counted this share from a random policy's return; measure it again"


def _share(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"{value:g} is no share between 0 and 1; write 0.8 for 80%")
    return value


Keep = Annotated[float, AfterValidator(_share)]


def conditions_of(
    task: Task, threat: ThreatSettings, settings: RunSettings, code: Sequence[Mapping[str, str] | None]
) -> str:
    """Hash what a tolerance depends on beside the weights. `code` has the keys of the task's and the policy's files."""
    return files.digest(task.plain(), threat.scale.plain(), settings.action_mode, *filter(None, code))


def covers_lower_levels(fault: FaultRecord) -> bool:
    """Tell whether a level can do all that a lower one can. One adversary can, since it may use less than it has."""
    return fault.searched and len(fault.parts) <= 1


def scale_of(fault: FaultRecord, threat: ThreatSettings) -> tuple[str, str]:
    """Give the source and a hash of the scale that a fault's level or `size` multiplies, or two empty texts."""
    sized = any("size" in part.options and part.sizes is None for part in fault.parts)
    if fault.unit not in (TASK_SCALE, OWN_SCALE) and not sized:
        return "", ""
    return threat.scale_source, files.digest(threat.scale.state)[:6]


class Trial(Spec):
    """One level that was played. The clean figures are those of the same seeds."""

    level: float
    episodes: int
    kept: float  # the share of the clean return
    held: bool | None  # None if the episodes left it open, which counts as not held
    mean_return: float | None = None
    clean_return: float | None = None
    success_rate: float | None = None  # None unless the task reports success
    clean_success_rate: float | None = None
    crashes: int | None = None
    crash_rate_below: float | None = None  # at 95% confidence. None for a search, whose episodes are not independent
    scanned: bool = False  # whether it only got the scan's few episodes, which showed nothing wrong
    unstable: bool = False  # whether the simulation diverged, so that there are no returns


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
        trials: Each level that was played, with its `episodes`, `mean_return` and `clean_return`, the share that was
            `kept`, whether that `held`, its `crashes`, and the bound `crash_rate_below`.
        fault: Its `unit`, and how its levels are put into words.
        weights_sha256: The hash of the agent's weights.
        conditions: A hash of the task's arguments, the user's code, the scale, and how actions were chosen.
        norm: That of an observation attack, or None for a fault.
        why_not: Why nothing was measured, or None.
        scale_source: Where the scale that its levels multiply comes from. It is empty if they multiply none.
        scale_key: A hash of that scale. Levels compare only where it is the same.
        outdated: Whether robench 0.1 measured it, which counted the share from a random policy's return.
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
    scale_source: str = ""
    scale_key: str = ""
    outdated: bool = False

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
    def scale(self) -> str:
        """The name of the scale that the levels multiply, with an attack's norm. It is empty if they multiply none."""
        if not self.scale_key:
            return ""
        norm = f", {self.norm}" if self.norm else ""
        return f"{self.scale_source} ({self.scale_key}{norm})"

    @property
    def at_tolerated(self) -> Trial | None:
        """The trial of the level `tolerated`."""
        return next((trial for trial in self.trials if trial.level == self.tolerated), None)

    @property
    def at_broken(self) -> Trial | None:
        """The trial of the level `broken`."""
        return next((trial for trial in self.trials if trial.level == self.broken and not trial.held), None)

    @property
    def spacing(self) -> float | None:
        """The widest gap between the levels that were tried up to `tolerated`, or None where no gap matters."""
        if not self.tolerated or covers_lower_levels(self.fault):
            return None
        tried = sorted(trial.level for trial in self.trials if trial.level <= self.tolerated)
        widest = max(higher - lower for lower, higher in pairwise([0.0, *tried]))
        return float(f"{widest:.12g}")

    @property
    def note(self) -> str:
        """What qualifies the two levels."""
        if self.why_not:
            return f"not applicable: {self.why_not}"
        if self.outdated:
            return OUTDATED
        if self.at_broken is None:
            unchanged = all(trial.kept == 1 for trial in self.trials)
            return (
                "no level that was tried changed the return" if unchanged else "it held at every level that was tried"
            )
        if self.at_broken.unstable:
            return "the simulation diverged at the higher level"
        if self.at_broken.held is None:
            return f"{self.at_broken.episodes} episodes left the higher level undecided"
        return ""


def row_of(found: Tolerance) -> dict[str, object]:
    """Make a row of the table. It has each of COLUMNS, with None for what was not measured."""
    row = dict.fromkeys(COLUMNS)
    for name in (*ANSWER_COLUMNS, "scale", "spacing"):
        row[name] = getattr(found, name)
    if nearest := found.at_tolerated or found.at_broken:
        row["clean_return"] = nearest.clean_return
        row["clean_success_rate"] = nearest.clean_success_rate
    if held := found.at_tolerated:
        row["tolerated_return"] = held.mean_return
        row["tolerated_success_rate"] = held.success_rate
        row["episodes"] = held.episodes
        row["crashes"] = held.crashes
        row["crash_rate_below"] = held.crash_rate_below
    if found.at_broken:
        row["broken_return"] = found.at_broken.mean_return
    return row


def _to_version_2(content: formats.Content) -> formats.Content:
    """Mark each tolerance as outdated. Version 1 holds no returns from which its shares could be worked out anew."""
    found = content.get("tolerances")
    if not isinstance(found, list):
        return content
    return content | {"tolerances": [each | {"outdated": True} if isinstance(each, dict) else each for each in found]}


class _Stored(Spec):
    upgrades = (_to_version_2,)

    format_version: int = 2
    tolerances: tuple[Tolerance, ...]


def claim(folder: Path) -> None:
    """Refuse a folder in which the user's own files would be replaced."""
    files.require_ours(folder / RECORDS, '"tolerances"')
    files.require_ours(folder / TABLE, "env" if (folder / RECORDS).exists() else ",".join(ANSWER_COLUMNS))
    files.require_ours(folder / PAGE, "<title>robench")


def load(folder: Path) -> list[Tolerance]:
    path = folder / RECORDS
    return list(validate(_Stored, files.read_json(path), path).tolerances) if path.is_file() else []


def save(folder: Path, found: Sequence[Tolerance]) -> None:
    csvfile.write(folder / TABLE, COLUMNS, [list(row_of(each).values()) for each in found])
    files.write(folder / RECORDS, json.dumps(_Stored(tolerances=tuple(found)).model_dump(mode="json"), indent=1) + "\n")
