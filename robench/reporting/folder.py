"""Writing a whole run folder, from one run or from several."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from robench import files, records
from robench.errors import InputError, NotComparableError
from robench.records import Run
from robench.reporting import export, page, tables
from robench.specs.manifest import MANIFEST, REPLAY, Entry, Manifest

DRAFT = ".draft"
OPTIONAL = (records.CERTIFIED_RETURNS, records.CURVES, *tables.DETAILS)  # the files that only some runs have


def _replay_files(manifest: Manifest) -> set[Path]:
    lists = (names for entry in manifest.agents for names in [[entry.stored], *entry.prepared.values()])
    return {Path(REPLAY, name) for names in lists for name in names if name}


def publish(run: Run, pdf: bool = False) -> None:
    """Write every file of `run`, and remove those that only the folder's previous run had.

    The files are drafted apart and then moved, the manifest last, so a full disk leaves the previous run whole.
    """
    stale: set[Path] = set()
    with suppress(InputError):
        previous = records.load_manifest(run.folder)
        plots = (name for entry in previous.agents for name in page.plot_names(entry.task.env))
        stale = (_replay_files(previous) - _replay_files(run.manifest)) | set(map(Path, [*plots, *OPTIONAL]))
    shutil.rmtree((draft := replace(run, folder=run.folder / DRAFT)).folder, ignore_errors=True)
    try:
        tables.write(draft)
        export.write(draft)
        records.save(draft)
        page.write(draft, pdf)
        names = sorted((Path(path.name) for path in draft.folder.iterdir()), key=lambda name: name == Path(MANIFEST))
        if blocked := [name for name in names if (run.folder / name).is_dir()]:
            raise InputError(f"{run.folder / blocked[0]}: is a folder, where robench writes a file; move it away")
        (run.folder / MANIFEST).unlink(missing_ok=True)
        for name in names:
            (draft.folder / name).replace(run.folder / name)
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)
    stale -= set(names)
    for path in (run.folder / name for name in stale):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _same_threat(one: Entry, other: Entry) -> bool:
    def threat(entry: Entry) -> object:
        scale = entry.scale if one.task.wrappers == other.task.wrappers else entry.scale.sizes
        return scale, entry.limits, entry.eps, entry.poisons, {a for a in entry.attacks if records.BORROWED not in a}

    return threat(one) == threat(other)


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
            if run is other_run or entry.task.env != other.task.env:
                continue
            if entry.task.args != other.task.args:
                raise NotComparableError(f"{pair} are not comparable: one is on {other.task}, and one on {entry.task}")
            if not entry.behaves_as(other.task_sample):
                raise NotComparableError(
                    f"{pair} are not comparable: {entry.task.env} gave them other observations or rewards; "
                    "repeat one on the other's version of the task"
                )
            if not _same_threat(entry, other):
                raise NotComparableError(
                    f"{pair} are not comparable: their scales, eps or attacks differ on {entry.task.env}; "
                    "give both agents to one `robench run`"
                )
    for run in runs:
        for name in _replay_files(run.manifest):
            source = run.folder / name
            for path in sorted(source.iterdir()) if source.is_dir() else [source]:
                if path.is_file() and not (copy := out / path.relative_to(run.folder)).exists():
                    files.write(copy, path.read_bytes())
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
