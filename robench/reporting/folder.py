"""Writing a whole run folder."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from robench.errors import InputError
from robench.reporting import export, page, tables
from robench.specs.manifest import MANIFEST, REPLAY, Manifest
from robench.storage import files, records
from robench.storage.records import Run

DRAFT = ".draft"
OPTIONAL = (records.CERTIFIED_RETURNS, records.CURVES, *tables.DETAILS)  # the files that only some runs have


def replay_files(manifest: Manifest) -> set[Path]:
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
        stale = (replay_files(previous) - replay_files(run.manifest)) | set(map(Path, [*plots, *OPTIONAL]))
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


def copy_replay(runs: Sequence[Run], out: Path) -> None:
    """Copy the weights and prepared attacks of `runs` to the run in `out`."""
    for run in runs:
        for name in replay_files(run.manifest):
            source = run.folder / name
            for path in sorted(source.iterdir()) if source.is_dir() else [source]:
                if path.is_file() and not (copy := out / path.relative_to(run.folder)).exists():
                    files.write(copy, path.read_bytes())
