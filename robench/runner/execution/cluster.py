"""A Dask cluster as a pool of workers. Jobs and results travel through it, so it needs no shared disk."""

import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from robench.errors import InputError, RobenchError, RunError, describe, require_extra
from robench.progress import say
from robench.runner.provenance import differences, software

CONNECT_SECONDS = 15
MAX_STAND_INS = 1000
_NO_WORKER_HAS = {"robench-waiting-job": 1}  # a resource of Dask's, so that a stand-in never runs
_DASK_LOG = logging.getLogger("distributed")
_ONE_JOB_AT_A_TIME = threading.Lock()  # torch's thread count and random state belong to the whole process


def _do_job(receive: Callable[[bytes], Any], parcel: bytes, expected: dict[str, str]) -> tuple[Any, Exception | None]:
    """Runs on a worker. Errors come back as values, so that they stand apart from Dask's own."""
    if differing := differences(software(), expected):
        return None, RunError(f"a Dask worker has another {' and '.join(differing)} than the driver; install the same")
    try:
        with _ONE_JOB_AT_A_TIME:
            return receive(parcel), None
    except Exception as error:
        return None, error


class Cluster:
    """One job for each worker process, and at most `limit` at a time. Dask repeats a job whose worker died."""

    def __init__(self, address: str, receive: Callable[[bytes], Any], limit: int | None, patience: float) -> None:
        require_extra("cluster", "--cluster")
        from distributed import Client

        if not re.search(r":\d+/?$", address):
            raise InputError(f"--cluster {address!r} has no port; give the scheduler's address, as in tcp://HOST:8786")
        self._dask_log_level = _DASK_LOG.level
        _DASK_LOG.setLevel(logging.CRITICAL)  # until `close`: its errors are raised too, and reported once from there
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:
            _DASK_LOG.setLevel(self._dask_log_level)
            raise InputError(
                f"cannot reach a Dask scheduler at {address!r} ({describe(error):.120}); start one, or fix --cluster"
            ) from None
        self._receive, self._limit, self._patience = receive, limit or 10**6, patience
        self._tasks: dict[Future[Any], Any] = {}  # Dask's own future for each job that is still awaited
        self._busy: dict[Future[Any], str | None] = {}  # the worker of each job under way, or hanging
        self._stand_ins: list[Any] = []
        self._workers: list[str] = []
        self._counted = -float("inf")

    @property
    def size(self) -> int:
        if time.monotonic() - self._counted > 1:
            try:
                self._workers, self._counted = sorted(self._client.nthreads()), time.monotonic()
            except Exception as error:
                raise RunError(f"lost the Dask scheduler ({describe(error):.120}); run the command again") from None
        hanging = {worker for future, worker in self._busy.items() if future not in self._tasks}
        return min(self._limit, len(set(self._workers) - hanging))

    def submit(self, parcel: bytes) -> Future[Any]:
        self._busy = {future: worker for future, worker in self._busy.items() if not future.done()}
        self._tasks = {future: task for future, task in self._tasks.items() if not future.done()}
        if not self.size:
            say("waiting for a Dask worker")
            self.expect(max(1, len(self._stand_ins)))
        deadline = time.monotonic() + self._patience
        while not self.size:
            if time.monotonic() > deadline:
                raise RunError(
                    f"no Dask worker was free for {self._patience:g} s; start one, and run the command again"
                )
            time.sleep(0.2)
        idle = next((worker for worker in self._workers if worker not in self._busy.values()), None)
        task = self._client.submit(
            _do_job, self._receive, parcel, software(), pure=False, workers=idle, allow_other_workers=idle is not None
        )
        future: Future[Any] = Future()
        self._tasks[future], self._busy[future] = task, idle

        def finish(task: Any) -> None:
            if future not in self._tasks:
                return
            try:
                result, error = task.result()
            except BaseException as lost:
                result, error = None, RunError(f"the cluster lost it ({describe(lost):.120})")
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)

        task.add_done_callback(finish)
        return future

    def expect(self, jobs: int) -> None:
        """Show the scheduler a stand-in for each waiting job, since an adaptive cluster grows only for tasks it sees.

        The jobs themselves stay here until a worker is free, so that their timeouts do not count the wait.
        """
        running = sum(not future.done() for future in self._tasks)
        wanted = max(0, min(jobs, self._limit - running, MAX_STAND_INS))
        del self._stand_ins[wanted:]  # Dask forgets a task whose future is gone
        while len(self._stand_ins) < wanted:
            self._stand_ins.append(self._client.submit(_do_job, pure=False, resources=_NO_WORKER_HAS))

    def abandon(self, future: Future[Any]) -> None:
        """Dask cannot stop a running job, so its worker is no longer counted."""
        self._tasks.pop(future).cancel()

    def close(self) -> None:
        self._tasks.clear()
        self._stand_ins.clear()
        with suppress(OSError, RobenchError, TimeoutError):
            self._client.close()
        _DASK_LOG.setLevel(self._dask_log_level)
