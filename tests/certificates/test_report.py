import pytest
import torch
from torch import nn

from robench import certificates
from robench.bounds import methods
from robench.nn.networks import mlp
from robench.policies import ContinuousPolicy, DiscretePolicy
from robench.threats import Threat
from tests.support import random_policy, target_of

pytestmark = pytest.mark.usefixtures("full_side_work")

METHODS = methods.BUILT_IN
THREAT = Threat(torch.tensor([1.0, 2.0]))


def report(policy, states, grid, names):
    masks = torch.ones(len(states), policy.actions, dtype=torch.bool)
    return certificates.certify(policy, THREAT, certificates.States(states, masks), grid, names).rows


def with_weight(weight):
    net = mlp([2, len(weight)]).requires_grad_(False)
    net[0].weight.copy_(torch.tensor(weight))
    net[0].bias.zero_()
    return net


def test_a_linear_policys_figures_have_a_closed_form():
    limit, std = torch.full((2,), 9.0), torch.tensor([0.5, 2.0])
    policy = ContinuousPolicy(with_weight([[1.0, 1.0], [2.0, -1.0]]), [2], -limit, limit, "clip", std=std)
    for row in report(policy, torch.rand(30, 2), [0.1], METHODS):
        expected = {"l1": 0.7, "l2": 0.5, "linf": 0.4, "range": 0.35, "kl": (0.36 + 0.04) / 2}
        if row["method"] == "split":  # no one corner attains both outputs' extremes
            assert (row["l2"], row["kl"]) == pytest.approx((17**0.5 / 10, 0.36 / 2), rel=3e-3)
            del expected["l2"], expected["kl"]
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert row["attained_l2"] == pytest.approx(17**0.5 / 10, rel=1e-3)  # at the corner (0.1, -0.2)


def test_distances_are_in_the_tasks_action_units():
    policy = ContinuousPolicy(with_weight([[1.0, 0.0]]), [2], torch.tensor([0.0]), torch.tensor([6.0]), "tanh")
    (row,) = report(policy, torch.zeros(1, 2), [0.5], ["ibp"])
    assert row["l2"] == pytest.approx(3 * torch.tensor(0.5).tanh().item(), rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_the_certified_rate_folds_margins_and_refuses_ties(method, monkeypatch):
    monkeypatch.setattr(methods, "CHUNK_ELEMENTS", 1)
    policy = DiscretePolicy(with_weight([[1.0, 50.0], [-1.0, 50.0]]), [2], 2, stochastic=False)
    states = torch.tensor([[1.0, 0.0], [-0.5, 0.0], [0.25, 0.0], [0.1, 0.0]])
    (row,) = report(policy, states, [0.25], [method])
    assert row["certified_rate"] == 0.5


def test_an_unknown_layer_gives_a_reason_and_no_figure(monkeypatch):
    monkeypatch.setattr("robench.bounds.lirpa.version", lambda: None)
    policy = random_policy()
    policy.net[1] = nn.Mish()
    (row,) = report(policy, torch.rand(5, 2), [0.1], ["crown"])
    assert "Mish" in row["note"] and "l2" not in row and row["attained_l2"] > 0


def test_bounds_that_a_search_gets_past_are_withheld(monkeypatch):
    monkeypatch.setattr("robench.certificates.action_metrics.is_unmodified", lambda _: True)
    policy = random_policy()
    policy.register_forward_pre_hook(lambda _, inputs: 50 * inputs[0])
    (row,) = report(policy, torch.zeros(5, 2), [0.01], ["crown"])
    assert "got past" in row["note"] and "l2" not in row


def test_states_are_drawn_from_all_of_each_episode():
    states = certificates.visited(target_of(random_policy(3), "Pendulum-v1").agent, [0, 1], 100, stochastic=False)
    assert len(states.observations.unique(dim=0)) == 100
