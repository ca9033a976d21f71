"""Keeping the results that a default folder held, before newer ones take their place."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from pathlib import Path

from robench.errors import InputError, RunError
from robench.progress import say
from robench.specs.manifest import MANIFEST
from robench.storage import files, records
from robench.storage.records import Run

EARLIER = "earlier"  # the folder for them, beside the default one
FAILED_RUN = "failed-run"  # the folder for what a failed run finished, inside a folder that holds an earlier run
NO_RESULTS = (".jobs", ".tolerance", ".work", files.LOCK)  # what only serves resuming


def next_folder(folder: Path) -> Path:
    """Name the first free folder of the form `earlier/<name>-<number>` beside `folder`."""
    candidates = (folder.parent / EARLIER / f"{folder.name}-{number}" for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def keep_run(folder: Path, newer: Sequence[Run]) -> None:
    """Copy away the run in `folder`, unless the `newer` ones repeat all that they replace. Hold the folder's lock."""
    replaced = [folder / FAILED_RUN]
    if not any(record.failed for run in newer for record in run.manifest.agents):
        replaced.append(folder)
    if all(_is_repeated(each, newer) for each in replaced):
        return
    kept = next_folder(folder)
    draft = kept.with_name(f".{kept.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        shutil.copytree(folder, draft, symlinks=True, ignore=shutil.ignore_patterns(*NO_RESULTS))
        draft.rename(kept)
    except OSError as error:
        raise RunError(f"cannot keep the run of {folder} in {kept} ({error}); free space, or give --out") from None
    say(f"the earlier run of {folder} is now in {kept}")


def keep_files(folder: Path, names: Iterable[str], kept: Path, what: str) -> None:
    """Copy those of these files that `folder` holds to `kept`. `what` names them for the user."""
    for name in names:
        if (folder / name).is_file():
            files.write(kept / name, (folder / name).read_bytes())
    say(f"{kept} now holds the earlier {what} of {folder}")


def write_keeping(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write a certificate's files, after copying away those of an earlier one whose tables differ."""
    tables = [name for name in contents if name.endswith(".csv") and (folder / name).is_file()]
    if any((folder / name).read_bytes() != contents[name] for name in tables):
        keep_files(folder, contents, next_folder(folder / "certificate"), "certificate")
    for name, content in contents.items():
        files.write(folder / name, content)


def free_name(path: Path, content: bytes) -> Path:
    """Name the first of `path`, NAME-2, NAME-3 and so on that is free, or already holds `content`."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(
        candidate
        for candidate in chain([path], numbered)
        if not candidate.exists() or (candidate.is_file() and candidate.read_bytes() == content)
    )


def _is_repeated(folder: Path, newer: Sequence[Run]) -> bool:
    if not (folder / MANIFEST).exists():
        return True
    try:
        older = records.load(folder, with_leaderboard=False)
    except InputError:
        return False
    return _results(older) <= set().union(*map(_results, newer))


def _results(run: Run) -> set[object]:
    """Collect every row of a run, with the weights, task and scale that each agent's rows are of."""
    agents = [(record.key, record.stored, str(record.task), record.scale.state) for record in run.manifest.agents]
    return {*agents, *run.episodes, *run.certificates, *run.certified_returns, *run.curves}
