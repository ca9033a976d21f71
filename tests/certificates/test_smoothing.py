"""Policy smoothing against tasks whose worst case has a closed form."""

import csv
import math
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

import robench
from robench import zoo
from robench.attacks import Action
from robench.attacks.paced import Pace
from robench.certificates import band, smoothing
from robench.nn.networks import mlp
from robench.nn.recurrent import Recurrent
from robench.policies import DiscretePolicy
from robench.rollout import Episode, play
from robench.specs.card import Card
from robench.specs.faced import RowName
from robench.specs.suite import RewardFloor
from robench.specs.task import Task
from robench.studies import smoothing as runner
from robench.threats import Threat
from robench.threats.smoothed import Smoothed
from tests.support import TRACK, linear, random_policy, save_tracker, target_of

PHI = stats.norm.cdf
SUITE = """
attacks = ["random"]
[[tasks]]
env = "tests.certificates.test_smoothing:Vote"
args = {{ steps = {steps} }}
eps = 0.1
scale = {{ state = [2] }}
floor = {{ step = 0 }}
"""


class Vote(gym.Env):
    """Always shows 1, and pays 1 if the last action is 0."""

    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, steps):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        self.left = self.steps
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.ones(1, np.float32), float(self.left == 0 and action == 0), self.left == 0, False, {}


class Tally(Recurrent):
    """Prefers action 0 while the sum of all its inputs is positive."""

    def initial_memory(self):
        return torch.zeros(1)

    def step(self, inputs, memory):
        return torch.cat([memory + inputs, -(memory + inputs)], 1), memory + inputs


def certify_vote(steps, eps, sigma, **options):
    """One step has a policy without memory. An attacked return is at worst Φ((√steps / 2 - eps) / sigma)."""
    net = Tally() if steps > 1 else mlp([1, 2])
    if steps == 1:
        net[0].load_state_dict({"weight": torch.tensor([[1.0], [-1.0]]), "bias": torch.zeros(2)})
    task = Task(env="tests.certificates.test_smoothing:Vote", args={"steps": steps})
    agent = zoo.Agent(Card(name="voter", method="test", task=task), DiscretePolicy(net, [1], 2, False), "voter")
    Path("vote.toml").write_text(SUITE.format(steps=steps))
    return robench.certify(agent, eps, method="smoothing", sigma=sigma, suite="vote.toml", jobs=1, **options)


def test_the_bands_coverage_is_that_of_a_closed_form_and_of_simulation():
    for samples in (1, 7, 100):  # Daniels' formula for a straight line
        assert band.coverage(0.3 * np.arange(1, samples + 1) / samples) == pytest.approx(0.7)
    uniform = np.sort(np.random.default_rng(0).random((20_000, 60)), axis=1)
    assert (uniform >= band.least_shares(60, 0.9)).all(1).mean() == pytest.approx(0.9, abs=0.008)


def test_the_bounds_hold_at_their_confidence_over_many_repeats():
    """The return is Φ(noise), which an attack shifts by the ratio, and no attack can do more."""
    rng, ratios, wrong = np.random.default_rng(0), (0, 0.5, 2), 0
    for _ in range(1000):
        returns = PHI(rng.standard_normal(200))
        found = [(ratio, smoothing.certify(returns, ratio, 0.9, 0.0)) for ratio in ratios]
        wrong += any(mean > PHI(-ratio / 2**0.5) or median > PHI(-ratio) for ratio, (mean, median) in found)
    assert 0 < wrong <= 100


@pytest.mark.parametrize("ratio", [0, 0.5, 1, 2, 3])
def test_ten_thousand_episodes_come_within_a_twentieth_of_the_truth(ratio):
    noise = np.random.default_rng(1).standard_normal(10_000)
    mean, median = smoothing.certify(PHI(noise), ratio, 0.95, 0.0)
    assert 0 <= PHI(-ratio / 2**0.5) - mean < 0.05 and 0 <= PHI(-ratio) - median < 0.05
    for margin in (0, 1, 2):  # a return of 0 or 1
        assert 0 <= PHI(margin - ratio) - smoothing.certify(noise > -margin, ratio, 0.95, 0.0).mean < 0.05


@pytest.mark.parametrize(("steps", "sigma", "episodes"), [(1, 0.5, 10_000), (4, 1.0, 1500)])
def test_certificate_and_attack_bracket_the_closed_form_with_and_without_memory(steps, sigma, episodes):
    rows = certify_vote(steps, [0, sigma / 2, 1.5 * sigma], sigma, episodes=episodes, attacked_episodes=900)
    for row in rows:
        truth = PHI((math.sqrt(steps) / 2 - row.eps) / sigma)
        assert 0 <= truth - row.certified_mean < 5 / math.sqrt(episodes)
        assert row.certified_median == (truth > 0.5) and row.attacked_mean > row.certified_mean
        if steps == 1:  # here the attack is the best one. The margin is three standard errors
            assert row.attacked_mean == pytest.approx(truth, abs=0.05)
    assert rows[-1].attacked_mean < rows[-1].smoothed_return - 0.15


