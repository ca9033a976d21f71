import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robench
from robench import envs, rollout, zoo
from robench.learning.ppo import Sample, log_probabilities, objective_gradients
from robench.learning.ppo_networks import lstm_layers, sequence_grid, tanh_layers, trainable
from robench.nn.networks import mlp
from robench.specs.ppo import PPORecipe
from robench.threats import Box
from robench.training.ppo import PPO, Adversary, Minibatch, Regulariser, drift
from robench.training.ppo.parts import View
from robench.training.ppo.regularisers import Convex, Radial, Sgld
from tests.support import ROOT, TRACK, Track

SETTINGS = {
    "trainer": "ppo", "env": TRACK, "hidden": [16, 16], "batch_size": 256, "epochs": 3, "minibatches": 2, "lr": 1e-2,
    "value_lr": 1e-2, "gamma": 0.0, "log_std": -1, "steps": 2560, "eval_episodes": 1, "card_episodes": 2,
}  # fmt: skip
THREAT = {"eps": {"end": 0.3}, "scale": [1]}
HERE = "tests.training.test_ppo"


def trainer(batches=0, **settings):
    made = PPO(PPORecipe.model_validate(SETTINGS | settings), torch.device("cpu"), None)
    for _ in range(batches):
        made.advance()
    return made


def clean_return(made):
    return rollout.mean_return(made.policy(), envs.TaskFactory(made.recipe.task), range(20))


def train(out="agent", **changes):
    Path("recipe.toml").write_text("")
    return robench.train("recipe.toml", out=out, changes=SETTINGS | {"steps": 256} | changes)


def objective(means, log_std, actions, advantages, old):
    """PPO's objective for each row, from torch's Gaussian."""
    constant = actions.shape[1] * np.log(2 * np.pi) / 2
    ratios = (torch.distributions.Normal(means, log_std.exp()).log_prob(actions).sum(1) + constant - old).exp()
    return torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)


def test_the_objectives_gradients_equal_autograds():
    rng = np.random.default_rng(0)
    means, actions, log_std = rng.normal(size=(200, 3)), rng.normal(size=(200, 3)), rng.normal(size=3) / 3
    old = log_probabilities(actions, means, log_std) + rng.normal(size=200) / 3
    sample = Sample(np.arange(200), actions, rng.normal(size=200), old, np.zeros(200))
    leaves = [torch.tensor(array, requires_grad=True) for array in (means, log_std)]
    expected = torch.autograd.grad(objective(*leaves, *map(torch.tensor, sample[1:4])).mean(), leaves)
    for found, wanted in zip(objective_gradients(sample, means, log_std, 0.2), expected, strict=True):
        assert found == pytest.approx(wanted.numpy())
    assert 20 < (expected[0] == 0).all(1).sum() < 180  # some rows are clipped


def test_sequences_end_with_their_episodes():
    stops = np.array([0, 0, 0, 0, 1, 1, 0, 1], bool)
    assert sequence_grid(stops, 3).T.tolist() == [[0, 1, 2], [3, 4, -1], [5, -1, -1], [6, 7, -1]]


def relu_layers(sizes, last_gain):
    return mlp(sizes)


@pytest.mark.parametrize(("kind", "length"), [(tanh_layers, 1), (relu_layers, 1), (lstm_layers, 4), (lstm_layers, 100)])
def test_a_minibatch_gives_the_outputs_of_collection_and_autograds_gradients(kind, length):
    torch.manual_seed(0)
    network, inputs = trainable(kind([2, 5, 4, 3], last_gain=1)), torch.randn(12, 2).numpy()
    stops, memories, played = np.isin(np.arange(12), [6, 11]), np.zeros((13, network.memory_size), np.float32), []
    for row in range(12):
        outputs, memory = network.step(inputs[[row]], memories[[row]])
        played.append(outputs[0])
        memories[row + 1] = memory * ~stops[row]
    grid = sequence_grid(stops, length)
    outputs, backward = network.forward(inputs, memories, grid)
    assert outputs == pytest.approx(np.array(played)[grid[grid >= 0]], abs=1e-6)

    backward(2 * outputs)
    loss = 0
    for rows in grid.T:
        x = torch.from_numpy(inputs[rows[rows >= 0]])
        if kind is lstm_layers:
            embedding, lstm, last = network.module
            state = torch.from_numpy(memories[rows[:1]]).chunk(2, 1)
            for embedded in embedding(x):
                state = lstm.cell(embedded[None], state)
                loss = loss + last(state[0]).square().sum()
        else:
            loss = loss + network.module(x).square().sum()
    expected = torch.autograd.grad(loss, list(network.module.parameters()))
    torch.testing.assert_close(network.flat.gradient, nn.utils.parameters_to_vector(expected))


