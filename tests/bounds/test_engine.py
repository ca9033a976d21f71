import copy
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import robench
from robench.bounds import backward, methods, to_layers
from robench.bounds.shallow import shallow_bounds
from robench.nn.networks import Normalise, mlp
from tests import lirpa
from tests.support import SHARED, needs_shared

METHODS = ["ibp", "crown-ibp", "crown"]
ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.Hardtanh]


def network(kind):
    torch.manual_seed(1)
    if kind == "conv":
        layers = [nn.Conv2d(2, 3, 3, 2), nn.ReLU(), nn.Conv2d(3, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(36, 8)]
        return nn.Sequential(*layers, nn.ReLU(), nn.Linear(8, 3)), torch.randn(6, 2, 9, 9)
    activation = {"relu": nn.ReLU, "tanh": nn.Tanh}[kind]
    net = nn.Sequential(nn.Linear(5, 24), activation(), nn.Linear(24, 16), activation(), nn.Linear(16, 3))
    return net, torch.randn(6, 5)


def assert_sound(net, lower, upper, method):
    """Check the bounds against samples and corners of the box, and return them."""
    low, high = robench.output_bounds(net, lower, upper, method)
    draws = torch.rand(200, *lower.shape, dtype=torch.float64)
    points = torch.lerp(lower.double(), upper.double(), torch.cat([draws, draws.round()]))
    outputs = copy.deepcopy(net).double()(points.flatten(0, 1)).unflatten(0, points.shape[:2])
    assert (low - 1e-9 <= outputs).all() and (outputs <= high + 1e-9).all()
    return low, high


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 10**6),
    st.lists(st.tuples(st.integers(1, 12), st.sampled_from(ACTIVATIONS)), max_size=4),
    st.sampled_from([0, 1e-6, 0.01, 0.3, 3, 100]),
    st.sampled_from([0.3, 1, 6]),
)
def test_bounds_hold_on_random_networks(seed, hidden, radius, gain):
    torch.manual_seed(seed)
    layers, size = [Normalise(torch.randn(4), torch.randn(4).sign() * (0.2 + torch.rand(4)))], 4
    for width, activation in hidden:
        layers, size = [*layers, nn.Linear(size, width), activation()], width
    net = nn.Sequential(*layers, *[nn.Linear(size, 3)] * (seed % 3 > 0)).requires_grad_(False)
    for parameter in net.parameters():
        parameter *= gain
    centre, half = torch.randn(3, 4), radius * torch.rand(3, 4)
    for method in METHODS:
        assert_sound(net, centre - half, centre + half, method)


@pytest.mark.parametrize("method", METHODS)
def test_bounds_hold_on_a_convolutional_network(method):
    net, centre = network("conv")
    assert_sound(net, centre - 0.05, centre + 0.05, method)


def test_hand_computed_bounds():
    # relu(x) + relu(-x) on [-1, 2]: intervals give [0, 3]; the chords sum to (x + 4) / 3, which is at most 2.
    net = mlp([1, 2, 1]).requires_grad_(False)
    for parameter, value in zip(net.parameters(), ([[1.0], [-1.0]], [0.0, 0.0], [[1.0, 1.0]], [0.0]), strict=True):
        parameter.copy_(torch.tensor(value))
    found = {m: torch.cat(robench.output_bounds(net, torch.tensor([-1.0]), torch.tensor([2.0]), m)) for m in METHODS}
    assert found["ibp"].tolist() == pytest.approx([0, 3], abs=1e-5)
    assert found["crown-ibp"].tolist() == pytest.approx([-1, 2], abs=1e-5)
    assert found["crown"].tolist() == pytest.approx([0, 2], abs=1e-5)


@pytest.mark.parametrize("kind", ["relu", "tanh", "conv"])
def test_against_auto_lirpa(kind):
    net, centre = network(kind)
    theirs, _ = lirpa.bounder(copy.deepcopy(net), centre)
    box = centre - 0.1, centre + 0.1
    torch.testing.assert_close(robench.output_bounds(net, *box, "ibp"), theirs(*box, "IBP"), rtol=1e-4, atol=1e-5)
    if kind != "tanh":
        ours = robench.output_bounds(net, *box, "crown-ibp")
        torch.testing.assert_close(ours, theirs(*box, "CROWN-IBP"), rtol=1e-4, atol=1e-5)
    if kind != "conv":  # ours takes intervals for feature maps
        (low, high), (their_low, their_high) = robench.output_bounds(net, *box), theirs(*box, "CROWN")
        assert (high - low).mean() <= (their_high - their_low).mean() * 1.001


