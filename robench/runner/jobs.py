"""Keyed jobs, and the files that keep their results."""

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from robench import files, weights
from robench.errors import InputError, RunError
from robench.progress import warn
from robench.specs.base import FORMAT_VERSION, check_version

T = TypeVar("T")
JOBS = ".jobs"


def open_store(out: Path) -> None:
    """Make the folder of a run that keeps its finished jobs."""
    files.write(out / JOBS / ".gitignore", "*\n")


@dataclass(frozen=True)
class Job:
    """Work whose result depends on nothing but what went into the name of its `file`.

    The result is tensors for a .safetensors file, and JSON values otherwise. A file of that name in one of
    `shelves` serves as well, and a new result is also put in the `cache`. Jobs of higher `priority` start first.
    """

    title: str
    work: Callable[[], Any]
    file: Path
    priority: float = 0
    shelves: Sequence[Path] = ()
    cache: Path | None = None

    def recall(self) -> Any:
        """The result from an earlier run, or None. A damaged file counts as none."""
        for folder in (*self.shelves, self.file.parent, *([self.cache] if self.cache else [])):
            try:
                result = _read(folder / self.file.name)
            except (InputError, KeyError):
                continue
            if folder != self.file.parent:
                _write(self.file, result)
            return result
        return None

    def keep(self, result: Any) -> None:
        _write(self.file, result)
        try:
            if self.cache:
                _write(self.cache / self.file.name, result)
        except RunError as error:
            warn(f"{error} with ROBENCH_CACHE")


# A chain yields the jobs that it needs next, is sent their results, and at last returns its own.
Chain = Generator[Sequence[Job], list[Any], T]


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return weights.load(path)
    check_version(content := files.read_json(path), path)
    return content["result"]


def _write(path: Path, result: Any) -> None:
    if path.suffix == ".safetensors":
        weights.save(path, result)
    else:
        files.write(path, json.dumps({"format_version": FORMAT_VERSION, "result": result}))