def minibatch(actor):
    box, log_std = Box.around(torch.randn(40, 2), torch.tensor([0.1, 0.3])), torch.tensor([-0.5])
    actions = actor(box.centre).detach() + torch.randn(40, 1) / 2
    old = torch.from_numpy(log_probabilities(actions.numpy(), actor(box.centre).detach().numpy(), log_std.numpy()))
    advantages = torch.randn(40)
    return Minibatch(actor, log_std, box, np.random.default_rng(0), actions, advantages, old, 0.1 * advantages + 0.02)


@pytest.mark.parametrize("linear", [True, False])
def test_the_regularisers_bracket_brute_force_and_meet_it_for_a_linear_actor(linear):
    torch.manual_seed(0)
    actor = nn.Sequential(nn.Linear(2, 1)) if linear else tanh_layers([2, 8, 8, 1], last_gain=1)
    batch = minibatch(actor)
    shifts = torch.tensor(list(itertools.product(np.linspace(-1, 1, 21), repeat=2))).float() * batch.box.radius
    with torch.no_grad():
        clean, everywhere = actor(batch.box.centre), actor(batch.box.centre + shifts[:, None])
    distance = ((everywhere - clean) / batch.log_std.exp()).square().amax(0).mean().item()
    steps = batch.log_std, batch.actions, batch.advantages, batch.old_log_probabilities
    lowest = torch.stack([objective(means, *steps) for means in everywhere]).amin(0)
    lost = (objective(clean, *steps) - lowest).mean().item()
    parts = Sgld(1, 10), Convex(1), Radial(1, 0.2, raw=False)
    searched, bounded, radial = (part.penalty(batch).item() for part in parts)
    assert 0.7 * distance < searched <= distance * 1.001 and bounded >= distance * 0.999 and radial >= lost * 0.999
    if linear:
        assert (bounded, radial) == pytest.approx((distance, lost), rel=2e-3) and searched > 0.9 * distance


def test_radial_as_released_takes_the_least_of_the_clean_objective_and_the_raw_one_anywhere_in_the_box():
    torch.manual_seed(0)
    actor = nn.Sequential(nn.Linear(2, 1))
    batch = minibatch(actor)
    shifts = torch.tensor(list(itertools.product(np.linspace(-1, 1, 21), repeat=2))).float() * batch.box.radius
    old = batch.old_log_probabilities
    with torch.no_grad():
        clean = objective(actor(batch.box.centre), batch.log_std, batch.actions, batch.advantages, old)
        everywhere = actor(batch.box.centre + shifts[:, None])
        raw = [objective(means, batch.log_std, batch.actions, batch.raw_advantages, old) for means in everywhere]
    lost = (clean - torch.stack([clean, *raw]).amin(0)).mean().item()
    assert Radial(0.5, 0.2, raw=True).penalty(batch).item() == pytest.approx(0.5 * lost, rel=2e-3)


def sensitivity(made):
    """The most that the threat moves the action, on average."""
    policy, states = made.policy(), torch.rand(200, 2, generator=torch.Generator().manual_seed(0)) - 0.5
    corners = 0.3 * torch.tensor(list(itertools.product([-1, 1], repeat=2)))
    return (torch.stack([policy(states + corner) for corner in corners]) - policy(states)).abs().amax(0).mean().item()


@pytest.fixture(scope="module")
def plain():
    return trainer(10)


def test_a_toy_task_is_learned(plain):
    assert clean_return(plain) > 9.2 and sensitivity(plain) > 0.25  # of 10, where acting 0 gets 7.5


