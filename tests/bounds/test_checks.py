"""Broken weights, broken bounds, precision and devices."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import robench
from robench.bounds import METHODS, Bounds, engine, lirpa, propagate, to_layers
from robench.bounds.methods import BUILT_IN
from robench.bounds.precision import full_precision
from robench.errors import RunError
from robench.nn.networks import Normalise, mlp
from robench.threats import Threat
from tests.bounds.test_engine import Scaled
from tests.bounds.test_methods import Streams

BOX = torch.zeros(2, 4), torch.ones(2, 4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_an_error(method, value):
    if method not in BUILT_IN and lirpa.version() is None:
        pytest.skip("auto_LiRPA is not installed")
    for index in range(6):
        net = mlp([4, 8, 8, 2]).requires_grad_(False)
        list(net.parameters())[index].view(-1)[0] = value
        with pytest.raises(robench.InputError, match="NaN or infinity"):
            robench.output_bounds(net, *BOX, method)


@pytest.mark.parametrize("method", BUILT_IN)
def test_a_division_by_zero_and_an_overflow_are_errors(method):
    with pytest.raises(robench.InputError, match="divides by zero"):
        robench.output_bounds(nn.Sequential(Normalise(torch.zeros(4), torch.zeros(4)), nn.Tanh()), *BOX, method)
    net = mlp([4, 8, 8, 2]).requires_grad_(False)
    for parameter in net.parameters():
        parameter.fill_(1e20)
    with pytest.raises(RunError, match="not finite"):
        robench.output_bounds(net, *BOX, method, effort=0)


def test_the_unchecked_path_does_not_lose_a_nan():
    net = mlp([4, 8, 8, 2]).requires_grad_(False)
    net[0].weight[0, 1] = torch.nan
    assert torch.cat(propagate(to_layers(net, torch.float64), *(side.double() for side in BOX), "crown")).isnan().all()


@pytest.mark.parametrize("method", ["crown-ibp", "crown"])
def test_crossed_bounds_are_an_error(method, monkeypatch):
    honest = engine.backward_bounds
    monkeypatch.setattr(engine, "backward_bounds", lambda *arguments: honest(*arguments)[::-1])
    with pytest.raises(RunError, match="exceeds its upper bound"):
        robench.output_bounds(mlp([4, 8, 2]), *BOX, method)


def test_bounds_that_rounding_crossed_widen_to_hold_both():
    one = torch.ones(1, 1, dtype=torch.float64)
    assert engine.intersect((one, one), (one + 1e-15, one + 1)) == (one, one + 1e-15)
    with pytest.raises(RunError):
        engine.intersect((one, one), (one + 1e-6, one + 1))


def test_tf32_and_autocast_are_off_inside_and_restored_afterwards():
    net, seen = Scaled(), []
    net.inner.register_forward_hook(lambda *_: seen.append(settings()))

    def settings():
        matmul = torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32
        return *matmul, torch.backends.cudnn.allow_tf32, torch.is_autocast_enabled("cpu")

    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu"):
            with full_precision():
                net(torch.zeros(1, 3))
            assert settings() == ("high", True, True, True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [("highest", False, False, False)]


def test_the_callers_autocast_changes_no_bound():
    net = mlp([4, 32, 2]).requires_grad_(False)
    with torch.autocast("cpu"):
        inside = robench.output_bounds(net, *BOX)
    torch.testing.assert_close(inside, robench.output_bounds(net, *BOX), rtol=0, atol=0)


def networks():
    layers = [nn.Sigmoid(), nn.LayerNorm(4), nn.SiLU(), nn.BatchNorm1d(4), nn.Softplus(), nn.ELU(), nn.Hardtanh()]
    chain = nn.Sequential(nn.Linear(3, 4), *layers, nn.LeakyReLU(), mlp([4, 4, 4, 2])).eval()
    return [(chain, 3), (Scaled(), 3), (Streams(), 5)]


def test_every_constant_lies_on_the_device_of_the_weights():
    for net, _ in networks():
        tensors = [value for layer in to_layers(net.to("meta")) for value in vars(layer).values()]
        assert {value.device.type for value in tensors if torch.is_tensor(value)} == {"meta"}


class Devices(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen |= {x.device.type for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("method", BUILT_IN)
def test_no_tensor_is_made_on_the_default_device(method):
    """With the default on `meta`, the CPU stands in for a GPU: a tensor that ignores the box's device shows."""
    for net, inputs in networks():
        box, chosen = Threat(torch.ones(inputs)).around(torch.randn(2, inputs), 0.5), torch.zeros(2, dtype=int)
        actions = net(box.centre).shape[1]
        with torch.device("meta"), Devices() as devices:
            Bounds(net, effort=0.0003).margins(box, chosen, actions, method)
        assert devices.seen == {"cpu"}
