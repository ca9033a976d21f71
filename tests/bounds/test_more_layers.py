"""SiLU, GELU, Softplus, LayerNorm and frozen BatchNorm."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import robench
from robench.bounds import Bounds, to_layers
from robench.bounds.methods import BUILT_IN
from robench.bounds.normalisation import DivideByRms
from robench.bounds.smooth_relus import Gelu, Silu, TanhGelu
from robench.threats import Threat


@pytest.fixture(autouse=True)
def _only_our_engine(monkeypatch):
    monkeypatch.setattr("robench.bounds.lirpa.version", lambda: None)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, nn.Sigmoid()
        self.gain, self.bias = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.function(self, x)


def scrambled(norm):
    """Gains of both signs, one of them zero, and statistics far from their defaults."""
    for name, values in norm.state_dict().items():
        if values.is_floating_point():
            values.copy_(torch.rand_like(values) + 0.1 if name == "running_var" else torch.randn_like(values))
    norm.weight.data.view(-1)[0] = 0
    return norm.eval()


ACTIVATIONS = {
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "tanh gelu": lambda: nn.GELU("tanh"),
    "softplus": nn.Softplus,
    "softplus with a drop": lambda: nn.Softplus(3, 1),
}
BLOCKS = ACTIVATIONS | {
    "x * sigmoid(x)": lambda: Calls(lambda _, x: x * torch.sigmoid(x)),
    "a sigmoid module's gate": lambda: Calls(lambda self, x: torch.mul(self.gate(x), x)),
    "gelu by erf": lambda: Calls(lambda _, x: x * (torch.erf(x / 1.4142135381698608) + 1) * 0.5),
    "gelu by erf, halved first": lambda: Calls(lambda _, x: 0.5 * x * (1 + (x * 0.3).erf())),
    "calls": lambda: Calls(lambda _, x: F.softplus(F.gelu(F.silu(x), approximate="tanh"), 2)),
    "layer norm": lambda: nn.Sequential(scrambled(nn.LayerNorm(8)), nn.ReLU()),
    "layer norm last": lambda: nn.Sequential(nn.Tanh(), nn.LayerNorm(8, elementwise_affine=False)),
    "layer norm called": lambda: Calls(lambda self, x: F.silu(F.layer_norm(x, (8,), self.gain, self.bias))),
    "batch norm": lambda: nn.Sequential(scrambled(nn.BatchNorm1d(8)), nn.ReLU()),
}


def searched_range(net, box, starts=12):
    """The least and the largest outputs that gradient ascent finds, from random starts, in double precision."""
    net, outputs = copy.deepcopy(net).double(), net(box.centre).shape[1]
    signs = torch.cat([torch.eye(outputs), -torch.eye(outputs)]).repeat_interleave(starts * len(box.centre), 0)
    many = box[torch.arange(len(signs)) % len(box.centre)]
    points, found = many.sample(2 * torch.rand_like(many.centre) - 1), []
    for step in range(12):
        values = net(points.requires_grad_())
        found.append(values.detach().unflatten(0, (-1, len(box.centre))))
        points = many.step(points.detach(), torch.autograd.grad((values * signs).sum(), points)[0], 0.7**step)
    return torch.cat(found).aminmax(dim=0)


def assert_all_methods_hold(net, shape, radii, norm="linf"):
    """Returns how much wider than the searched range `crown` is, in the first box."""
    net, radii = net.requires_grad_(False).double(), torch.tensor(radii, dtype=torch.float64)
    box = Threat(torch.ones(shape).double(), norm=norm).around(torch.randn(len(radii), *shape).double(), radii)
    least, most = searched_range(net, box)
    found = {method: Bounds(net, effort=0.001).over(box, method) for method in BUILT_IN}
    for method, (low, high) in found.items():
        assert (low <= least + 1e-10).all() and (most - 1e-10 <= high).all(), method
    return (found["crown"][1] - found["crown"][0])[0].sum() / (most - least)[0].sum()


@pytest.mark.parametrize("block", BLOCKS)
def test_no_search_gets_past_the_bounds_and_small_boxes_are_tight(block):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), BLOCKS[block](), nn.Linear(8, 8), BLOCKS[block](), nn.Linear(8, 2))
    for layer in net[::2]:
        layer.weight.data *= 3
    assert assert_all_methods_hold(net, [3], [1e-3, 0, 0.1, 0.5, 20]) < 1.2


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_normalisation_of_the_inputs_and_of_feature_maps(norm):
    torch.manual_seed(0)
    flat = nn.Sequential(scrambled(nn.LayerNorm(4)), nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2))
    looseness = assert_all_methods_hold(flat, [4], [1e-3, 0.2, 3], norm)
    assert looseness < (1.1 if norm == "linf" else 2)  # before a LayerNorm, a ball counts as the box around it
    for layer in (nn.BatchNorm2d(3), nn.LayerNorm([3, 3, 3]), nn.LayerNorm(3)):
        net = nn.Sequential(nn.Conv2d(1, 3, 2), scrambled(layer), nn.SiLU(), nn.Flatten(), nn.Linear(27, 2))
        assert assert_all_methods_hold(net, [1, 4, 4], [1e-4, 0.05, 1], norm) < (1.1 if norm == "linf" else 4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_lines_and_intervals_enclose_the_function_and_touch_it(name):
    torch.manual_seed(0)
    module = ACTIVATIONS[name]()
    (layer,) = to_layers(module, torch.float64)
    lower = (torch.randn(600) * torch.tensor([1, 4, 30]).repeat(200)).double()
    upper = lower + 10 ** (torch.rand(600).double() * 10 - 8)
    x = torch.lerp(lower, upper, torch.linspace(0, 1, 2001).double()[:, None])
    y, lines, (low, high) = module(x), layer.lines(lower, upper), layer.interval(lower, upper)
    below, above = lines.lower_slope * x + lines.lower_offset, lines.upper_slope * x + lines.upper_offset
    for gap in (y - below, above - y, y - low, high - y):
        assert gap.min() > -1e-12 and (gap.amin(0) < 0.005 * (upper - lower) + 1e-9).all()


@pytest.mark.parametrize("layer", [Silu(), Gelu(), TanhGelu()])
def test_the_shape_of_each_gated_function_is_as_stated(layer):
    x = torch.cat(
        [torch.tensor([layer.lowest_at, layer.inflection], dtype=torch.float64), torch.arange(-700, 700) / 100]
    )
    (slope,) = torch.autograd.grad(layer.apply(x.requires_grad_()).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope.sum(), x)
    torch.testing.assert_close(layer.derivative(x), slope, rtol=0, atol=1e-13)
    assert abs(slope[0]) < 1e-14 and abs(bend[1]) < 1e-14
    assert (bend * (layer.inflection - x.abs()) > -1e-12).all() and (slope * (x - layer.lowest_at) > -1e-12).all()


@pytest.mark.parametrize("width", [1, 2, 5])
def test_layer_norms_planes_lie_above_it_at_every_point_tried(width):
    torch.manual_seed(0)
    layer, a = DivideByRms((width,), 1e-5), torch.randn(400, 3, width).double()
    centre = torch.randn(400, width).double() * 10 ** (torch.rand(400, 1) * 4 - 3)
    radius = torch.rand(400, width).double() * 10 ** (torch.rand(400, 1) * 4 - 3)
    moves = torch.rand(300, 400, width).double() * 2 - 1
    x = centre + radius * torch.cat([moves, moves.round()])
    y = F.rms_norm(x, [width], eps=1e-5)
    slopes, offsets = layer.backward(a, centre - radius, centre + radius)
    low, high = layer.interval(centre - radius, centre + radius)
    assert ((a * y[:, :, None]).sum(3) <= (slopes * x[:, :, None]).sum(3) + offsets + 1e-9).all()
    assert (low <= y + 1e-9).all() and (y - 1e-9 <= high).all()


def test_what_only_looks_like_these_layers_is_refused():
    unfrozen = nn.BatchNorm1d(8, track_running_stats=False).eval()
    other_gate = Calls(lambda _, x: x * torch.sigmoid(x + 1))
    other_offset = Calls(lambda _, x: x * (2 + torch.erf(x)))
    for module, shape in [(unfrozen, [8]), (other_gate, [8]), (other_offset, [8]), (nn.BatchNorm1d(8).eval(), [8, 8])]:
        with pytest.raises(robench.UnsupportedNetworkError):
            robench.output_bounds(module, torch.zeros(2, *shape), torch.ones(2, *shape))