@pytest.mark.parametrize(
    "part", [{"sa": {"kappa": 1}}, {"sa": {"solver": "sgld", "kappa": 1, "sgld_steps": 2}}, {"radial": {"share": 1}}]
)
def test_each_regulariser_steadies_the_action(part, plain):
    made = trainer(10, robust=THREAT | part)
    assert made.healthy() and sensitivity(made) < 0.7 * sensitivity(plain)


def test_atlas_adversary_learns_to_harm_a_fixed_agent(plain):
    made = trainer(lr=1e-9, final_lr_fraction=1, robust=THREAT | {"atla": {"lr": 2e-2, "value_lr": 1e-2}})
    made.agent.actor.flat.vector.copy_(plain.agent.actor.flat.vector)
    made.agent.log_std.detach().fill_(-5)
    returns = []
    for _ in range(12):
        made.advance()
        returns.append(made.metrics()["collected_return"])
    assert 10 - 10 * 0.4 < returns[-1] < returns[0] - 0.5  # no more than eps a step, and the agent's own error


def test_drift_moves_the_action_as_far_as_eps_allows_and_holds_its_direction():
    actor, box = nn.Sequential(nn.Linear(2, 1)), Box.around(torch.zeros(500, 2), torch.ones(2))
    adversary, rng = drift.Drift(hold=10, envs=500, actions=1), np.random.default_rng(0)
    pushes = [adversary.push(View(actor, torch.zeros(1), box, rng)) for _ in range(100)]
    moved = torch.stack(pushes[80:]) @ actor[0].weight.detach()[0] / actor[0].weight.detach().abs().sum()
    assert (moved.abs() > 0.9999).float().mean() == pytest.approx(0.317, abs=0.05)  # a normal draw's share beyond ±1
    assert (moved[1:] * moved[:-1] < 0).float().mean() == pytest.approx(0.05, abs=0.01)  # half of the draws turn it


def test_a_reward_cap_with_a_cost_holds_the_agent_to_that_reward(plain):
    made = trainer(10, robust={"eps": {"end": 0}, "scale": [1], "reward_cap": 0.4, "excess_cost": 3})
    assert clean_return(made) < 6 < 9 < clean_return(plain)


def test_the_spread_of_actions_stays_under_its_falling_ceiling():
    made = trainer(6, final_log_std=-5, entropy=1)  # the bonus would raise it
    assert made.agent.log_std.item() == pytest.approx(-3, abs=0.1)


def test_pessimism_has_the_critic_expect_less(plain):
    made, states = trainer(10, robust=THREAT | {"pessimism": 0.9}), torch.rand(200, 2) - 0.5
    assert made.policy().value(states).mean() < plain.policy().value(states).mean()


class Recall(Track):
    """Shows its goal on the first step only."""

    def reset(self, **options):
        self.goal = super().reset(**options)[0]
        return self.goal, {}

    def step(self, action):
        self.steps += 1
        return np.zeros(2, np.float32), 1 - abs(float(action[0] - self.goal[0])), self.steps == 4, False, {}


def test_an_lstm_learns_to_remember():
    made = trainer(20, env=f"{HERE}:Recall", lstm=True, steps=5120)
    assert clean_return(made) > 3.55  # of 4; without memory, 3.25 is the most to expect


class Drift(Adversary):
    """Has a state of its own, and asks for far more than eps."""

    def __init__(self):
        self.calls = torch.zeros(())

    def tensors(self):
        return {"calls": self.calls}

    def push(self, view):
        self.calls += 1
        return (100 * self.calls.sin()).expand_as(view.box.centre)


