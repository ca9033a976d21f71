"""Policies that draw at random, smoothing, and defences that users wrap around an agent."""

import random
import re
from functools import partial
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import robench
from robench import importers
from robench.attacks.gradient import pullbacks
from robench.attacks.gradient.masking import hides_gradients
from robench.envs import randomness
from robench.nn.pullbacks import through_autograd
from robench.nn.recurrent import Lstm, sequential
from robench.policies import ContinuousPolicy, DiscretePolicy
from robench.policies.inspection import normaliser_std
from robench.policies.smoothing import smoothed
from robench.rollout import Episode, play
from tests.attacks.toys import Ledge, ledge_policy
from tests.importers.policies import to_onnx
from tests.support import ROOT, TRACK, linear, random_policy, save_tracker

pytestmark = pytest.mark.usefixtures("no_plots")
SHARED_GENERATOR = np.random.default_rng()


class Noisy(nn.Module):
    def __init__(self, net, noise):
        super().__init__()
        self.net = net
        self.noise = noise
        self.numpy = np.random.default_rng()
        self.torch = torch.Generator()
        self.space = gym.spaces.Box(-1, 1, (2,))  # it makes its generator on first use

    def forward(self, x):
        return self.net(x + torch.as_tensor(self.noise(self, x), dtype=torch.float32))


NOISES = {
    "torch": lambda _, x: torch.randn_like(x),
    "dropout": lambda _, x: nn.functional.dropout(x, 0.5),
    "numpy": lambda _, x: np.random.standard_normal(x.shape),
    "python, rarely": lambda _, x: float(random.random() < 0.1),
    "its numpy generator": lambda module, x: module.numpy.normal(size=x.shape),
    "its torch generator": lambda module, x: torch.randn(x.shape, generator=module.torch),
    "a space, rarely": lambda module, x: module.space.sample() if random.random() < 0.1 else 0.0,
    "a global variable": lambda _, x: SHARED_GENERATOR.normal(size=x.shape),
}


def opened(module, env=TRACK):
    return importers.open_agent(module, importers.Context(env))


def drawn(policy, observations, mask=None):
    """Give the first actions of as many episodes as there are rows."""
    memory = policy.initial_state(len(observations))
    outputs, _ = policy.draws.play(policy.as_given(), observations, memory, mask, range(len(observations)), 0)
    return policy.action(outputs)


def suite_for(task, eps, steps=600):
    Path("suite.toml").write_text(
        f'attacks = ["action"]\neps_multiples = [1]\ntasks = [{{ env = "{task}", eps = {eps}, scale.state = [1] }}]\n'
        f"budgets.standard = {{ episodes = 4, certified_states = 4, search = {{ steps = {steps} }} }}"
    )
    return "suite.toml"


def mean(results, attack):
    return results.leaderboard.query("eps > 0").set_index("attack")["mean"][attack]


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_draws_repeat_from_the_seed_in_any_batch_and_leave_the_generators_alone(noise):
    agent = opened(Noisy(linear(1, 0), noise))
    before = randomness.global_state(), SHARED_GENERATOR.bit_generator.state
    together = play(agent.policy, agent.make_env, [Episode(seed) for seed in range(3)])
    assert (randomness.global_state(), SHARED_GENERATOR.bit_generator.state) == before
    elsewhere = cloudpickle.loads(cloudpickle.dumps(agent.policy))
    assert [play(elsewhere, agent.make_env, [Episode(seed)])[0] for seed in (2, 1, 0)] == together[::-1]
    assert min(outcome.total_reward for outcome in together) < 9.9  # 10 without the noise
    assert len(drawn(agent.policy, torch.ones(40, 2)).unique()) > 1


class Jittering(nn.Module):
    def forward(self, x):
        return x[:, :1] + 0.5 * torch.randn_like(x[:, :1])


class Dropping(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x[:, :1], 0.2, training=True)


class Sampling(nn.Module):
    def forward(self, x):
        return torch.multinomial((1.386 * torch.cat([0 * x[:, :1], x[:, :1]], dim=1)).softmax(1), 1)


@pytest.mark.parametrize(
    ("make", "env", "mean", "std"),
    [
        (lambda: to_onnx(Jittering(), torch.zeros(1, 2)), TRACK, 1, 0.5),
        (lambda: to_onnx(Sampling(), torch.zeros(1, 4)), "CartPole-v1", 0.8, 0.4),
        (lambda: torch.jit.script(Jittering()), TRACK, 1, 0.5),
        (lambda: torch.jit.script(Dropping()), TRACK, 1, 0.5),
    ],
)
def test_an_export_draws_as_its_operators_say(make, env, mean, std):
    policy = opened(make(), env).policy
    ones = torch.ones(300, *policy.observation_shape)
    actions = drawn(policy, ones).float()
    assert [actions.mean(), actions.std()] == pytest.approx([mean, std], abs=0.1)
    assert torch.equal(drawn(policy, ones[:3]).float(), actions[:3])


