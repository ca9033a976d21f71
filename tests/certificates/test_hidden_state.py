"""Certified return on tasks whose snapshots are, or are not, the whole of their state."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

import robench
from robench import zoo
from robench.certificates import returns
from robench.certificates.outside_state import has_own_code
from robench.threats import Threat
from scripts import fuzz_certified_return as fuzz
from tests.discrete import Walk, walker

THREAT = Threat(torch.ones(2))


def certified(make_env, eps=100, nodes=10_000):
    return returns.certify(
        replace(walker(0), env_factory=lambda **_: make_env()), THREAT, eps, [0], ["ibp"], None, nodes
    )


def test_no_generated_task_is_certified_above_brute_force():
    outcomes = [fuzz.try_task(number) for number in range(210)]
    assert not [outcome for outcome in outcomes if outcome.is_wrong]
    assert {outcome.kind for outcome in outcomes if outcome.certified is None} == set(fuzz.KINDS) - {fuzz.WHOLE}
    exact = Counter(outcome.certified == outcome.least for outcome in outcomes if outcome.kind == fuzz.WHOLE)
    assert exact[True] > 2 * exact[False]


class Fork(gym.Env):
    """The first action shows only in the observation or the mask. Then action 2 costs 100."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(3)

    def __init__(self, by_mask):
        self.by_mask = by_mask

    def reset(self, *, seed=None, options=None):
        self.started = False
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.started:
            return np.zeros(1, np.float32), -100.0 if action == 2 else 10.0, True, False, {}
        self.started = True
        if self.by_mask:
            return np.float32([5]), 0.0, False, False, {"action_mask": np.array([1, 1, action == 2])}
        return np.float32([5 if action == 2 else -5]), 0.0, False, False, {}


@pytest.mark.parametrize("by_mask", [False, True])
def test_paths_that_differ_only_in_the_observation_or_the_mask_are_not_merged(by_mask):
    net = torch.nn.Sequential(torch.nn.Linear(1, 3))
    net[0].load_state_dict({"weight": torch.tensor([[0.0], [-2], [1]]), "bias": torch.tensor([0, -0.1, -0.09])})
    policy = robench.policies.DiscretePolicy(net, [1], 3, stochastic=False)
    agent = replace(walker(0), policy=policy, env_factory=lambda **_: Fork(by_mask))
    (row,) = returns.certify(agent, Threat(torch.ones(1)), 0.1, [0], ["ibp"], None, 100).rows
    assert row["certified_return"] == -100


class Corridor(Walk):
    """Sixty steps between walls: 3^60 paths, but few states. `late` is called deep in it, and changes no outcome."""

    STEPS = 60

    def late(self):
        pass

    def step(self, action):
        if self.time == 50 and self.place == 2 and action == 1:
            self.late()
        return super().step(1 if abs(self.place + action - 1) > 2 else action)


def test_merging_still_makes_a_long_task_exhaustive():
    (row,) = certified(Corridor).rows
    assert row["exhaustive"] and row["nodes"] < 1000 and row["certified_return"] < 58 * np.cos(2) + 2


def test_draws_from_the_tasks_own_seeded_generator_are_part_of_its_snapshot():
    class Windy(Walk):
        def step(self, action):
            self.place += int(self.np_random.integers(-1, 2))
            return super().step(action)

    def total(actions):
        env = Windy()
        env.reset(seed=0)
        return sum(env.step(action)[1] for action in actions)

    (row,) = certified(lambda: gym.wrappers.RecordEpisodeStatistics(Windy())).rows
    assert row["certified_return"] == pytest.approx(min(map(total, itertools.product(range(3), repeat=Walk.STEPS))))


COUNTER, GENERATOR, ITERATOR, LARGE = 0, random.Random(0), itertools.count(), np.zeros(100_000)


def count_globally(_):
    global COUNTER
    COUNTER += 1


def count_in_a_default(_, calls=[]):  # noqa: B006
    calls.append(1)


@pytest.mark.parametrize(
    ("late", "named"),
    [
        (lambda _: np.random.rand(), "a global random generator"),
        (lambda _: np.random.default_rng(), "an unseeded random generator"),
        (lambda _: GENERATOR.random(), "GENERATOR"),
        (lambda _: next(ITERATOR), "ITERATOR"),
        (lambda _: np.add(LARGE, 1, out=LARGE), "LARGE"),
        (lambda self: setattr(type(self), "mark", object()), "class attribute"),
        (lambda self: self.action_space.sample(), "action_space"),
        (lambda self: setattr(self, "callback", lambda: None), "cannot be saved"),
        (count_globally, "COUNTER"),
        (count_in_a_default, "default argument"),
    ],
)
def test_outside_state_at_one_late_step_gets_a_note_that_names_it(late, named):
    report = certified(type("Late", (Corridor,), {"late": late}))
    (row,) = report.rows
    assert "certified_return" not in row and named in row["note"] and report.hidden_state and not report.falsified


class Shares(Corridor):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def step(self, action):
        self.log.append(action)
        return super().step(action)


def test_an_attribute_that_copies_of_the_task_share_is_outside_state():
    log = []
    assert "Shares.log" in certified(lambda: Shares(log), eps=0).hidden_state


class LuckyAtTheLeft(Walk):
    def step(self, action):
        if self.time == 5 and self.place == -7:  # only an attack that decides every action gets here
            random.random()
        return super().step(action)


def test_outside_state_that_one_job_meets_costs_every_seed_and_eps_its_certificate(suite, monkeypatch, no_plots):
    monkeypatch.setattr("robench.runner.certification.CERTIFIED_EPISODES", 2)
    agent = replace(walker(0), env_factory=lambda **_: LuckyAtTheLeft())
    alone = returns.certify(agent, THREAT, 0.01, range(12), ["ibp"], None, 1000)
    assert not alone.hidden_state and len([row["certified_return"] for row in alone.rows]) == 12
    results = robench.run(suite, agent=agent, attack="random", eps=[0.01, 100], episodes=12, jobs=1)
    assert results.certified_returns.certified_return.isna().all()
    assert results.certified_returns.note.str.contains("global random generator").all()
    assert results.certificates.certified_rate.notna().all()


def test_only_unchanged_library_tasks_are_trusted(monkeypatch):
    for name in ("CartPole-v1/plain", "PongNoFrameskip-v4/plain"):
        with zoo.load(zoo.locate(name)).make_env() as env:
            env.reset(seed=0)
            assert not has_own_code(env)
    env = gym.make("CartPole-v1")
    assert has_own_code(gym.wrappers.TransformReward(env, lambda reward: reward))
    monkeypatch.setattr(type(env.unwrapped), "step", lambda self, action: None)
    assert has_own_code(env)