@pytest.mark.parametrize(
    "settings",
    [
        {"robust": THREAT | {"atla": {}, "sa": {}, "radial": {}}},
        {"lstm": True, "memory_steps": 4, "robust": THREAT | {"atla": {}, "sa": {"solver": "sgld", "sgld_steps": 1}}},
        {"robust": THREAT | {"drift": {"hold": 3}, "reward_cap": 0.5, "pessimism": 0.3}},
        {"env": "Hopper-v5", "robust": {"eps": {"end": 0.1}, "adversary": {"name": f"{HERE}:Drift"}}},
    ],
)
def test_a_restored_trainer_goes_on_to_the_same_weights(settings):
    settings |= {"batch_size": 50, "envs": 2, "epochs": 1, "gamma": 0.9}
    whole, resumed = trainer(1, **settings), trainer(**settings)
    resumed.restore(copy.deepcopy(whole.state()))
    whole.advance(), resumed.advance()
    np.testing.assert_equal(whole.state(), resumed.state())


@pytest.mark.parametrize("units", ["task", "agent"])
def test_an_adversary_keeps_to_eps_in_the_chosen_units(units, monkeypatch):
    threat = {"eps": {"end": 0.3}, "units": units} | ({"scale": [1, 2]} if units == "task" else {})
    made, batches = trainer(robust=threat | {"adversary": {"name": f"{HERE}:Drift"}}), []
    monkeypatch.setattr(made.agent, "learn", lambda batch, rate: batches.append(batch) or {})
    made.advance()
    raw_changes = np.abs(batches[0].shown - batches[0].states).max(0) * made.inputs.std
    assert raw_changes == pytest.approx(0.3 * np.array([1, 2] if units == "task" else made.inputs.std), rel=1e-4)


def test_the_example_trains_an_agent_that_can_be_fine_tuned(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    small = {"steps": 128, "batch_size": 64, "epochs": 1, "minibatches": 2, "robust.eps.steps": 64, "lstm": True}
    small |= {"eval_episodes": 1, "card_episodes": 1}
    card = robench.train(ROOT / "examples/own_defence.toml", out="first", changes=small)
    assert card.method == "RandomDirection-Smoothness-lstm" and card.eps == 0.075
    assert Path("first/metrics.csv").read_text().splitlines()[-1].split(",")[-1]  # the penalty
    recipe = PPORecipe(trainer="ppo", env="Hopper-v5", lstm=True)
    first = zoo.load(Path("first"))
    torch.testing.assert_close(PPO(recipe, torch.device("cpu"), first).policy().state_dict(), first.policy.state_dict())


class Frozen(PPO):
    def advance(self):
        self.step += 256


class Broken(Regulariser):
    def penalty(self, batch):
        return batch.actor(batch.box.centre)  # not one number


def test_a_trainer_of_ones_own_runs_and_a_broken_part_is_named():
    card = train(trainer=f"{HERE}:Frozen")
    assert card.method == f"{HERE}:Frozen" and card.training.steps == 256
    with pytest.raises(robench.RobenchError, match="Broken failed"):
        train("broken", robust=THREAT | {"regulariser": {"name": f"{HERE}:Broken"}})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env": "CartPole-v1"}, "continuous actions"),
        ({"trainer": f"{HERE}:Drift"}, "recipe_type"),
        ({"trainer": "ppo2"}, "package.module:Class"),
        ({"pretrained": "Hopper-v5/plain"}, "no clipped continuous actions"),
        ({"pretrained": "Hopper-v5/ppo-0"}, "set env to Hopper-v5"),
        ({"pretrained": "Hopper-v5/ppo-0", "env": "Hopper-v5", "lstm": True}, "set lstm to false"),
        ({"critic_warmup": 256}, "within critic_warmup"),
        ({"hidden": [8192] * 4}, "weights"),
        ({"robust": THREAT | {"atla": {}, "drift": {}}}, "would both perturb"),
        ({"robust": THREAT}, "nothing robust"),
        ({"robust": {"eps": {"end": 0.1}, "sa": {}}}, "robust.scale needs"),
        ({"lstm": True, "robust": THREAT | {"radial": {}}}, "cannot bound an LSTM"),
        ({"robust": THREAT | {"regulariser": {"name": f"{HERE}:Drift"}}}, "subclass"),
        ({"robust": THREAT | {"adversary": {"name": f"{HERE}:Drift", "args": {"a": 1}}}}, "check its args"),
    ],
)
def test_bad_settings_are_refused(changes, cause):
    with pytest.raises(robench.InputError, match=cause):
        train(**changes)
