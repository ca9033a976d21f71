import pytest
import torch
from torch import nn

import robench
from robench.bounds import Bounds
from robench.nn.networks import Dueling, mlp
from robench.threats import Threat
from tests import lirpa
from tests.bounds.test_engine import ACTIVATIONS, Residual, assert_sound, network


def width(bounds):
    return (bounds[1] - bounds[0]).mean()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_split_is_sound_at_any_effort_and_closes_on_a_grid_search(activation):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 24), activation(), nn.Linear(24, 24), activation(), nn.Linear(24, 2))
    for parameter in net.requires_grad_(False).parameters():
        parameter *= 3
    box, line = (-torch.ones(1, 2), torch.ones(1, 2)), torch.linspace(-1, 1, 301)
    attained, widths = net(torch.cartesian_prod(line, line)).aminmax(dim=0), [width(robench.output_bounds(net, *box))]
    for effort in (0, 0.05, 0.5):
        low, high = robench.output_bounds(net, *box, "split", effort=effort)
        assert (low <= attained.min + 1e-6).all() and (attained.max - 1e-6 <= high).all()
        widths.append(width((low, high)))
    assert max(widths) == widths[0] > 1.3 * width(attained) and widths[-1] < 1.03 * width(attained)


class Streams(nn.Module):
    """A dueling network as people write it."""

    def __init__(self):
        super().__init__()
        self.body, self.value, self.advantage = mlp([5, 12]), mlp([12, 8, 1]), mlp([12, 6, 3])

    def forward(self, x):
        features = self.body(x).relu()
        value, advantage = self.value(features), self.advantage(features)
        return value + advantage - advantage.mean(1, keepdim=True)


@pytest.mark.parametrize("make", [Streams, lambda: nn.Sequential(nn.Linear(5, 12), nn.ReLU(), Dueling(12, 8, 3))])
def test_dueling_networks_against_auto_lirpa(make):
    torch.manual_seed(0)
    net, centre = make(), torch.randn(6, 5)
    box, (theirs, _) = (centre - 0.2, centre + 0.2), lirpa.bounder(net, centre)
    bounds = Bounds(net)
    bounds.between(*box, "crown")
    assert bounds.note("crown") == ""  # our engine bounded it, without falling back on auto_LiRPA
    for method in ("ibp", "crown-ibp", "crown", "split"):
        assert_sound(net, *box, method)
    for method in ("ibp", "crown"):
        assert width(robench.output_bounds(net, *box, method)) <= width(theirs(*box, method.upper())) * 1.001


@pytest.mark.parametrize("kind", ["relu", "tanh", "conv"])
def test_the_auto_lirpa_back_end_is_sound(kind):
    lirpa.require()
    net, centre = network(kind)
    box = centre[:2] - 0.3, centre[:2] + 0.3
    plain, tuned = (width(assert_sound(net, *box, method)) for method in ("auto_lirpa", "alpha-crown"))
    assert tuned < plain or (kind == "tanh" and tuned == plain)


def test_a_refused_network_goes_to_auto_lirpa_or_gets_the_install_command(monkeypatch):
    lirpa.require()
    net, box = Residual(), (torch.zeros(2, 3), torch.ones(2, 3))
    assert_sound(net, *box, "crown")
    bounds = Bounds(net)
    bounds.between(*box, "crown")
    assert bounds.note("crown").startswith("by auto_lirpa")
    monkeypatch.setattr("robench.bounds.lirpa.version", lambda: None)
    for method in ("crown", "auto_lirpa"):
        with pytest.raises(robench.InputError, match="pip install --no-deps auto_LiRPA"):
            robench.output_bounds(net, *box, method)


@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "crown", "split"])
@pytest.mark.parametrize("kind", ["relu", "tanh", "conv"])
def test_l2_bounds_hold_and_beat_those_of_the_box(kind, method):
    net, centre = network(kind)
    ball, bounds = Threat(torch.rand(centre.shape[1:]), norm="l2").around(centre[:2], 0.5), Bounds(net, 0.001)
    low, high = bounds.over(ball, method)
    outputs = torch.stack([net(ball.sample(2 * torch.rand_like(ball.centre) - 1)) for _ in range(200)])
    assert (low <= outputs).all() and (outputs <= high).all()
    assert width((low, high)) < width(bounds.between(ball.lower, ball.upper, "crown" if method == "split" else method))


@pytest.mark.parametrize("method", ["crown", "auto_lirpa", "alpha-crown"])
@pytest.mark.parametrize("name", ["Reacher-v5/convex", "Hopper-v5/trpo"])
def test_a_loaded_agent_is_bounded_with_its_normaliser_and_squashing(name, method):
    if method != "crown":
        lirpa.require()
    torch.manual_seed(0)
    policy = robench.load_agent(name)
    centre = 0.1 * torch.randn(2, *policy.observation_shape)
    low, high = robench.output_bounds(policy, centre - 0.002, centre + 0.002, method)
    outputs = torch.stack([policy(centre + 0.002 * torch.randn_like(centre).sign()) for _ in range(300)])
    assert (low <= outputs + 1e-6).all() and (outputs - 1e-6 <= high).all()
    assert width((low, high)) < 5 * width(outputs.aminmax(dim=0))
