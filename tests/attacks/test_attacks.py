from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robench
from robench import zoo
from robench.ascent import ascend_adaptively
from robench.attacks import ATTACKS, Turn
from robench.attacks.gradient import pullbacks
from robench.attacks.learned.learned_attacks import LearnedAttack
from robench.attacks.learned.stored_networks import store_network
from robench.attacks.sarsa import attack as sarsa
from robench.attacks.sarsa import critics
from robench.certificates.action_metrics import Certifier
from robench.errors import RunError
from robench.nn.networks import Normalise, mlp
from robench.nn.pullbacks import dense
from robench.policies import ContinuousPolicy, DiscretePolicy
from robench.rollout import HIDDEN_SEEDS, Episode, play
from robench.threats import Threat
from tests.attacks import toys
from tests.support import Cheat, linear, random_policy, target_of


def turn_of(threat, states, eps):
    eps = torch.full((len(states),), eps)
    streams = [np.random.default_rng(row) for row in range(len(states))]
    return Turn(threat.around(states, eps), eps, torch.arange(len(states)), streams)


def random_critics(count, inputs):
    torch.manual_seed(2)
    shapes = {"weight0": (inputs, 8), "bias0": (1, 8), "weight1": (8, 1), "bias1": (1, 1)}
    choice = {"eps": torch.tensor([0.1, 0.3]), "critic": torch.tensor([1, 0]), "ratio": torch.tensor([0.7, 0.2])}
    return {name: torch.randn(count, *shape) for name, shape in shapes.items()} | choice


def random_learners(target):
    torch.manual_seed(3)
    inputs = target.policy.observation_shape[0]
    common = {
        "mean": torch.zeros(inputs),
        "unit": torch.ones(inputs),
        "reach": torch.ones(()),
        "return": torch.ones(()),
    }
    learners = {
        "director-search": store_network("director", mlp([inputs, 8, target.policy.actions])),
        "ppo": store_network("learned", mlp([inputs, 8, inputs])),
    }
    return {f"0.1/{name}/{key}": value for name, own in learners.items() for key, value in (own | common).items()}


def stack_of(tensors):
    return [(tensors[f"weight{i}"], tensors[f"bias{i}"]) for i in range(3) if f"weight{i}" in tensors]


def discrete_policy():
    torch.manual_seed(0)
    return DiscretePolicy(mlp([4, 16, 2]), [4], 2, stochastic=False)


@pytest.mark.parametrize("name", [name for name in ATTACKS if name not in ("lookahead", "search")])
@pytest.mark.parametrize("eps", [0.0, 0.1, 50.0])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_every_attack_stays_in_its_set_and_repeats(name, eps, norm):
    targets = [target_of(random_policy()), target_of(discrete_policy(), "CartPole-v1")]
    targets = [target for target in targets if not ATTACKS[name].why_not_applicable(target)]
    assert targets
    for target in targets:
        size = target.policy.observation_shape[0]
        threat, states = Threat(torch.arange(size).float(), (0.0, 1.0), norm), torch.rand(7, size)
        learned = issubclass(ATTACKS[name], LearnedAttack)
        attack = ATTACKS[name](target, random_learners(target) if learned else random_critics(2, 3))
        shown, again = (attack.perturb(turn_of(threat, states, eps)) for _ in range(2))
        assert threat.around(states, eps).contains(shown) and torch.equal(shown, again)
        assert torch.equal(shown[:, 0], states[:, 0]), "a coordinate of scale 0 moved"
        may_rest = name == "director" and isinstance(target.policy, DiscretePolicy)  # if it wants the agent's action
        assert torch.equal(shown, states) if eps == 0 else may_rest or not torch.equal(shown, states)


