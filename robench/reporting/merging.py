"""Several runs as one."""

from collections.abc import Sequence
from pathlib import Path

from robench.errors import InputError, NotComparableError
from robench.reporting.folder import copy_replay, publish
from robench.specs.manifest import AgentRecord
from robench.storage import witnesses
from robench.storage.records import Run


def _conditions(run: Run, entry: AgentRecord) -> object:
    """What two agents must have faced alike to stand in one table."""
    settings = run.manifest.protocol
    faced = {}
    for threat in entry.threats(settings):
        own_adversaries = {adversary for adversary in threat.adversaries if adversary.lender is None}
        faced[threat.name] = (threat.about.parts, threat.levels, own_adversaries)
    identity = entry.threat_identity(settings) if settings.units == "task" else None
    return identity, entry.poisons, faced


def merge(runs: Sequence[Run], out: Path, pdf: bool = False) -> Run:
    """One run of all the agents of `runs`, which must have followed one protocol, written to `out`."""
    first, entries = runs[0], [(run, entry) for run in runs for entry in run.manifest.agents]
    for run in runs:
        ours, theirs = first.manifest.protocol.plain(), run.manifest.protocol.plain()
        if differing := [key for key in ours | theirs if key != "suite" and ours.get(key) != theirs.get(key)]:
            raise NotComparableError(
                f"{first.folder} and {run.folder} are not comparable: they differ in {', '.join(differing)}; "
                "repeat one with the other's settings"
            )
    for index, (run, entry) in enumerate(entries):
        for other_run, other in entries[:index]:
            pair = f"{other_run.folder} and {run.folder}"
            if entry.key == other.key:
                raise InputError(f"{pair} both hold an agent {entry.label}; leave a run out")
            if run is other_run or (entry.task.env, entry.task.args) != (other.task.env, other.task.args):
                continue
            if change := entry.code_change(other.code or {}):
                raise NotComparableError(f"{pair} are not comparable: {change}; repeat the earlier of them")
            if not entry.behaves_as(other.task_sample):
                raise NotComparableError(
                    f"{pair} are not comparable: {entry.task.env} gave them other observations or rewards; "
                    "repeat one on the other's version of the task"
                )
            if _conditions(run, entry) != _conditions(other_run, other):
                raise NotComparableError(
                    f"{pair} are not comparable: their scales, eps or attacks differ on {entry.task.env}; "
                    "give both agents to one `robench run`"
                )
    copy_replay(runs, out)
    for run in runs:
        witnesses.copy(run.folder, run.manifest.agents, out)
    merged = Run(
        first.manifest.model_copy(update={"agents": tuple(entry for _, entry in entries)}),
        [row for run in runs for row in run.episodes],
        [row for run in runs for row in run.certificates],
        out,
        certified_returns=[row for run in runs for row in run.certified_returns],
        curves=[row for run in runs for row in run.curves],
    )
    publish(merged, pdf)
    return merged
