from pathlib import Path

import numpy as np
import pytest
import torch

import robench
from robench.attacks.gradient.pushing import Pusher
from robench.policies import ContinuousPolicy
from robench.runner import devices
from tests.support import linear, save_tracker, target_of


def test_every_name_of_the_cpu_gives_the_same_director(suite, no_plots, monkeypatch):
    save_tracker(Path("agent"), (1, 0.5))
    runs = []
    for index, device in enumerate(["cpu", "cpu:0"]):
        monkeypatch.setenv("ROBENCH_CACHE", f"cache{index}")
        options = {"attack": "director", "eps": 0.1, "episodes": 2, "jobs": 1, "device": device, "out": f"run{index}"}
        runs.append(robench.run(suite, agent="agent", **options).run)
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