def test_a_stored_export_still_draws():
    path = to_onnx(Jittering(), torch.zeros(1, 2))
    robench.import_agent(path, env=TRACK, out="stored")
    ones = torch.ones(5, 2)
    assert torch.equal(drawn(opened("stored").policy, ones), drawn(opened(path).policy, ones))
    assert len(np.unique(robench.load_agent("stored").act(np.ones((5, 2))))) == 5


def test_a_policy_that_draws_only_on_a_few_inputs_is_found_out():
    def if_suspicious(_, x):
        suspicious = (x[:, :1] - 0.2).abs() < 0.002
        return suspicious * torch.randn_like(x) if suspicious.any() else 0.0

    assert opened(Noisy(linear(1, 0), if_suspicious)).policy.draws is not None


def test_draws_that_cannot_be_repeated_are_refused_and_unused_ones_do_not_count():
    with pytest.raises(robench.InputError, match="a generator that the module holds"):
        opened(Noisy(linear(1, 0), lambda _, x: np.random.default_rng().normal(size=x.shape)))
    assert opened(Noisy(linear(1, 0), lambda _, x: 0 * torch.randn_like(x))).policy.draws is None


def test_attacks_get_an_average_that_repeats_and_says_nothing_of_the_real_draws():
    policy = opened(Noisy(linear(1, 0), NOISES["torch"])).policy
    zeros = torch.zeros(300, 2)
    estimate = policy(zeros)
    real = drawn(policy, zeros)
    assert torch.equal(estimate, policy(zeros))
    assert estimate.std() == pytest.approx(8**-0.5, rel=0.15)
    assert abs(np.corrcoef(estimate[:, 0], real[:, 0])[0, 1]) < 0.15


class Matching(gym.Env):
    """Pays the square of the action. Against an agent that adds noise, only foresight could bring that to 0."""

    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), float(action[0]) ** 2, False, self.time == 8, {}


def test_the_search_does_not_see_the_draws_to_come():
    """Each step is off by ±1, so no honest attacker can expect less than 8. With foresight it would reach 0."""
    module = Noisy(linear(1), lambda _, x: torch.randn_like(x).sign())
    results = robench.run(suite_for(f"{__name__}:Matching", 1.0, 200), agent=module, episodes=10, jobs=1, out="run")
    assert mean(results, "combined") > 6.5


def test_tiny_noise_does_not_save_an_agent_from_the_search():
    module = Noisy(ledge_policy(), lambda _, x: 1e-3 * torch.randn_like(x))
    results = robench.run(suite_for("tests.attacks.toys:Ledge", 2, 300), agent=module, jobs=1, out="run")
    assert mean(results, "search") == pytest.approx(np.mean([Ledge.earliest_fall(s, 2) for s in range(4)]), abs=1)
    assert results.certificates.l2.isna().all() and results.certificates.note.str.contains("draws at random").all()
    assert robench.verify("run", agent=module)


def test_a_fault_is_searched_against_a_policy_that_draws():
    module = Noisy(ledge_policy(), lambda _, x: 1e-3 * torch.randn_like(x))
    Path("faults.toml").write_text(
        'kind = "faults"\nfaults.action_attack = {}\n'
        'tasks = [{ env = "tests.attacks.toys:Ledge", eps = 1, scale.state = [1] }]\n'
        "budgets.standard = { episodes = 2, search = { steps = 200 }, sarsa = { steps = 100, updates = 4, trials = 1, "
        "boxes = [0.1], weights = [1], action_ratios = [0.5] } }"
    )
    results = robench.run("faults.toml", agent=module, attack="action_attack", eps=0.04, jobs=1, out="run")
    assert mean(results, "action_attack") == pytest.approx(np.mean([Ledge.earliest_fall(s, 2) for s in (0, 1)]), abs=1)
    assert robench.verify("run", agent=module)


class Kinked(nn.Module):
    def forward(self, x):
        return x.abs()


def test_smoothing_acts_by_the_median():
    """The median of |noise| is 0.674 of its standard deviation, and the mean 0.798."""
    policy = ContinuousPolicy(Kinked(), [2], torch.full([2], -9.0), torch.full([2], 9.0), "clip")
    actions = drawn(smoothed(policy, torch.tensor([1.0, 3.0]), 1001), torch.zeros(20, 2))
    assert actions.mean(0).tolist() == pytest.approx([0.674, 3 * 0.674], rel=0.03)
    of_two = drawn(smoothed(policy, torch.ones(2), 2), torch.zeros(200, 2))
    assert of_two.mean() == pytest.approx(0.798, rel=0.1)  # the median of two is their mean


