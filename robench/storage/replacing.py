"""Replacing several files of a folder together: all of them change, or none does."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from robench.errors import RunError
from robench.storage import files

SCRATCH = ".robench-draft"  # holds the next three
NEW, EARLIER = "new", "earlier"  # the drafts, and copies of the files that they replace
JOURNAL = "journal"  # names every file that changes. It exists only while they do
PLACEHOLDER = "robench was stopped while it replaced the files of this folder. Run the command again.\n"


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder for the files that `replace_with_drafts` then moves to `folder`."""
    roll_back(folder)
    try:
        yield folder / SCRATCH / NEW
    finally:
        roll_back(folder)


def replace_with_drafts(folder: Path, index: str, obsolete: Collection[str]) -> None:
    """Move the drafts to `folder`, and delete the `obsolete` files there. Call it inside `drafting`.

    Readers start from the file `index`. It holds a placeholder meanwhile, so that a process which is killed
    leaves no mixture that could be taken for a whole.
    """
    scratch = folder / SCRATCH
    others = [name for name in names_in(scratch / NEW) if name != index]
    changing = [*others, *obsolete, index]
    name = index
    try:
        for name in changing:
            if (folder / name).exists():
                files.write(scratch / EARLIER / name, (folder / name).read_bytes())
        files.write(scratch / "placeholder", PLACEHOLDER)
        files.write(scratch / JOURNAL, "\n".join(changing))
        (scratch / "placeholder").replace(folder / index)
        for name in changing:
            if name in obsolete:
                (folder / name).unlink(missing_ok=True)
            else:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / NEW / name).replace(folder / name)
        (scratch / JOURNAL).unlink()
    except OSError as error:
        raise RunError(
            f"cannot replace {folder / name}: {error.strerror}; the folder keeps its earlier files, so close any "
            "program that has this one open, and run the command again"
        ) from error


def roll_back(folder: Path) -> None:
    """Undo a replacement that did not come to its end, in this process or in one that was killed."""
    scratch = folder / SCRATCH
    for name in files.read_text(scratch / JOURNAL).split("\n") if (scratch / JOURNAL).exists() else []:
        path, earlier = folder / name, scratch / EARLIER / name
        if folder.resolve() not in path.parent.resolve().joinpath(path.name).parents:
            continue  # no replacement wrote this line
        try:
            if not earlier.exists():
                path.unlink(missing_ok=True)
            elif not (path.exists() and path.read_bytes() == earlier.read_bytes()):
                Path(shutil.copyfile(earlier, scratch / "restored")).replace(path)
        except OSError as error:
            raise RunError(
                f"cannot restore {path}: {error.strerror}; the earlier files are safe in {scratch / EARLIER}, so "
                "close any program that has this one open, and run the command again"
            ) from error
    (scratch / JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def recover(folder: Path) -> None:
    """For a reader, which holds no lock: wait for a replacement that is under way, or undo one that was killed."""
    if (folder / SCRATCH / JOURNAL).exists():
        with files.exclusive(folder):
            roll_back(folder)


def names_in(folder: Path) -> list[str]:
    """The paths of all files below `folder`, relative to it."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
