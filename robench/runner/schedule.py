"""Running chains of jobs side by side, each job at most once and never again once its result is kept."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from robench.progress import progress
from robench.runner.jobs import Chain, Job, T
from robench.runner.workers import Workers


def complete(chains: Sequence[Chain[T]], workers: Workers, title: str) -> list[T]:
    """What each chain returns."""
    results: dict[Path, Any] = {}
    queued: dict[Path, Job] = {}
    running: set[Path] = set()
    waiting: dict[int, Sequence[Job]] = {}
    returned: dict[int, T] = {}

    def advance(index: int) -> None:
        while all(job.file in results for job in waiting.get(index, ())):
            given = waiting.pop(index, None)
            try:
                chain = chains[index]
                waiting[index] = next(chain) if given is None else chain.send([results[job.file] for job in given])
            except StopIteration as end:
                returned[index] = end.value
                return
            for job in waiting[index]:
                if job.file in results or job.file in queued or job.file in running:
                    continue
                if (result := job.recall()) is None:
                    queued[job.file] = job
                else:
                    results[job.file] = result

    for index in range(len(chains)):
        advance(index)
    with closing(workers), progress(title, len(chains), len(returned)) as report:
        while waiting:
            while queued and workers.free:
                job = queued.pop(max(queued, key=lambda file: queued[file].priority))
                running.add(job.file)
                workers.start(job)
            job, result = workers.finished()
            job.keep(result)
            running.remove(job.file)
            results[job.file] = result
            for index in list(waiting):
                advance(index)
            report(len(returned), job.title)
    return [returned[index] for index in range(len(chains))]