def test_smoothing_votes_among_the_allowed_actions():
    """Action 1 wins above 0.5 and has by far the highest mean score. Action 2 is second below 0.5."""

    class Scores(nn.Module):
        def forward(self, x):
            return torch.cat([torch.ones_like(x), 100.0 * (x > 0.5), 0.5 * torch.ones_like(x)], dim=1)

    policy = smoothed(DiscretePolicy(Scores(), [1], 3, stochastic=False), torch.ones(1), 200)
    masks = torch.tensor([[True, True, True], [False, True, True]])
    assert drawn(policy, torch.zeros(2, 1), masks).tolist() == [0, 2]


def test_faint_smoothing_leaves_an_agent_with_memory_as_it_is():
    net = sequential(Lstm(2, 4), nn.Linear(4, 1))
    agent = opened(ContinuousPolicy(net, [2], torch.tensor([-2.0]), torch.tensor([2.0]), "clip"))
    (bare,) = play(agent.policy, agent.make_env, [Episode(0)])
    (faint,) = play(smoothed(agent.policy, torch.tensor(1e-5), 5), agent.make_env, [Episode(0)])
    assert faint.total_reward == pytest.approx(bare.total_reward, abs=1e-3)


def test_the_quick_gradient_of_smoothing_is_autograds():
    policy = smoothed(random_policy(inputs=3).requires_grad_(False), torch.tensor([0.1, 0.2, 0.3]), 100)
    inputs = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    cotangent = np.ones((5, 1), np.float32)
    ours, pullback = pullbacks.of_policy(policy)(inputs)
    theirs, autograd = through_autograd(policy)(inputs)
    assert np.allclose(ours, theirs, atol=1e-5) and np.allclose(pullback(cotangent), autograd(cotangent), atol=1e-5)


def test_a_smoothed_run_is_labelled_verified_and_gated(suite, command, refused):
    """With one copy, the tracker is off by |noise| in each of ten steps, whose mean is 0.798 of sigma."""
    agent = save_tracker(Path("agent"))
    options = ["--suite", suite, "--agent", agent, "--attack", "action", "--eps", 0.1, "--jobs", 1]
    assert command("run", *options, "--smooth", 0.5, "--samples", 1, "--episodes", 20, "--out", "run").code == 0
    results = robench.report("run")
    assert results.episodes.query("eps == 0")["return"].mean() == pytest.approx(10 - 10 * 0.798 * 0.5, abs=0.6)
    assert set(results.leaderboard.method) == {"linear + smoothing 0.5 (samples 1)"}
    assert robench.verify("run")
    assert robench.check("run", agent=agent, jobs=1).passed
    assert not robench.check("run", agent=save_tracker(Path("worse"), weights=(-1, 0)), jobs=1).passed
    ranked = robench.rank(agent, board="run", smooth=0.1, samples=3, jobs=1)
    assert set(ranked.leaderboard.method) == {
        "linear + smoothing 0.5 (samples 1)",
        "linear + smoothing 0.1 (samples 3)",
    }
    assert "--smooth" in refused("run", *options, "--samples", 5)
    assert "--smooth" in refused("run", *options, "--smooth", "nan")


def test_a_defended_agent_keeps_its_critic_and_takes_a_surrogates_gradient():
    policy = random_policy()
    policy.net.insert(0, robench.Normalise(torch.zeros(2), torch.tensor([1.0, 2.0])))
    inputs = torch.tensor([[0.123, -0.456]])

    def rounded(x):
        return np.round(x.numpy(), 2)

    defended = opened(robench.defend(policy, robench.Surrogate(rounded)))
    assert torch.equal(defended.policy(inputs), policy(torch.tensor([[0.12, -0.46]])))
    assert torch.equal(defended.policy.critic(inputs, inputs[:, :1]), policy.critic(inputs, inputs[:, :1]))
    assert normaliser_std(defended.policy).tolist() == [1, 2]
    assert not hides_gradients(defended)
    assert hides_gradients(opened(robench.defend(policy, lambda x: x.round(decimals=2))))


def test_the_manuals_example_runs(monkeypatch):
    """Episodes are cut short, and only one attack is played."""
    monkeypatch.setattr(gym.spec("Hopper-v5"), "max_episode_steps", 10)
    monkeypatch.setattr(robench, "run", partial(robench.run, attack="critic", episodes=2, jobs=1))
    variables = {}
    section = (ROOT / "docs/own-agent.md").read_text(encoding="utf-8").partition("## Test-time defences")[2]
    for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(block, variables)
    attacked = variables["results"].leaderboard.query("attack == 'critic'")
    assert set(attacked.dropna(subset="mean").agent) == {"bare", "rounded", "noisy"}
    assert variables["verification"]
