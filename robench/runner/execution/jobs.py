"""Keyed jobs, and the files that keep their results."""

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from robench.errors import InputError, RobenchError, RunError
from robench.nn import weights
from robench.progress import warn
from robench.storage import files, witnesses

T = TypeVar("T")
JOBS = files.JOBS
FORMAT_VERSION = 4  # of a finished job's file
READABLE_VERSIONS = (3, FORMAT_VERSION)  # 3 does not hold its attachment's hash. A job of any other is done again


def open_store(out: Path) -> None:
    """Make the folder of a run that keeps its finished jobs."""
    files.write(out / JOBS / ".gitignore", "*\n")


class Attached(NamedTuple):
    """What a job's work returns if it has bulky data too. That goes to the job's `attachment`, and stays on disk."""

    result: Any
    data: bytes


class Reading(NamedTuple):
    """Arguments of a job's work that come from other jobs' attachments. They are read only as the work starts."""

    arguments: Callable[[], Sequence[Any]]
    lacking: Callable[[], Sequence["Job"]]  # the jobs to do again first, since their attachments were dropped


@dataclass(frozen=True)
class Job:
    """Work whose result depends on nothing but what went into the name of its `file`.

    The result is of the type `result`, and is kept as JSON. Without that type it is tensors. A file of the same name
    in one of `cache_dirs` serves as well, and a new result is also put in the `cache`. A `droppable` job stays
    finished without its attachment.
    """

    title: str
    work: Callable[..., Any]
    file: Path
    result: type | None = None
    priority: float = 0  # higher ones start first
    cache_dirs: Sequence[Path] = ()
    cache: Path | None = None
    attachment: Path | None = None
    cost: float = 0  # the seconds that it is expected to take
    droppable: bool = False
    reading: Reading | None = None

    def lacking(self) -> Sequence["Job"]:
        """List the finished jobs that must be done again before this one can start."""
        return self.reading.lacking() if self.reading else ()

    def loaded(self) -> "Job":
        """Give the same job, whose work holds all of its arguments."""
        if self.reading is None:
            return self
        return replace(self, work=partial(self.work, *self.reading.arguments()), reading=None)

    def recall(self) -> Any:
        """The result from an earlier run, or None. A damaged file counts as none."""
        for folder in (*self.cache_dirs, self.file.parent, *([self.cache] if self.cache else [])):
            try:
                result = self._read(folder / self.file.name)
            except (InputError, KeyError, ValidationError):
                continue
            if folder != self.file.parent:
                self._write(self.file, result)
            return result
        return None

    def keep(self, result: Any) -> Any:
        """Store what `work` returned, and give the result without any attachment."""
        if isinstance(result, Attached):
            assert self.attachment is not None
            files.write(self.attachment, result.data)
            result = result.result
        self._write(self.file, result)
        try:
            if self.cache:
                self._write(self.cache / self.file.name, result)
        except RunError as error:
            warn(f"{error} with ROBENCH_CACHE")
        return result

    def _read(self, path: Path) -> Any:
        if self.result is None:
            return weights.load(path, require_checksum=True)
        content = files.read_json(path)
        dropped = self.droppable and self.attachment and not self.attachment.exists()
        checksum = files.digest(content["result"], content["attachment"] if dropped else self._attachment_hash())
        if content["format_version"] not in READABLE_VERSIONS or content["checksum"] != checksum:
            raise InputError(f"{path}: is damaged")
        return _adapter(self.result).validate_python(content["result"])

    def _attachment_hash(self) -> str | None:
        return witnesses.sha256_of(self.attachment) if self.attachment else None

    def _write(self, path: Path, result: Any) -> None:
        if self.result is None:
            weights.save(path, result)
        else:
            plain = _adapter(self.result).dump_python(result)
            attachment = self._attachment_hash()
            header = {"format_version": FORMAT_VERSION, "checksum": files.digest(plain, attachment)}
            files.write(path, json.dumps(header | {"attachment": attachment, "result": plain}))


# A chain yields the jobs that it needs next, is sent their results, and at last returns its own.
# A job's error is raised inside it.
Chain = Generator[Sequence[Job], list[Any], T]


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def resume(chain: Chain[T], answer: list[Any] | RobenchError | None) -> Sequence[Job]:
    """Give a chain its jobs' results or error, or None to start it, and return the jobs that it needs next."""
    if isinstance(answer, RobenchError):
        return chain.throw(answer)
    return next(chain) if answer is None else chain.send(answer)


def together(chains: Sequence[Chain[T]]) -> Chain[list[T]]:
    """One chain of several, whose jobs then run side by side."""
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(chains)))
    while answers:
        wanted = {}
        for index, answer in answers.items():
            try:
                wanted[index] = resume(chains[index], answer)
            except StopIteration as end:
                results[index] = end.value
        try:
            given = iter((yield [job for jobs in wanted.values() for job in jobs]))
        except RobenchError:
            answers = {}
            for index, jobs in wanted.items():  # every job has ended, so this only finds out whose failed
                try:
                    answers[index] = yield jobs
                except RobenchError as error:
                    answers[index] = error
            continue
        answers = {index: [next(given) for _ in jobs] for index, jobs in wanted.items()}
    return [results[index] for index in range(len(chains))]
