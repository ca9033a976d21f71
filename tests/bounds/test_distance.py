"""`split`'s bounds on the action's distance and the KL divergence, against a grid."""

import pytest
import torch
from torch import nn

from robench.bounds import Bounds, to_layers
from robench.bounds.activations import Clamp, Tanh
from robench.bounds.distance import Distance, largest_distance
from robench.bounds.engine import intervals
from robench.bounds.folding import folded
from robench.certificates.action_metrics import Certifier
from robench.nn.networks import mlp
from robench.policies import ContinuousPolicy
from robench.threats import Box

pytestmark = pytest.mark.usefixtures("full_side_work")

LINE = torch.linspace(-1, 1, 151)
GRID = torch.cartesian_prod(LINE, LINE)


def network(seed, activation=nn.ReLU):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(2, 24), activation(), nn.Linear(24, 24), activation(), nn.Linear(24, 4))
    for parameter in net.requires_grad_(False).parameters():
        parameter *= 2.5
    return net


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_the_bound_holds_wherever_it_stops_and_closes_on_the_grid(seed):
    net = network(seed, [nn.ReLU, nn.ReLU, nn.Tanh, nn.ELU][seed % 4]).double()
    centre, radius = torch.randn(1, 2).double(), 0.05 + torch.rand(1, 2).double()
    limit = torch.tensor([0.5, 1, 2, torch.inf]).double()
    distance = Distance(Clamp(-limit, limit) if seed % 3 == 0 else Tanh(), 0.5 + torch.rand(4).double(), net(centre)[0])
    truth = distance.changes(net(centre + radius * GRID)).norm(dim=1).max()
    layers, box = to_layers(net, torch.float64), (centre - radius, centre + radius)
    for seconds in (0, 0.03, 1):
        bound = largest_distance(layers, distance, box, intervals(layers, *box)[-1], 0.0, seconds)
        assert truth <= bound
    assert bound < 1.02 * truth


@pytest.mark.parametrize("squash", ["tanh", "clip"])
@torch.no_grad()
def test_the_metrics_of_split_are_those_of_the_grid_and_tighter_than_the_outputs_ranges(squash):
    low, high = torch.tensor([-1.0, -3, 0, -2]), torch.tensor([1.0, 2, 4, 2])
    std = torch.tensor([0.5, 1, 2, 1]) if squash == "clip" else None
    policy, box = (
        ContinuousPolicy(network(1), [2], low, high, squash, std=std),
        Box.around(torch.zeros(1, 2), torch.ones(1)),
    )
    found, outputs, clean = Certifier(policy).metrics(box, None, "split"), policy(GRID), policy(box.centre)
    changes = (policy.action(outputs) - policy.action(clean)).abs()
    truths = {"l2": changes.norm(dim=1).max(), "linf": changes.max(), "l1": changes.amax(0).sum()}
    if std is not None:
        truths["kl"] = policy.divergence(outputs, clean).max()
    for name, truth in truths.items():
        assert truth - 1e-5 <= found[name] < 1.02 * truth, name
    assert 0.99 * truths["l2"] < found["attained_l2"] <= found["l2"] < 0.97 * changes.amax(0).norm()


@torch.no_grad()
def test_a_folded_network_is_smaller_and_the_same_over_its_box():
    torch.manual_seed(0)
    net, centre = mlp([3, 60, 60, 60, 2]).double(), torch.randn(1, 3).double()
    layers = folded(to_layers(net, torch.float64), centre - 0.1, centre + 0.1)
    points = centre + 0.1 * (2 * torch.rand(200, 3).double() - 1)
    torch.testing.assert_close(intervals(layers, points, points)[-1][0], net(points))
    assert len(layers[0].weight) < 20 and len(layers[4].weight) < 20


@torch.no_grad()
def test_a_network_too_wide_for_the_time_gets_crown_and_no_search(monkeypatch):
    net, centre = mlp([20_000, 256, 256, 2]), torch.zeros(1, 20_000)
    monkeypatch.setattr("robench.bounds.split._bounded", None)
    crown, split = (Bounds(net).between(centre - 0.1, centre + 0.1, method) for method in ("crown", "split"))
    torch.testing.assert_close(crown, split)
