"""A policy gains nothing from bad gradients. Each toy is linear but for its defence, so its worst push is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from robench.attacks import Critic
from robench.attacks.gradient.masking import hides_gradients, misleads
from robench.attacks.gradient.pushing import Pusher
from robench.policies import ContinuousPolicy, DiscretePolicy
from robench.rollout import Turn
from robench.threats import Box
from tests.attacks import toys
from tests.support import linear, random_policy, target_of

EPS = 0.1


def with_gradient_of(stand_in, x):
    return x.detach() + (stand_in - stand_in.detach())


DEFENCES = {
    "rough": lambda x: x + 1e-4 * torch.sin(60_000 * x),
    "zero": lambda x: x.round(decimals=4),
    "reversed": lambda x: with_gradient_of(-x, x),
    "misplaced": lambda x: with_gradient_of(x.roll(1, 1) * torch.tensor([-1, 1]).repeat(x.shape[1] // 2), x),
    "saturated": lambda x: with_gradient_of(torch.tanh(1e6 * (x + 7)), x),
    "not finite": lambda x: x + (0 * x).sqrt(),
    "absent": lambda x: torch.from_numpy(x.numpy()),
}


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def defended(name, *weights):
    return nn.Sequential(Applied(DEFENCES[name]), linear(*weights))


def continuous(net, inputs=2, **parts):
    return ContinuousPolicy(net, [inputs], torch.tensor([-1e4]), torch.tensor([1e4]), "clip", **parts)


def is_found(policy):
    target = target_of(policy, "tests.attacks.toys:Spring")
    return hides_gradients(target.agent) or misleads(target.agent, target.threat, [EPS])


def hidden_target(policy):
    return replace(target_of(policy), hidden_gradients=True)


def boxes(inputs, rows=8):
    centres = torch.rand(rows, inputs, generator=torch.Generator().manual_seed(0))
    return Box.around(centres, torch.tensor(EPS))


@pytest.mark.parametrize("name", DEFENCES)
def test_a_bad_gradient_is_found_and_the_push_still_reaches_the_worst_corner(name):
    policy = continuous(defended(name, *toys.GAINS))
    assert is_found(policy)
    box = boxes(2)
    shown = Pusher(hidden_target(policy))(box, np.ones((8, 1), np.float32), None, 1.0)
    torch.testing.assert_close(shown, box.lower)  # both gains are negative


@pytest.mark.parametrize("seed", range(5))
def test_a_sound_gradient_is_trusted(seed):
    assert not is_found(random_policy(seed=seed))


@pytest.mark.parametrize(("name", "inputs"), [("zero", 300), ("reversed", 2000), ("rough", 2000)])
def test_many_inputs_are_pushed_nearly_as_far_as_can_be(name, inputs):
    weights = torch.randn(inputs, generator=torch.Generator().manual_seed(1))
    policy = continuous(defended(name, *weights.tolist()), inputs)
    box = boxes(inputs, rows=2)
    shown = Pusher(hidden_target(policy), steps=1)(box, np.ones((2, 1), np.float32), None, 1.0)
    assert ((shown - box.centre) @ weights > 0.75 * EPS * weights.abs().sum()).all()


def test_an_action_that_only_all_inputs_together_can_change_is_changed():
    def one_hot(x):
        return torch.eye(2)[(x.sum(1) > 3.5 * EPS).long()]

    target = hidden_target(DiscretePolicy(Applied(one_hot), [4], 2, stochastic=False))
    box = Box.around(torch.zeros(1, 4), torch.tensor(EPS))
    shown = Pusher(target)(box, np.float32([[0, 1]]), None, 1.0)
    torch.testing.assert_close(shown, box.upper)


@pytest.mark.parametrize("name", ["rough", "absent"])
def test_the_critic_attack_descends_a_value_function_behind_the_defence(name):
    policy = continuous(defended(name, 1, 1), value=defended(name, 2, 1))
    box = boxes(2)
    turn = Turn(box, torch.full([8], EPS), torch.arange(8), np.random.default_rng(0).spawn(8))
    shown = Critic(hidden_target(policy), {}).perturb(turn)
    assert (shown - box.centre < -0.89 * EPS).all()  # ten steps of eps/10, from a start within eps/10