def test_the_command_writes_a_table_and_a_plot_and_resumes(command, suite, monkeypatch):
    words = ["certify", "--agent", save_tracker(Path("tracker")), "--suite", suite, "--method", "smoothing"]
    words += ["--sigma", 0.1, "--eps", 0.05, 1, "--episodes", 30, "--jobs", 1, "--out", "out"]
    result = command(*words)
    assert result.code == 0 and "whole episode" in result.out and "--least-return" in result.out
    small, large = csv.DictReader(Path("out/smoothing.csv").read_text().splitlines())
    assert ",".join(list(small)[:9]) == (
        "env,agent,sigma,eps,episodes,confidence,smoothed_return,certified_mean,certified_median"
    )
    assert float(small["smoothed_return"]) == pytest.approx(10 - math.sqrt(2 / math.pi), abs=0.12)
    assert small["certified_mean"] == large["certified_median"] == "" and "more episodes" in large["note"]
    assert 8 < float(small["certified_median"]) < float(small["attacked_median"])
    assert float(large["attacked_mean"]) < 8 and Path("out/smoothing.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr("robench.runner.evaluation.play", None)
    assert command(*words).out == result.out
    assert command(*words, "--least-return", -20).code == 0
    assert -20 < float(next(csv.DictReader(Path("out/smoothing.csv").read_text().splitlines()))["certified_mean"]) < 9
    assert "below the least return" in command(*words, "--least-return", 9).err
    Path("out/smoothing.png").write_text("the user's own")
    assert "would destroy" in command(*words).err and Path("out/smoothing.png").read_text() == "the user's own"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--method smoothing", "give --sigma"),
        ("--method smoothing --sigma 0", "sigma is 0"),
        ("--method smoothing --sigma nan", "sigma is nan"),
        ("--method smoothing --sigma 1 --episodes 100001", "episodes is 100001"),
        ("--method smoothing --sigma 1 --confidence 95", "confidence is 95"),
        ("--method smoothing --sigma 1 --least-return -1e308", "least_return is -1e+308"),
        ("--method smoothing --sigma 1 --eps 1e-40", "too small"),
        ("--method smoothing --sigma 1 --states 5", "give --episodes"),
        ("--method smoothing --sigma 1 --method crown", "run it alone"),
        ("--least-return 0", "--least-return belongs to --method smoothing"),
    ],
)
def test_bad_options_are_refused(refused, words, cause):
    assert cause in refused("certify", "--agent", "Hopper-v5/plain", *words.split())


class Spender:
    """Moves the first input by `size` at every step, or by what is left of the budget."""

    def __init__(self, size, honest):
        self.size, self.honest = size, honest

    def perturb(self, turn):
        shown = turn.box.centre + torch.tensor([self.size, 0])
        return turn.box.project(shown) if self.honest else shown


def seen_changes(attack, model, eps):
    policy = target_of(robench.ContinuousPolicy(linear(1, 0), [2], -torch.ones(1), torch.ones(1), "clip"), TRACK)
    changes, observe = [], model.begin(attack, [Episode(0, eps)]).observe

    def watch(observations, *_):
        situation = robench.threats.Situation(np.zeros(1, int), observations, None, None, None)
        changes.append(observe(situation) - observations)

    play(policy.policy, policy.agent.make_env, [Episode(0)], watch=watch)
    return torch.cat(changes)


def test_the_budget_is_for_the_whole_episode_and_the_noise_comes_after_the_attack():
    model = Smoothed(Threat(torch.tensor([2.0, 0.0])), 0.5)
    noise = seen_changes(None, model, 0.0)
    assert noise[:, 0].std() > 0.4 and not noise[:, 1].any()
    added = (seen_changes(Spender(0.8, honest=True), model, 1.0) - noise)[:, 0] / 2
    torch.testing.assert_close(added, torch.tensor([0.4] * 6 + [0.2, 0, 0, 0]), atol=2e-3, rtol=0)
    with pytest.raises(robench.RunError, match="left its budget"):
        seen_changes(Spender(0.8, honest=False), model, 1.0)
    image = replace(model, threat=Threat(torch.tensor([9.0]), limits=(-1, 1)))
    assert seen_changes(None, image, 0.0).abs().max() <= 1.5


@pytest.mark.parametrize("eps", [1.0, 0.01])
def test_a_pace_that_waits_for_urgent_steps_spends_a_smaller_budget_too(eps):
    target, seeds = target_of(random_policy()), range(40)
    threat = Smoothed(target.threat, 0.1)
    watcher = runner.PacedAdversary(RowName("action"), Action, target.budget, pace=Pace(1, math.inf, 1.0))
    (pace,) = (pace for pace in runner._find_paces(target, "cpu", watcher, threat, 10) if pace.threshold)
    episodes = [Episode(seed, eps) for seed in seeds]
    clean = play(target.policy, target.agent.make_env, episodes, (None, threat))
    attack = replace(watcher, pace=pace).begin(target, episodes)
    attacked = play(target.policy, target.agent.make_env, episodes, (attack, threat))
    assert sum(one != other for one, other in zip(clean, attacked, strict=True)) > len(seeds) / 2


def test_a_certificate_that_attacked_episodes_contradict_is_withdrawn_at_every_eps(monkeypatch):
    monkeypatch.setattr(smoothing, "certify", lambda *_: smoothing.SmoothedBounds(0.5, 1.0))
    rows = certify_vote(1, [0.01, 2], 0.5, episodes=60)
    assert all(row[7:9] == (None, None) and "no certificate" in row.note for row in rows)


def test_the_least_return_follows_from_the_floor():
    assert smoothing.least_return(RewardFloor(step=-1), 500) == -500
    assert smoothing.least_return(RewardFloor(step=-1, losses=21), math.inf) == -21
    assert smoothing.least_return(RewardFloor(step=2), 500) == 2
    assert smoothing.least_return(RewardFloor(step=-1), math.inf) is None
