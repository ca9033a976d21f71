import copy
from pathlib import Path

import numpy as np
import pytest
import torch

import robench
from robench.nn.networks import Dueling, mlp
from robench.specs.dqn import DQNRecipe
from robench.specs.recipe import Schedule
from robench.threats import Box
from robench.training.dqn import DQN, losses
from robench.training.dqn.update import Batch

SETTINGS = {
    "trainer": "sa-dqn", "env": "tests.discrete:Walk", "steps": 4000, "hidden": [32, 32], "lr": 3e-3, "envs": 8,
    "updates_per_round": 1, "warmup_steps": 200, "target_every": 20, "eval_every": 2000, "batch_size": 64,
    "exploration": {"start": 1, "end": 0.1, "steps": 2000},
}  # fmt: skip
ROBUST = {"eps": {"end": 0.2}, "scale": [1], "kappa": 1, "attack_steps": 3}


def trainer(steps=0, **settings):
    made = DQN(DQNRecipe.model_validate(SETTINGS | settings), torch.device("cpu"), None)
    while made.step < steps:
        made.advance()
    return made


def train(out, **changes):
    Path("recipe.toml").write_text("")
    return robench.train("recipe.toml", out=out, changes=SETTINGS | changes)


def test_hand_computed_losses():
    target, online, mask = torch.tensor([[1.0, 5, 3]]), torch.tensor([[4.0, 9, 2]]), torch.tensor([[True, False, True]])
    values = [losses.next_values(target, o, m).item() for o in (None, online) for m in (None, mask)]
    assert values == [5, 3, 5, 1]
    errors = torch.tensor([0.5, -3.0])
    assert losses.td_loss(errors, "huber").tolist() == [0.125, 2.5] and losses.td_loss(errors, "squared")[1] == 9
    margins, chosen = torch.tensor([[0.0, -2, 5], [0.0, 3, 4]]), torch.tensor([0, 0])
    assert losses.hinge(margins, chosen, None, 1).tolist() == [2, -1]  # each row's own, not the batch's sum
    assert losses.hinge(margins, chosen, mask.expand(2, 3), 4.5).tolist() == [-4.5, -4]
    assert losses.cross_entropy(margins, chosen, mask.expand(2, 3))[0] == pytest.approx(np.log1p(np.exp(-5)), rel=1e-4)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_certified_margins_lie_below_those_that_pgd_finds(beta):
    torch.manual_seed(0)
    net, box = (
        torch.nn.Sequential(*mlp([4, 8]), torch.nn.ReLU(), Dueling(8, 8, 3)),
        Box.around(torch.randn(50, 4), torch.tensor(0.2)),
    )
    chosen = net(box.centre).argmax(1)
    found = losses.margin_attack(net, box, chosen, None, 10, torch.zeros(50, 4))
    certified = losses.least(losses.certified_margins(net, box, chosen, 3, beta), chosen, None)
    attacked, clean = (losses.least(losses.margins_at(net(x), chosen), chosen, None) for x in (found, box.centre))
    assert (certified <= attacked + 1e-6).all() and (attacked < clean).all()


def test_the_dueling_head_is_value_plus_centred_advantage():
    head, x = Dueling(3, 4, 2), torch.randn(5, 3)
    one, other = head.hidden(x).relu().chunk(2, 1)
    advantage = head.advantage(other)
    torch.testing.assert_close(head(x), head.value(one) + advantage - advantage.mean(1, keepdim=True))


def test_schedules():
    smooth = Schedule(end=1.3, start_step=100, steps=400, shape="smooth")
    assert [smooth.at(step) for step in (0, 150, 200, 300, 900)] == pytest.approx([0, 0.1 / 16, 0.1, 0.5, 1.3])
    recipe = DQNRecipe.model_validate(SETTINGS | {"exploration_fades": True})
    assert [recipe.exploration_at(step) for step in (0, 1000, 3000, 4000)] == pytest.approx([1, 0.55, 0.05, 0])
    assert [recipe.importance_at(step) for step in (200, 4000)] == [0.4, 1]


