import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from distributed import LocalCluster

import robench
from robench.attacks.gradient.pushing import Pusher
from robench.nn import compute
from robench.policies import ContinuousPolicy
from robench.runner import devices
from robench.runner.execution.cluster import Cluster
from robench.runner.execution.jobs import Job
from robench.runner.execution.workers import Resources, Workers
from tests.support import linear, save_tracker, target_of


def test_every_name_of_the_cpu_gives_the_same_director(least_suite, no_plots, monkeypatch):
    save_tracker(Path("agent"), (1, 0.5))
    runs = []
    for index, device in enumerate(["cpu", "cpu:0"]):
        monkeypatch.setenv("ROBENCH_CACHE", f"cache{index}")
        options = {"attack": "director", "eps": 0.1, "episodes": 2, "jobs": 1, "device": device, "out": f"run{index}"}
        runs.append(robench.run(least_suite, agent="agent", **options).run)
    assert runs[0].episodes == runs[1].episodes
    assert runs[0].manifest.agents[0].prepared == runs[1].manifest.agents[0].prepared


def test_on_another_device_a_push_still_sees_through_a_saturated_tanh(monkeypatch):
    monkeypatch.setattr(devices, "is_cpu", lambda device: False)  # the CPU stands in for a GPU
    target, _ = devices.ready(
        target_of(ContinuousPolicy(linear(30, -30), [2], -torch.ones(1), torch.ones(1), "tanh")), "cpu"
    )
    assert "OnDevice" in type(target.policy.net).__name__
    box = target.threat.around(torch.tensor([[1.0, 0.0]]), 0.1)
    shown = Pusher(target)(box, np.array([[-1.0]], np.float32), None, 1.0)
    assert (shown - box.centre).tolist() == [pytest.approx([-0.1, 0.1])]


def test_a_modules_plain_tensors_move_with_it():
    module = linear(1, 0)
    module.mean = torch.zeros(2)
    module[0].statistics = {"ranges": [torch.ones(2)]}
    moved = compute.copy_to(module, torch.device("meta"))
    assert moved.mean.is_meta and moved[0].statistics["ranges"][0].is_meta and moved[0].weight.is_meta
    assert not module.mean.is_meta and not module[0].weight.is_meta


def allows_tf32():
    return torch.backends.cudnn.allow_tf32


def test_jobs_run_without_tf32():
    job = Job("tf32", allows_tf32, Path("job.json"), bool)
    workers = Workers(Resources(jobs=1), [])
    workers.start(job)
    assert workers.finished() == (job, False) and allows_tf32()


def slow_length(parcel):
    time.sleep(0.1)  # Dask adds no workers for jobs that take no time
    return len(parcel)


def test_an_adaptive_cluster_starts_and_grows_for_the_jobs_that_wait():
    settings = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, threads_per_worker=1, **settings) as cluster:
        cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=1000)
        with closing(Cluster(cluster.scheduler_address, slow_length, None, patience=60)) as pool:
            assert pool.submit(b"abc").result(60) == 3
            pool.expect(200)
            cluster.wait_for_workers(2, timeout=60)
            assert len(cluster.workers) == 2
