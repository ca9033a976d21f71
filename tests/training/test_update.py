import copy

import numpy as np
import pytest
import torch

from robench.learning.collect import Exploration
from robench.learning.replay_buffer import Replay
from robench.nn.networks import mlp
from robench.specs.ddpg import DDPGRecipe, Noise, Schedule
from robench.threats import Box
from robench.training.ddpg import DDPG, losses
from robench.training.ddpg.update import Learner
from tests.support import TRACK

IBP = losses.bounder(0)


def learner_and_batch(robust=None, **settings):
    torch.manual_seed(0)
    robust = robust and {"eps": {"end": 0.2}, "actor_weight": 30, "critic_weight": 1, **robust}
    settings = {"actor_lr": 3e-3, "critic_lr": 3e-3, "tau": 0.1, "warmup_steps": 0, **settings}
    recipe = DDPGRecipe(trainer="sa-ddpg", env=TRACK, robust=robust, **settings)
    critics = [mlp([3, 24, 24, 1]) for _ in range(1 + recipe.twin_critics)]
    learner = Learner(recipe, mlp([2, 24, 24, 1]), critics, torch.ones(2), np.random.default_rng(0))
    states, actions = torch.randn(128, 2), 2 * torch.rand(128, 1) - 1
    rewards = states[:, 1:] - (actions - states[:, :1].tanh()).square()
    return learner, (states, actions, rewards, torch.randn(128, 2), torch.full((128, 1), 0.5))


def test_updates_equal_a_textbook_td3_in_autograd():
    learner, batch = learner_and_batch(twin_critics=True, policy_delay=2, saturation_weight=0.1)
    states, actions, rewards, following, discounts = batch
    nets = copy.deepcopy([learner.actor.module, *(critic.module for critic in learner.critics)])
    targets, optimisers = copy.deepcopy(nets), [torch.optim.Adam(net.parameters(), 3e-3) for net in nets]

    def descend(index, loss):
        optimisers[index].zero_grad()
        loss.backward()
        optimisers[index].step()

    for update in range(1, 7):
        learner.update(batch, 1)
        inputs = torch.cat([following, targets[0](following).tanh()], 1)
        goal = (rewards + discounts * torch.minimum(targets[1](inputs), targets[2](inputs))).detach()
        for index in (1, 2):
            descend(index, (nets[index](torch.cat([states, actions], 1)) - goal).square().mean() / 2)
        if update % 2 == 0:
            head = nets[0](states)
            descend(0, 0.05 * head.square().mean() - nets[1](torch.cat([states, head.tanh()], 1)).mean())
            for target, net in zip(targets, nets, strict=True):
                for old, new in zip(target.parameters(), net.parameters(), strict=True):
                    old.data.lerp_(new.data, 0.1)
    for ours, theirs in zip([learner.actor, *learner.critics], nets, strict=True):
        torch.testing.assert_close(ours.module.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-5)


def test_observation_noise_teaches_the_actor_to_trust_its_input_less():
    """Noise as large as the states' spread halves the best action's slope."""

    def slope(sigma):
        learner, batch = learner_and_batch()
        learner.input_noise = sigma and torch.full([2], sigma)
        for _ in range(250):
            learner.update(batch, 1)
        ends = learner.actor.module(torch.tensor([[-1.0, 0], [1.0, 0]])).tanh().detach()
        return float(ends[1] - ends[0]) / 2

    assert 0.2 < slope(1.0) / slope(None) < 0.7
    recipe = DDPGRecipe(trainer="sa-ddpg", env="Hopper-v5", steps=100, normalise=True, observation_noise=0.2)
    trainer = DDPG(recipe, torch.device("cpu"), None)
    torch.testing.assert_close(trainer.learner.input_noise, torch.full([11], 0.2))
    trainer.close()


def quantities(robust):
    learner, batch = learner_and_batch(robust)
    for _ in range(120):
        learner.update(batch, 1)
    actor, critic, box = learner.actor.module, learner.critics[0].module, Box.around(batch[0], torch.full((2,), 0.2))
    action = actor(box.centre).tanh()
    return {
        name: losses.actor_penalty(actor, box, [name], IBP) for name in ("actor_reg", "actor_tv_reg", "actor_l2_reg")
    } | {
        "crown": losses.actor_penalty(actor, box, ["actor_l2_reg"], losses.bounder(0, full_backward=True)),
        "critic_reg": losses.value_width(critic, box, losses.action_bounds(actor, box, IBP), IBP),
        "critic_reg_no_act": losses.value_width(critic, box, (action, action), IBP),
        "value": critic(torch.cat([box.centre, action], 1)).mean(),
    }