def test_an_update_weights_its_rows_clips_its_gradient_and_returns_td_errors():
    learner = trainer(gradient_clip=0.01, loss="squared", double=False).learner
    states, masks, weights = torch.randn(6, 2), torch.ones(6, 3, dtype=torch.bool), torch.rand(6)
    batch = Batch(
        states, torch.arange(6) % 3, torch.full((6,), 2.5), -states, torch.full((6,), 0.9), masks, masks, weights
    )
    twin = copy.deepcopy(learner.net)
    twin.zero_grad()
    errors = twin(states)[range(6), batch.actions] - (2.5 + 0.9 * twin(-states).amax(1).detach())
    (weights * errors.square()).mean().backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in twin.parameters()])
    torch.testing.assert_close(learner.update(batch, 0), errors.detach())
    torch.testing.assert_close(learner.groups["head"].gradient, 0.01 * expected / expected.norm())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"double": False, "dueling": False, "n_step": 3, "priorities": {}, "width": 2},
        {"autoencoder": {"embedding": 8, "hidden": [16]}},
    ],
)
def test_a_toy_task_is_learned(changes):
    assert train("agent", **changes).training.clean_return > 5.5  # the best is about 5.8, and random play gets 1


@pytest.mark.parametrize("robust", [{}, {"loss": "cross_entropy"}, {"solver": "pgd"}])
def test_a_regulariser_raises_the_certified_margin(robust):
    def margin(made):
        net, box = (
            made.learner.net,
            Box.around(torch.from_numpy(made.replay.columns["frames"][:500]), torch.tensor(0.2)),
        )
        chosen = net(box.centre).argmax(1)
        found = losses.margin_attack(net, box, chosen, None, 10, torch.zeros(500, 2))
        margins = (
            losses.margins_at(net(found), chosen)
            if robust.get("solver")
            else losses.certified_margins(net, box, chosen, 3, 0)
        )
        return (losses.least(margins, chosen, None) > 0).float().mean()

    assert margin(trainer(1500, robust=ROBUST | robust)) > margin(trainer(1500)) + 0.15


def test_masks_hold_in_exploration_and_adversarial_training():
    made = trainer(
        600,
        env_args={"masks": True},
        robust=ROBUST | {"solver": "none", "adv_ratio": 1, "eps": {"end": 3}},
        exploration={"start": 0.5, "end": 0.5},
    )
    columns = made.replay.columns
    assert columns["masks"][np.arange(600), columns["actions"][:600]].all() and not columns["masks"][:600].all()
    states, masks = torch.randn(200, 2), torch.ones(200, 3, dtype=torch.bool)
    assert (made._greedy(states, masks) != made.learner.net(states).argmax(1)).any()


def test_q_does_not_train_the_encoder_and_an_earlier_encoder_can_be_loaded():
    code = {"embedding": 4, "hidden": [8]}
    one, other = (
        trainer(400, autoencoder=code, reward_scale=scale, exploration={"start": 1, "end": 1}) for scale in (1, 9)
    )
    assert torch.equal(*(made.learner.groups["autoencoder"].vector for made in (one, other)))
    train("first", autoencoder=code, steps=400)
    train("second", autoencoder=code, steps=8, hidden=[5], pretrained="first", pretrained_part="encoder")
    assert torch.equal(*(robench.load_agent(name).net[1].weight for name in ("first", "second")))


def test_a_restored_trainer_goes_on_to_the_same_weights():
    settings = {"priorities": {}, "n_step": 2, "robust": ROBUST | {"solver": "pgd", "adv_ratio": 0.5}}
    whole, resumed = trainer(400, **settings), trainer(**settings)
    resumed.restore(copy.deepcopy(whole.state()))
    for made in (whole, resumed) * 30:
        made.advance()
    assert torch.equal(whole.learner.groups["head"].vector, resumed.learner.groups["head"].vector)


def test_an_atari_agent_trains_on_frames_of_bytes():
    made = trainer(
        64,
        env="PongNoFrameskip-v4",
        atari={"size": 40},
        convolutions=[[4, 5, 5]],
        envs=2,
        warmup_steps=32,
        batch_size=4,
        robust={"eps": {"end": "1/255"}},
    )
    assert made.healthy() and made.replay.columns["frames"].dtype == np.uint8 and made.scale.state == (255,)
    assert made.recipe.task.plain()["atari"] == {"frames": 4, "size": 40, "skip": 4, "noops": 30}
