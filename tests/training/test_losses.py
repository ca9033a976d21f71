"""Each strategy's loss on networks small enough to work out by hand: actor 2s, critic 3s - a, s in 0.5 ± 0.1."""

from math import tanh

import pytest
import torch

from robench.nn.networks import mlp
from robench.threats import Box
from robench.training.ddpg import losses
from tests.support import linear

BOX = Box.around(torch.tensor([[0.5]]), torch.tensor([0.1]))
LOW, CLEAN, HIGH = tanh(0.8), tanh(1.0), tanh(1.2)
BOUNDS = [losses.bounder(0), losses.bounder(0.5), losses.bounder(1), losses.bounder(0, full_backward=True)]


@pytest.mark.parametrize("bound", BOUNDS)
def test_hand_computed_losses(bound):
    actor, critic, action = linear(2), linear(3, -1), torch.tensor([[CLEAN]])
    found = {
        name: losses.actor_penalty(actor, BOX, [name], bound) for name in ("actor_reg", "actor_tv_reg", "actor_l2_reg")
    }
    found |= {
        "combined": losses.actor_penalty(actor, BOX, ["actor_reg", "actor_tv_reg"], bound),
        "minimax": losses.worst_value(critic, BOX, action, bound),
        "critic_reg": losses.value_width(critic, BOX, losses.action_bounds(actor, BOX, bound), bound),
        "critic_reg_no_act": losses.value_width(critic, BOX, (action, action), bound),
    }
    assert {name: value.item() for name, value in found.items()} == pytest.approx(
        {
            "actor_reg": HIGH - LOW,
            "actor_tv_reg": CLEAN - LOW,
            "actor_l2_reg": (CLEAN - LOW) ** 2,
            "combined": HIGH + CLEAN - 2 * LOW,
            "minimax": 3 * 0.4 - CLEAN,
            "critic_reg": 0.6 + HIGH - LOW,
            "critic_reg_no_act": 0.6,
        },
        rel=1e-4,
    )


def test_the_training_attack_finds_the_lowest_value():
    assert losses.critic_attack(linear(2), linear(3, -1), BOX, 5, torch.zeros(1, 1)).item() == pytest.approx(0.6)


def test_sgld_reaches_the_end_of_the_box():
    found = losses.sgld_l2_penalty(linear(2), BOX, 5, lambda: -torch.ones(1, 1))
    assert found.item() == pytest.approx((CLEAN - LOW) ** 2, rel=1e-4)


@pytest.mark.parametrize("bound", BOUNDS)
def test_the_convex_penalties_cover_sampled_ones_and_sgld_lies_between(bound):
    torch.manual_seed(0)
    actor, box = mlp([3, 16, 16, 2]), Box.around(torch.randn(32, 3), torch.full((3,), 0.2))
    moved = (
        (actor(box.centre + 0.2 * torch.randn(300, 32, 3).sign()).tanh() - actor(box.centre).tanh()).square().mean(2)
    )
    sgld = losses.sgld_l2_penalty(actor, box, 5, lambda: torch.randn(32, 3))
    for convex in (
        losses.actor_penalty(actor, box, ["actor_l2_reg"], bound),
        losses.fused_l2_penalty(actor, box, bound),
    ):
        assert moved.mean() < sgld <= convex and moved.amax(0).mean() <= convex