@pytest.fixture(scope="module")
def plain():
    return quantities(None)


@pytest.mark.parametrize(
    ("robust", "quantity"),
    [
        *(
            ({"strategies": [s]}, s)
            for s in ("actor_reg", "actor_tv_reg", "actor_l2_reg", "critic_reg", "critic_reg_no_act")
        ),
        ({"strategies": ["actor_l2_reg"], "solver": "sgld", "actor_weight": 100}, "crown"),
        ({"strategies": ["actor_l2_reg"], "loss_fusion": True, "beta": {"start": 1, "end": 1}}, "crown"),
        ({"strategies": ["actor_l2_reg"], "full_backward": True, "penalty_rows": 32}, "crown"),
        ({"strategies": ["actor_l2_reg", "critic_reg"]}, "critic_reg"),
    ],
    ids=str,
)
def test_a_regulariser_halves_its_quantity(robust, quantity, plain):
    assert quantities(robust)[quantity] < plain[quantity] / 2


def test_critic_minimax_learns_pessimistic_values(plain):
    assert quantities({"strategies": ["critic_minimax"]})["value"] < plain["value"] - 0.3


def test_actor_minimax_raises_the_worst_case_value():
    def worst_value(robust):
        learner, batch = learner_and_batch(robust, critic_lr=1e-12)  # both actors face one critic
        for _ in range(120):
            learner.update(batch, 1)
        box, actions = Box.around(batch[0], torch.full((2,), 0.2)), learner.actor.module(batch[0]).tanh()
        return losses.worst_value(learner.critics[0].module, box, actions, IBP).mean()

    assert worst_value({"strategies": ["actor_minimax"]}) > worst_value(None) + 1e-4


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
def test_adversarial_training_attacks_its_share_of_steps_and_stores_true_states(ratio):
    robust = {"strategies": ["adv_training"], "eps": {"end": 0.2}, "scale_by": "none", "adv_ratio": ratio}
    recipe = DDPGRecipe(
        trainer="sa-ddpg", env=TRACK, robust=robust, warmup_steps=0, envs=8, actor_hidden=[16], critic_hidden=[16]
    )
    trainer, states = DDPG(recipe, torch.device("cpu"), None), torch.randn(1000, 2)
    shown = trainer._attacked(states)
    assert (shown != states).any(1).float().mean() == pytest.approx(ratio, abs=0.05)
    actor, critic = trainer.learner.actor.module, trainer.learner.critics[0].module
    attacked, clean = (critic(torch.cat([states, actor(seen).tanh()], 1)).double().mean() for seen in (shown, states))
    assert (attacked < clean) == (ratio > 0)
    true = trainer.collector.observations.copy()
    trainer.advance()
    assert np.array_equal(trainer.replay.columns["observations"][:8], true)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"scale_by": "none"}, (1, 1)),
        ({"scale_by": "range"}, (2, 2)),
        ({"scale_by": "std", "state_std": [3, 4]}, (3, 4)),
    ],
)
def test_what_eps_is_scaled_by(settings, scale):
    recipe = DDPGRecipe(
        trainer="sa-ddpg", env=TRACK, robust={"strategies": ["actor_reg"], "eps": {"end": 1}, **settings}
    )
    assert DDPG(recipe, torch.device("cpu"), None).learner.scale.tolist() == list(scale)


def test_a_time_limit_ends_a_return_but_not_its_bootstrap():
    replay = Replay(10, 1, 1, 1)
    for step, (terminated, ended) in enumerate([(0, 0), (0, 1), (0, 0), (1, 1), (0, 0)]):
        replay.add(
            observations=step, actions=0, rewards=1, next_observations=step + 1, terminated=terminated, ended=ended
        )
    found = replay.gather(np.arange(5), gamma=0.5, n_step=3)
    assert found.rewards.tolist() == [1.5, 1, 1.5, 1, 1]
    assert found.discounts.tolist() == [0.25, 0.5, 0, 0, 0.5]
    assert found.next_observations[:, 0].tolist() == [2, 2, 4, 4, 5]


def test_a_schedule_holds_then_ramps_then_holds():
    schedule = Schedule(start=1, end=3, start_step=10, steps=20)
    assert [schedule.at(step) for step in (0, 10, 15, 30, 99)] == [1, 1, 1.5, 3, 3]


def test_ornstein_uhlenbeck_noise_has_its_stationary_spread():
    noise = Exploration(Noise(std=0.2, theta=1.0, dt=0.01), (2000, 1), np.random.default_rng(0))
    assert [noise.draw() for _ in range(400)][-1].std() == pytest.approx(0.2 / 2**0.5, rel=0.05)
