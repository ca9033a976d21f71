"""ONNX policies that round are played as they round, and get no certificate."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import robench
from tests.importers.policies import WIDE, actor, to_onnx

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = np.random.default_rng(0).normal(size=(50, 1, 2)).astype(np.float32)


def in_half(module):
    to_onnx(module.half(), torch.zeros(1, 2).half())
    module.float()
    return np.float16


def dynamic(module):
    path = to_onnx(module, torch.zeros(1, 2))
    quantization.quantize_dynamic(path, path)
    return np.float32


def unsigned(module):
    path = to_onnx(module, torch.zeros(1, 2))
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    return np.float32


def static(module):
    path = to_onnx(module, torch.zeros(1, 2))
    feeds = ({"obs": 2 * row} for row in ROWS)
    quantization.quantize_static(path, path, SimpleNamespace(get_next=lambda: next(feeds, None)), per_channel=True)
    return np.float32


@pytest.mark.parametrize("export", [in_half, dynamic, unsigned, static])
def test_it_acts_as_in_onnxruntime_and_has_the_gradients_of_its_original(export):
    torch.manual_seed(0)
    module = actor(nn.Tanh)
    dtype = export(module)
    robench.import_agent("policy.onnx", env=WIDE, out="agent")
    policy = robench.load_agent("agent")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession("policy.onnx", options)
    expected = np.array([session.run(None, {"obs": row.astype(dtype)})[0][0] for row in ROWS])
    gaps = np.abs(policy.act(ROWS[:, 0]) - expected)
    assert np.quantile(gaps, 0.9) < (5e-4 if export is in_half else 1e-6)
    assert robench.describe("agent", env=WIDE).policy.boundable.value is False

    if export is not dynamic:  # whose sums some CPUs cut, which makes it another function than its original
        rows = torch.tensor(ROWS[:, 0], requires_grad=True)
        ours, original = (torch.autograd.grad(net(rows).sum(), rows)[0] for net in (policy, module))
        assert (ours - original).norm() < 0.1 * original.norm()