@pytest.mark.parametrize("method", METHODS)
def test_gradients_equal_finite_differences(method):
    net, centre = network("relu")
    radius = torch.full((2, 5), 0.2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda r: robench.output_bounds(net, centre[:2] - r, centre[:2] + r, method), radius
    )


@pytest.mark.parametrize("radius", [0, 1e-4, 0.1, 3])
@pytest.mark.parametrize("shift", [0, -100, 1000])
def test_the_path_without_gradients_is_sound_and_agrees_with_the_general_one(radius, shift, monkeypatch):
    monkeypatch.setattr("robench.bounds.shallow.SMALL", 0)
    net, centre = network("relu")
    net[0].bias.data += shift
    half = radius * torch.rand(6, 5).double() * (torch.arange(5) > 0)
    general = robench.output_bounds(net, centre - half, centre + half)
    with torch.no_grad():
        assert shallow_bounds(to_layers(net, torch.float64), centre - half, centre + half) is not None
        assert_sound(net, centre - half, centre + half, "crown")
        quick = robench.output_bounds(net, centre - half, centre + half)
    torch.testing.assert_close(quick, general, rtol=0, atol=1e-4 * radius + 1e-9)


def test_chunks_change_nothing(monkeypatch):
    net, centre = network("relu")
    whole = robench.output_bounds(net, centre - 0.1, centre + 0.1)
    monkeypatch.setattr(methods, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(backward, "CHUNK_ELEMENTS", 1)
    torch.testing.assert_close(robench.output_bounds(net, centre - 0.1, centre + 0.1), whole)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp([3, 8, 2])
        self.register_buffer("gain", torch.tensor([2.0, -3.0]))

    def forward(self, x):
        return torch.tanh(self.inner((x - 1).clamp(-2, 2) / 3)) * self.gain + 0.5


class Residual(Scaled):
    def forward(self, x):
        return self.inner(x) + x[:, :2]


class Branching(Scaled):
    def forward(self, x):
        return self.inner(10 * x if torch.is_tensor(x) else x)


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.sum()


@pytest.mark.parametrize("method", METHODS)
def test_a_custom_forward_is_followed(method):
    centre = torch.randn(4, 3)
    assert_sound(Scaled(), centre - 0.7, centre + 0.7, method)


def test_what_is_not_known_exactly_is_refused(monkeypatch):
    monkeypatch.setattr("robench.bounds.lirpa.version", lambda: None)
    hooked = nn.Linear(3, 2)
    hooked.register_forward_hook(lambda *arguments: 2 * arguments[2])
    for module in (Residual(), Branching(), Shifted(3, 2), hooked, nn.BatchNorm1d(3), nn.Mish(), nn.Dropout()):
        with pytest.raises(robench.UnsupportedNetworkError):
            robench.output_bounds(nn.Sequential(module), torch.zeros(1, 3), torch.ones(1, 3))


@pytest.mark.parametrize("upper", [-torch.ones(1, 5), torch.full((1, 5), torch.nan), torch.ones(1, 4)])
def test_a_bad_box_is_refused(upper):
    with pytest.raises(robench.InputError):
        robench.output_bounds(network("relu")[0], torch.zeros(1, 5), upper)


@needs_shared
def test_reference_bounds_of_the_released_agents():
    reference = load_file(SHARED / "reference/sa-ddpg-bounds.safetensors")
    folders = {"vanilla": "vanilla-ddpg", "convex": "sa-ddpg-convex", "sgld": "sa-ddpg-sgld"}
    agents = {tuple(key.split("/")[:2]) for key in reference}
    assert len(agents) == 11
    for env, family in sorted(agents):
        net = robench.load_agent(SHARED / f"agents/sa-ddpg/models/{folders[family]}/ddpg_{env}-v2/model_best.model").net
        own = {key.split("/")[2]: value for key, value in reference.items() if key.startswith(f"{env}/{family}/")}
        box = own["states"] - own["radius"], own["states"] + own["radius"]
        found = {method: robench.output_bounds(net, *box, method) for method in METHODS}
        torch.testing.assert_close(found["ibp"], (own["ibp_lower"], own["ibp_upper"]), rtol=1e-4, atol=1e-5)
        best = min((own[f"{method}_upper"] - own[f"{method}_lower"]).mean() for method in ("ibp", "crown"))
        assert (found["crown"][1] - found["crown"][0]).mean() <= best, (env, family)
        for low, high in found.values():
            assert (low <= own["attained_lower"] + 1e-6).all() and (own["attained_upper"] - 1e-6 <= high).all()


def test_loading_auto_lirpa_leaves_the_recursion_limit_alone():
    lirpa.require().load()
    assert sys.getrecursionlimit() < 100_000
