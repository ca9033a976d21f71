"""Doing jobs here, in local processes, or on a cluster. Workers only compute: the driver writes every file."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cloudpickle
import gymnasium as gym
import loky

from robench import envs, progress
from robench.bounds.precision import full_precision
from robench.envs import profiler
from robench.errors import InputError, RobenchError, RunError, describe
from robench.nn import allocator, compute
from robench.runner.execution.jobs import Job
from robench.specs.suite import DEFAULT_TIMEOUT

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Resources:
    """Where a run's jobs are done, and how many seconds one may take."""

    jobs: int | None = None
    cluster: str | None = None
    device: str = "cpu"
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= 1024:
            raise InputError(f"--jobs is {self.jobs}; give a number of processes from 1 to 1024")
        if not 0 < self.timeout <= 1e8:
            raise InputError(f"--timeout is {self.timeout:g}; give a positive number of seconds")
        compute.check_device(self.device, here=self.cluster is None)


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many jobs it can do at a time."""

    def submit(self, parcel: bytes) -> Future[Any]:
        """Have `receive` called on `parcel`."""

    def expect(self, jobs: int) -> None:
        """Learn how many jobs wait for a free worker."""

    def abandon(self, future: Future[Any]) -> None:
        """Give up on a job that hangs."""

    def close(self) -> None: ...


class _Done(NamedTuple):
    """A job's result, with what it logged in a worker. The driver logs that, so that its settings apply."""

    result: Any
    messages: Sequence[progress.Message] = ()


class _NotPortableError(Exception):
    """A user's object that exists only in the driver's process."""


class _OverdueError(BaseException):
    """Not an Exception, which a user's code might swallow."""


def _perform(work: Callable[[], Any]) -> Any:
    allocator.release_freed_memory()
    try:
        with compute.one_thread(), profiler.switched_off(), full_precision(), progress.hidden_deprecations():
            return work()
    except RobenchError:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(describe(error)) from error


def receive(parcel: bytes) -> _Done:
    """Do a job in a worker. The `parcel` is the pickled work, with the specs of the tasks that it makes."""
    with progress.collected() as messages, progress.hidden_deprecations():
        try:
            work, specs = pickle.loads(parcel)  # from this run's own driver
        except Exception as error:
            raise _NotPortableError(describe(error)) from None
        with envs.registered(specs):
            result = _perform(work)
    return _Done(result, messages)


def _worker_environment() -> dict[str, str]:
    """One thread, and no deprecation warnings from the imports that come before a worker's first job."""
    ignored = [] if progress.debugging() else [f"ignore::{kind.__name__}" for kind in progress.DEPRECATIONS]
    return ONE_THREAD | {"PYTHONWARNINGS": ",".join([*ignored, *sys.warnoptions])}


def _start_worker(driver: int) -> None:
    """A worker leaves Ctrl-C to its driver, and ends when the driver does."""

    def follow_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    allocator.tune_allocator()
    if os.name == "posix":
        threading.Thread(target=follow_driver, daemon=True).start()


class Processes:
    """Each process has an executor of its own, so that one that dies or hangs takes no other job with it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._executors: dict[Future[Any], Any] = {}

    def submit(self, parcel: bytes) -> Future[Any]:
        idle = next((future for future in self._executors if future.done()), None)
        if idle is not None and not isinstance(idle.exception(), loky.BrokenProcessPool):
            executor = self._executors.pop(idle)
        else:
            if idle is not None:
                self.abandon(idle)
            executor = loky.ProcessPoolExecutor(
                1, initializer=_start_worker, initargs=(os.getpid(),), env=_worker_environment()
            )
        future: Future[Any] = executor.submit(receive, parcel)
        self._executors[future] = executor
        return future

    def expect(self, jobs: int) -> None:
        """Its size is fixed."""

    def abandon(self, future: Future[Any]) -> None:
        self._executors.pop(future).shutdown(kill_workers=True)

    def close(self) -> None:
        for future in list(self._executors):
            self.abandon(future)


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Interrupt the block after `seconds`, where the system and the thread allow it."""

    def ring(*_: object) -> None:
        raise _OverdueError

    usable = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    if not usable or signal.getitimer(signal.ITIMER_REAL)[0]:  # a timer that is running belongs to the caller
        yield
        return
    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


class _Started(NamedTuple):
    job: Job
    deadline: float


class Workers:
    """Starts jobs and waits for them, wherever the resources say. The tasks `env_ids` are registered there too."""

    def __init__(self, resources: Resources, env_ids: Iterable[str]) -> None:
        self._resources = resources
        self._specs = {name: gym.registry[name] for name in env_ids if name in gym.registry}
        self._running: dict[Future[Any], _Started] = {}
        self._pool: Pool = Processes(resources.jobs or loky.cpu_count())
        self._here = self._pool.size == 1 and not resources.cluster
        if resources.cluster:
            from robench.runner.execution.cluster import Cluster

            self._pool = Cluster(resources.cluster, receive, resources.jobs, resources.timeout)

    @property
    def size(self) -> int:
        """How many jobs can be done at a time."""
        return 1 if self._here else max(1, self._pool.size)

    @property
    def free(self) -> bool:
        return not self._running or (not self._here and len(self._running) < self._pool.size)

    def start(self, job: Job) -> None:
        future: Future[Any] = Future()
        if not self._here:
            try:
                parcel = cloudpickle.dumps((job.work, self._specs))
            except Exception as error:
                self._stay_here(describe(error))
            else:
                future = self._pool.submit(parcel)
        if self._here:
            future.set_result(_Done(self._perform_here(job)))
        self._running[future] = _Started(job, time.monotonic() + self._resources.timeout)

    def expect(self, jobs: int) -> None:
        """Tell the pool how many jobs wait for a free worker, so that it may grow."""
        if not self._here:
            self._pool.expect(jobs)

    def finished(self) -> tuple[Job, Any] | None:
        """Wait a moment for a job that was started. Its result is a RobenchError if it failed."""
        done = wait(self._running, timeout=1, return_when=FIRST_COMPLETED).done
        future = next(iter(done), min(self._running, key=lambda future: self._running[future].deadline))
        if not done and time.monotonic() < self._running[future].deadline:
            return None
        job = self._running.pop(future).job
        if not done:
            self._pool.abandon(future)
            return job, self._overdue()
        try:
            result, messages = future.result()
        except RobenchError as error:
            return job, error
        except _NotPortableError as error:
            self._stay_here(str(error))
            return job, self._perform_here(job)
        except loky.BrokenProcessPool:
            return job, RunError("its process died, perhaps out of memory; try fewer --jobs")
        for level, message in messages:
            progress.logger.log(level, message)
        return job, result

    def _overdue(self) -> RunError:
        return RunError(f"no result after {self._resources.timeout:g} s; if it is slow and not stuck, raise --timeout")

    def _perform_here(self, job: Job) -> Any:
        try:
            with _alarm(self._resources.timeout):
                return _perform(job.work)
        except _OverdueError:
            return self._overdue()
        except RobenchError as error:
            return error

    def _stay_here(self, cause: str) -> None:
        if not self._here:
            progress.warn(f"using one process, since the agent or its task cannot be sent to others ({cause:.120})")
        self._here = True

    def close(self) -> None:
        self._pool.close()
