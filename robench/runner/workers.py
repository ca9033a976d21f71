"""Doing jobs in local processes. Workers only compute: the driver writes every file."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import cloudpickle
import gymnasium as gym
import loky

from robench import compute
from robench.errors import RobenchError, RunError, describe
from robench.progress import warn
from robench.runner.jobs import Job

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class _NotPortableError(Exception):
    """A user's object that exists only in the driver's process."""


def _perform(job: Job) -> Any:
    try:
        with compute.one_thread():
            return job.work()
    except (Exception, SystemExit) as error:
        kind = type(error) if isinstance(error, RobenchError) else RunError
        raise kind(f"{job.title}: {describe(error)}") from error


def _begin(driver: int) -> None:
    def follow_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=follow_driver, daemon=True).start()


def _receive(parcel: bytes) -> Any:
    try:
        job, specs = pickle.loads(parcel)  # from this run's own driver
    except Exception as error:
        raise _NotPortableError(describe(error)) from None
    gym.registry.update(specs)
    return _perform(job)


class Workers:
    """Up to `count` jobs at a time. `env_ids` are registered in the workers as they are here."""

    def __init__(self, count: int | None, env_ids: Iterable[str]) -> None:
        self._count = count or loky.cpu_count()
        self._specs = {name: gym.registry[name] for name in env_ids if name in gym.registry}
        self._pool: Any = None
        self._running: dict[Future[Any], Job] = {}

    @property
    def free(self) -> bool:
        return len(self._running) < self._count

    def start(self, job: Job) -> None:
        if self._count > 1:
            try:
                parcel = cloudpickle.dumps((job, self._specs))
            except Exception as error:
                self._stay_local(describe(error))
            else:
                self._pool = self._pool or loky.ProcessPoolExecutor(
                    self._count, initializer=_begin, initargs=(os.getpid(),), env=ONE_THREAD
                )
                self._running[self._pool.submit(_receive, parcel)] = job
                return
        done: Future[Any] = Future()
        done.set_result(_perform(job))
        self._running[done] = job

    def finished(self) -> tuple[Job, Any]:
        """Wait for any job that was started."""
        future = wait(self._running, return_when=FIRST_COMPLETED).done.pop()
        job = self._running.pop(future)
        try:
            return job, future.result()
        except _NotPortableError as error:
            self._stay_local(str(error))
            return job, _perform(job)
        except loky.BrokenProcessPool:
            raise RunError(
                f"a worker process died, perhaps out of memory, near {job.title}; "
                "run the command again to resume, with fewer --jobs"
            ) from None

    def _stay_local(self, cause: str) -> None:
        if self._count > 1:
            warn(f"using one process, since the agent or its task cannot be sent to others ({cause:.120})")
        self._count = 1

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
