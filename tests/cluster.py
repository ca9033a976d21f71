"""A Dask cluster on this machine, whose workers start quickly."""

import os
from contextlib import contextmanager

import dask
from distributed import LocalCluster
from distributed.utils import get_mp_context


@contextmanager
def local_cluster(workers):
    """Give the scheduler's address. The workers are forked from one fresh process, so torch is imported only once."""
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        get_mp_context().set_forkserver_preload(["distributed", "robench.runner"])
        with LocalCluster(n_workers=workers, env={"ROBENCH_CACHE": os.environ["ROBENCH_CACHE"]}, **settings) as cluster:
            yield cluster.scheduler_address
