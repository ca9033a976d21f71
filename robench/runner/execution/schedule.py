"""Running chains of jobs side by side, each job once.

A job whose result is kept is done again only if another needs its attachment, and that was dropped.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from robench.errors import RobenchError, RunError
from robench.progress import progress, warn
from robench.runner.execution.jobs import Chain, Job, T, resume
from robench.runner.execution.workers import Workers

WHOLE = 1000  # progress is counted in thousandths


class OutdatedError(RunError):
    """A job that gave another result when it was done again. The new one is kept, so the chains must start anew."""


@dataclass
class _Estimate:
    total: float
    done: float = 0

    def share(self, jobs_done: int, jobs_known: int) -> int:
        """By the jobs' costs, or by their number where they have none."""
        share = self.done / self.total if self.total > 0 else jobs_done / jobs_known
        return min(WHOLE - 1, round(WHOLE * share))


def complete(chains: Sequence[Chain[T]], workers: Workers, title: str, expected: float = 0) -> list[T]:
    """What each chain returns. If any failed, the first error is raised once the others have finished."""
    results = attempt(chains, workers, title, expected)
    for result in results:
        if isinstance(result, RobenchError):
            raise result
    return [result for result in results if not isinstance(result, RobenchError)]


def attempt(chains: Sequence[Chain[T]], workers: Workers, title: str, expected: float = 0) -> list[T | RobenchError]:
    """What each chain returns, or the error of a job that it needed.

    `expected` is the summed cost of the jobs to come, without those that prepare attacks, which are mostly at hand.
    """
    schedule = _Schedule(chains, workers, _Estimate(expected))
    with closing(workers):
        for index in range(len(chains)):
            schedule.advance(index)
        with progress(title, WHOLE, expected_seconds=schedule.estimate.total / workers.size) as report:
            while schedule.waiting:
                schedule.start_jobs()
                if (finished := workers.finished()) is not None:
                    schedule.finish(*finished)
                    report(schedule.share_done(), finished[0].title)
    return [schedule.returned[index] for index in range(len(chains))]


class _Schedule(Generic[T]):
    """Which chains wait for which jobs, and where each job stands. Jobs go by their files."""

    def __init__(self, chains: Sequence[Chain[T]], workers: Workers, estimate: _Estimate) -> None:
        self.estimate = estimate
        self.waiting: dict[int, Sequence[Job]] = {}
        self.returned: dict[int, T | RobenchError] = {}
        self._chains = chains
        self._workers = workers
        self._results: dict[Path, Any] = {}
        self._queued: dict[Path, Job] = {}
        self._running: set[Path] = set()
        self._sources: dict[Path, set[Path]] = {}  # of a queued job, those that are first done again
        self._outdated: OutdatedError | None = None

    def advance(self, index: int) -> None:
        """Run a chain until it ends, or needs a job that is not finished."""
        while all(job.file in self._results for job in self.waiting.get(index, ())):
            given = [self._results[job.file] for job in self.waiting.pop(index)] if index in self.waiting else None
            errors = [result for result in given or () if isinstance(result, RobenchError)]
            try:
                self.waiting[index] = resume(self._chains[index], errors[0] if errors else given)
            except StopIteration as end:
                self.returned[index] = end.value
                return
            except RobenchError as error:
                if not any(error is result for result in self._results.values()):  # the chain's own, and no job's
                    raise
                self.returned[index] = error
                return
            for job in self.waiting[index]:
                if job.file not in self._results and not self._is_pending(job.file):
                    self._recall_or_queue(job)

    def start_jobs(self) -> None:
        """Give each free worker the most urgent job that can start."""
        while self._workers.free and (ready := self._ready()):
            job = self._queued.pop(max(ready, key=lambda file: self._queued[file].priority))
            self._running.add(job.file)
            self._workers.start(job.loaded())
        self._workers.expect(len(self._queued))

    def finish(self, job: Job, result: Any) -> None:
        """Keep a job's result or error, and advance the chains."""
        self._running.remove(job.file)
        self.estimate.done += job.cost
        if isinstance(result, RobenchError):
            error = type(result)(f"{job.title}: {result}")
            error.__cause__ = result
            warn(str(error))
            self._fail(job.file, error)
        else:
            result = job.keep(result)
            if job.file in self._results and self._results[job.file] != result:
                self._outdated = OutdatedError(f"{job.title}: gave other episodes than in the earlier run")
            self._results[job.file] = result
        if self._outdated is None:
            for index in list(self.waiting):
                self.advance(index)
        elif not self._running:
            raise self._outdated

    def share_done(self) -> int:
        return self.estimate.share(len(self._results), len(self._results) + len(self._queued) + len(self._running))

    def _is_pending(self, file: Path) -> bool:
        return file in self._queued or file in self._running

    def _ready(self) -> list[Path]:
        if self._outdated:
            return []
        return [file for file in self._queued if not any(map(self._is_pending, self._sources[file]))]

    def _recall_or_queue(self, job: Job) -> None:
        if (result := job.recall()) is None:
            self._queue(job)
            self.estimate.total += job.cost if job.cache else 0
        else:
            self._results[job.file] = result
            self.estimate.total -= 0 if job.cache else job.cost

    def _queue(self, job: Job) -> None:
        """Queue a job, and those whose dropped attachments it reads."""
        lacking = job.lacking()
        self._queued[job.file] = job
        self._sources[job.file] = {source.file for source in lacking}
        for source in lacking:
            if not self._is_pending(source.file) and not isinstance(self._results.get(source.file), RobenchError):
                self._queue(source)
                self.estimate.total += source.cost
            if isinstance(error := self._results.get(source.file), RobenchError):
                self._fail(job.file, error)
                return

    def _fail(self, file: Path, error: RobenchError) -> None:
        """Give a job its error, and likewise every job that would read its attachment."""
        self._results[file] = error
        self._queued.pop(file, None)
        for reader in [each for each in self._queued if file in self._sources[each]]:
            self._fail(reader, error)