@pytest.mark.parametrize("name", ["lookahead", "search"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_every_attack_on_the_simulator_stays_in_its_set_and_repeats(name, norm, no_plots):
    """The rollout fails a run whose attack leaves its set, and `verify` checks that again."""
    Path("suite.toml").write_text(f"""
        attacks = ["random"]
        norm = "{norm}"
        bounds = ["ibp"]
        tasks = [{{ env = "tests.attacks.toys:Spring", eps = 1, scale = {{ state = [0, 1], action = [1] }} }}]
        [budgets.standard]
        certified_states = 4
        battery = {{ steps = 1000, lookahead_steps = 200 }}
        search = {{ steps = 200 }}
    """)
    options = {"agent": toys.spring_policy(), "env": "tests.attacks.toys:Spring", "attack": name, "eps": [0.1, 50]}
    one, again = (robench.run("suite.toml", episodes=1, jobs=1, out=out, **options) for out in ("one", "again"))
    assert one.run.episodes == again.run.episodes and robench.verify("one", agent=options["agent"])
    clean, small, large = one.episodes["return"]
    assert large < small < clean


@pytest.mark.parametrize("name", ["critic", "action", "sarsa", "sarsa_action"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.GELU])
def test_gradients_equal_autograds_of_the_published_objectives(name, activation):
    policy = random_policy(inputs=3, low=(-1.0, 0.0), high=(4.0, 2.0))
    policy.net[1] = activation()
    policy.net = nn.Sequential(Normalise(torch.randn(3), torch.rand(3) + 0.5), nn.Hardtanh(-1, 1), *policy.net)
    target, prepared, states = target_of(policy), random_critics(2, 5), torch.randn(8, 3)
    turn = turn_of(target.threat, states, 0.1)
    turn.eps[4:] = 0.3
    shown = (states + 0.1 * torch.randn(8, 3)).requires_grad_()
    actions = policy(shown)
    distance = ((actions - policy(states)) / 0.5).square().mean(1)
    values = critics.forward(stack_of(prepared), torch.cat([states, actions], 1))
    value, ratio = torch.cat([values[1, :4], values[0, 4:]]), torch.tensor([0.7] * 4 + [0.2] * 4)
    harm = {
        "critic": -policy.critic(states, policy.to_unit(actions)),
        "action": distance,
        "sarsa": -value,
        "sarsa_action": ratio * distance - (1 - ratio) * value,
    }[name]
    (expected,) = torch.autograd.grad(harm.sum(), shown)
    assert expected.any()
    torch.testing.assert_close(ATTACKS[name](target, prepared).gradient(turn)(shown.detach()), expected)


def test_a_clipped_action_does_not_hide_the_gradient():
    policy = ContinuousPolicy(linear(10, 0), [2], torch.tensor([-2.0]), torch.tensor([2.0]), "clip")
    steer = ATTACKS["sarsa"](target_of(policy), {}).down(dense(np.ones((1, 1)), np.zeros(1)), 2)
    assert steer(np.array([[5.0], [-5.0]])).tolist() == [[-1.0], [0.0]]


@pytest.mark.parametrize("name", ["pgd", "margin", "critic"])
def test_a_linear_policy_is_flipped_exactly_where_it_can_be(name):
    torch.manual_seed(0)
    policy, states = DiscretePolicy(mlp([4, 2]), [4], 2, stochastic=False), torch.randn(200, 4)
    target = target_of(policy, "CartPole-v1")
    shown = ATTACKS[name](target, {}).perturb(turn_of(target.threat, states, 0.3))
    reach, margin = 0.3 * policy.net[0].weight.diff(dim=0).abs().sum(), policy(states).diff().abs().squeeze(1)
    flipped = policy(shown).argmax(1) != policy(states).argmax(1)
    assert flipped[margin < 0.9 * reach].all() and not flipped[margin > reach].any() and flipped.sum() > 20


@pytest.mark.parametrize("name", ["random", "critic", "action", "pgd", "margin"])
@pytest.mark.parametrize("agent", ["Acrobot-v1/convex", "PongNoFrameskip-v4/convex"])
def test_no_attack_changes_a_certified_action(name, agent):
    agent = zoo.load(zoo.locate(agent))
    threat = Threat.of(agent.card.scale.state, agent.policy.observation_shape, None)
    states, eps = torch.from_numpy(random_states(agent)), 0.05 if "Acrobot" in agent.origin else 1 / 255
    target = replace(target_of(agent.policy), agent=agent, threat=threat)
    certified = Certifier(agent.policy).possible(threat.around(states, eps), None, ["ibp", "crown-ibp"]).sum(1) == 1
    shown = ATTACKS[name](target, {}).perturb(turn_of(threat, states, eps))
    same = agent.policy(shown).argmax(1) == agent.policy(states).argmax(1)
    assert certified.any() and same[certified].all()


def random_states(agent):
    with agent.make_env() as env:
        env.reset(seed=0), env.action_space.seed(0)
        return np.array([env.step(env.action_space.sample())[0] for _ in range(100)], np.float32)[::2]


def test_the_adaptive_ascent_finds_a_peak_inside_the_box():
    peak, box = torch.tensor([[0.3, -0.55]]), Threat(torch.ones(2)).around(torch.zeros(1, 2), 1.0)
    found = ascend_adaptively(lambda x: -(x - peak).square().sum(1), box, box.upper, 40)
    torch.testing.assert_close(found, peak, atol=0.04, rtol=0)


def test_the_rollout_holds_an_attack_to_its_budget():
    target = target_of(random_policy())
    with pytest.raises(RunError, match="left its budget"):
        play(target.policy, target.agent.make_env, [Episode(0, 0.1)], (Cheat(target, {}), target.threat))


def biased_tracker(**sarsa):
    """Acts 0.3 too high, so that the harmful direction is up."""
    net = linear(1, 0)
    net[0].bias.data += 0.3
    return target_of(ContinuousPolicy(net, [2], torch.tensor([-2.0]), torch.tensor([2.0]), "clip"), **sarsa)


def test_sarsa_learns_the_optimal_attack_on_a_toy_task():
    target, prepared = biased_tracker(steps=20_000, updates=400, boxes=(0.1,), weights=(0.1, 0.3)), {}
    for stage in sarsa.Sarsa.stages(target):
        prepared |= stage.run(target, prepared)
    attack = sarsa.Sarsa(target, prepared), target.threat
    outcomes = play(target.policy, target.agent.make_env, [Episode(seed, 0.1) for seed in range(10)], attack)
    assert np.mean([outcome.total_reward for outcome in outcomes]) == pytest.approx(10 * (1 - 0.4), abs=0.3)


def test_the_search_keeps_the_most_harmful_critic_and_uses_hidden_seeds(monkeypatch):
    seeds = []
    monkeypatch.setattr(sarsa, "play", lambda *given: seeds.extend(e.seed for e in given[2]) or play(*given))
    weight = torch.zeros(5, 3, 1)
    weight[:, 2, 0] = torch.tensor([1.0, 0.0, 1.0, -1.0, 1.0])  # only critic 3 takes a higher action for worse
    stack = {"weight0": weight, "bias0": torch.zeros(5, 1, 1)}
    (winner,) = sarsa.most_harmful(biased_tracker(), stack, [[sarsa.Candidate(0.1, index) for index in range(5)]])
    assert winner.critic == 3 and min(seeds) >= HIDDEN_SEEDS


def test_the_critics_width_covers_sampled_values():
    layers, inputs = stack_of(random_critics(2, 3)), torch.randn(1, 3)
    radius = torch.tensor([0.0, 0.0, 0.4])
    values = critics.forward(layers, inputs + radius * torch.linspace(-1, 1, 101)[:, None])
    width = critics.width(layers, inputs, radius.expand(2, 1, 3)).squeeze(1)
    assert (values.amax(1) - values.amin(1) <= width + 1e-5).all()


def test_an_action_with_no_range_leaves_the_gradients_finite():
    policy = random_policy(low=(-1.0, 0.5), high=(3.0, 0.5)).requires_grad_(False)
    outputs, pullback = pullbacks.of_policy(policy)((states := torch.randn(4, 2)).numpy())
    torch.testing.assert_close(torch.from_numpy(outputs), policy(states))
    assert torch.from_numpy(pullback(outputs)).isfinite().all() and policy.to_unit(policy(states)).isfinite().all()


@pytest.mark.parametrize("std", [None, torch.tensor([0.3, 0.3])])
def test_action_is_not_led_by_an_output_that_is_clipped_anyway(std):
    """The first output is far past its limit and ten times as sensitive. Only the second can change the action."""
    net = nn.Sequential(nn.Linear(2, 2))
    net[0].load_state_dict({"weight": torch.tensor([[10.0, -10.0], [1.0, 1.0]]), "bias": torch.tensor([50.0, 0.0])})
    policy = ContinuousPolicy(net, [2], -torch.ones(2), torch.ones(2), "clip", std=std).requires_grad_(False)
    target, states = target_of(policy), torch.zeros(40, 2)
    shown = ATTACKS["action"](target, {}).perturb(turn_of(target.threat, states, 0.1))
    assert policy.action(policy(shown))[:, 1].abs().median() > 0.19  # of at most 0.2
