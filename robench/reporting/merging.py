"""Several runs as one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from robench import __version__
from robench.errors import InputError, NotComparableError
from robench.reporting.folder import copy_replay, publish
from robench.specs.manifest import AgentRecord, Manifest
from robench.storage import witnesses
from robench.storage.records import Run

# What a user sets each of a run's settings with. The first that differs is named, since it may explain later ones.
OPTIONS = {
    "faults": "the kind of --suite",
    "norm": "the norm of --suite",
    "budget_name": "--budget",
    "budget.episodes": "--episodes",
    "seed": "--seed",
    "units": "--units",
    "action_mode": "--stochastic",
    "own_critics": "--own-critics",
    "bounds": "--bounds",
}


def merge(runs: Sequence[Run], out: Path, pdf: bool = False) -> Run:
    """Write one run of all the agents of `runs` to `out`. They must have followed one protocol."""
    for run in runs[1:]:
        _require_same_settings(runs[0], run)
    entries = [(run, entry) for run in runs for entry in run.manifest.agents]
    for index, (run, entry) in enumerate(entries):
        for earlier_run, earlier in entries[:index]:
            _require_comparable(earlier_run, earlier, run, entry)
    copy_replay(runs, out)
    for run in runs:
        witnesses.copy(run.folder, run.manifest.agents, out)
    merged = Run(
        _manifest(runs),
        [row for run in runs for row in run.episodes],
        [row for run in runs for row in run.certificates],
        out,
        certified_returns=[row for run in runs for row in run.certified_returns],
        curves=[row for run in runs for row in run.curves],
    )
    publish(merged, pdf)
    return merged


def _manifest(runs: Sequence[Run]) -> Manifest:
    """Join the manifests. If several releases measured the agents, each agent keeps the name of its own."""
    records = []
    for run in runs:
        for entry in run.manifest.agents:
            release = entry.release or run.manifest.versions.get("robench")
            records.append(entry.model_copy(update={"release": release}))
    releases = list(dict.fromkeys(record.release for record in records if record.release))
    if len(releases) == 1:
        records = [record.model_copy(update={"release": None}) for record in records]
    versions = runs[0].manifest.versions
    if releases:  # as a baseline, a run that is partly of another release must have its agents play again
        versions = versions | {"robench": min(releases, key=lambda release: release == __version__)}
    return runs[0].manifest.model_copy(update={"agents": tuple(records), "versions": versions})


def _by_dotted_key(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _by_dotted_key(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _in_words(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_in_words, value)) or "none"
    return "none" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def _refusal(first: Run, second: Run, cause: str, fix: str) -> NotComparableError:
    return NotComparableError(f"{first.folder} and {second.folder} are not comparable: {cause}; {fix}")


def _require_same_settings(first: Run, second: Run) -> None:
    ours = dict(_by_dotted_key(first.manifest.protocol.plain()))
    theirs = dict(_by_dotted_key(second.manifest.protocol.plain()))
    for key in [*OPTIONS, *ours, *theirs]:
        if key != "suite" and ours.get(key) != theirs.get(key):
            setting = OPTIONS.get(key, f"their suites' {key}")
            cause = f"they differ in {setting} ({_in_words(ours.get(key))} against {_in_words(theirs.get(key))})"
            raise _refusal(first, second, cause, "repeat one with the other's settings")


def _conditions(run: Run, entry: AgentRecord, unseen: Collection[int]) -> dict[str, object]:
    """List what two agents must have faced alike to stand in one table, by the words for it.

    The scale of the `unseen` inputs does not count, since no error in them could reach one of the two.
    """
    settings = run.manifest.protocol
    threats = entry.threats(settings)
    faced: dict[str, object] = {"the faults": sorted(entry.faults)}
    for threat in threats:
        faced["--eps" if threat.combined else f"the levels of {threat.name}"] = threat.levels
        if threat.combined:
            faced["the attacks"] = sorted(each.text for each in threat.adversaries if each.lender is None)
        else:
            faced[f"the settings of {threat.name}"] = [part.plain() for part in threat.about.parts]
    faced |= {f"the poison {name}": poison.plain() for name, poison in entry.poisons.items()}
    if settings.units == "task":
        identity = entry.threat_identity(settings, unseen)
        faced["the scale of eps"] = identity.scale
        faced["the range of the inputs"] = identity.limits
    return faced


def _require_comparable(first: Run, ours: AgentRecord, second: Run, theirs: AgentRecord) -> None:
    env = ours.task.env
    if ours.key == theirs.key:
        raise InputError(f"{first.folder} and {second.folder} both hold an agent {ours.label}; leave a run out")
    if first is second or (env, ours.task.args) != (theirs.task.env, theirs.task.args):
        return
    if change := theirs.code_change(ours.code or {}):
        raise _refusal(first, second, change, "repeat the earlier of them")
    if not theirs.behaves_as(ours.task_sample):
        cause = f"{env} gave them other observations or rewards"
        raise _refusal(first, second, cause, "repeat one on the other's version of the task")
    unseen = {place for entry in (ours, theirs) for wrapper in entry.task.wrappers for place in wrapper.fixed_inputs}
    our_conditions = _conditions(first, ours, unseen)
    their_conditions = _conditions(second, theirs, unseen)
    for name in our_conditions | their_conditions:
        values = our_conditions.get(name), their_conditions.get(name)
        if values[0] != values[1]:
            cause = f"on {env} they differ in {name} ({_in_words(values[0]):.100} against {_in_words(values[1]):.100})"
            raise _refusal(first, second, cause, "give both agents to one `robench run`")
