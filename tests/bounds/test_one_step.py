"""Bounds on one step of a recurrent network."""

import pytest
import torch
from torch import nn

from robench import UnsupportedNetworkError, certificates, load_agent
from robench.bounds.methods import Bounds, OneStepBounds
from robench.nn.networks import Normalise
from robench.nn.recurrent import Lstm, Recurrent, sequential
from robench.policies import DiscretePolicy
from robench.threats import Box, Threat

LINE = torch.linspace(-1, 1, 41)
GRID = torch.cartesian_prod(LINE, LINE)


class Cell(Recurrent):
    def __init__(self, after):
        super().__init__()
        self.cell, self.after = nn.GRUCell(2, 6), after

    def initial_memory(self):
        return torch.zeros(6)

    def step(self, inputs, memory):
        memory = self.cell(inputs, memory)
        return self.after(memory), memory


def mixed(x):
    one, other = x.chunk(2, 1)
    joined = torch.cat([1 - one / 3, -other.clamp(min=-0.1), torch.stack([one, other]).mean(0).square()], 1)
    return nn.functional.gelu(joined[:, :3]) * nn.functional.elu(joined[:, 3:6]) - 2 * joined[:, 6:].sum(1, True)


def lstm():
    scaled = Normalise(torch.ones(2), torch.tensor([0.5, 2])), nn.Hardtanh(-3, 3)
    return sequential(*scaled, nn.Linear(2, 5), Lstm(5, 4), Lstm(4, 4), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def convolved():
    return Cell(nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 2, 2), nn.SiLU(), nn.Flatten()))


@pytest.mark.parametrize("make", [lstm, convolved, lambda: Cell(mixed)])
@torch.no_grad()
def test_the_bounds_hold_on_a_grid_and_are_tight_on_small_boxes(make):
    torch.manual_seed(0)
    net = make()
    for parameter in net.parameters():
        parameter *= 2
    bounds, centres, memories = OneStepBounds(net), torch.randn(8, 2), torch.randn(8, len(net.initial_memory()))
    for radius in (3, 0.3, 0.003):
        points = (centres + radius * GRID[:, None]).flatten(0, 1)
        least, most = net.step(points, memories.repeat(len(GRID), 1))[0].unflatten(0, (-1, 8)).aminmax(dim=0)
        widths = []
        for method in ("ibp", "crown"):
            low, high = bounds.over(Box.around(centres, torch.tensor(radius)), memories, method)
            assert (low <= least + 1e-5).all() and (most - 1e-5 <= high).all()
            widths.append((high - low).mean())
        assert widths[1] <= widths[0]
    assert widths[1] < 1.2 * (most - least).mean() < widths[0]


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (torch.sin, "operator sin"),
        (lambda x: 1 / x, "operator reciprocal"),
        (lambda x: x.int().float(), "operator _to_copy"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be traced"),
        (lambda x: x - x.mean(0), "more than tracing shows"),
    ],
)
@torch.no_grad()
def test_what_cannot_be_followed_is_refused(after, cause):
    with pytest.raises(UnsupportedNetworkError, match=cause):
        OneStepBounds(Cell(after)).over(Box.around(torch.randn(3, 2), torch.ones(1)), torch.zeros(3, 6), "crown")


@torch.no_grad()
def test_the_certified_rate_of_a_discrete_agent_is_labelled_and_below_the_grids():
    torch.manual_seed(1)
    policy = DiscretePolicy(Cell(nn.Linear(6, 3, bias=False)), [2], 3, stochastic=False)
    states = certificates.States(torch.randn(40, 2), torch.ones(40, 3).bool(), 0.3 * torch.randn(40, 6))
    (row,) = certificates.certify(policy, Threat(torch.ones(2)), states, [0.2], ["crown"]).rows
    points = (states.observations + 0.2 * GRID[:, None]).flatten(0, 1)
    actions = policy.at(states.memories)(points).argmax(1).view(-1, 40)
    truth = (actions == actions[0]).all(0).double().mean()
    assert truth - 0.15 < row["certified_rate"] <= truth < 1 and "one step from the clean memory" in row["note"]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, x):
        return self.value(x) * self.gate(x).sigmoid() + x[:, :1]


@torch.no_grad()
def test_an_imported_graph_that_is_no_chain_gets_bounds_too():
    torch.manual_seed(0)
    module = Gated().eval()
    torch.export.save(torch.export.export(module, (torch.zeros(1, 2),)), "policy.pt2")
    bounds, least, most = Bounds(load_agent("policy.pt2").net), *module(0.1 * GRID).aminmax()
    low, high = bounds.between(torch.full((1, 2), -0.1), torch.full((1, 2), 0.1), "crown")
    assert least - 0.01 < low <= least and most <= high < most + 0.01 and "affine" in bounds.note("crown")
