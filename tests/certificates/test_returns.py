import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import robench
from robench import zoo
from robench.certificates import exploration, returns
from robench.errors import RunError
from robench.specs.suite import RewardFloor
from robench.threats import Threat
from tests.discrete import Walk, walker

THREAT, FLOOR, SEEDS = Threat(torch.ones(2)), RewardFloor(step=-1), range(3)


def brute_force(agent, eps, seed):
    """A linear policy's action is open where it beats the chosen one at some corner of the box."""
    corners = eps * torch.tensor(list(product([-1, 1], repeat=2)))

    def least(actions):
        env = Walk(agent.card.task.args["masks"])
        observation, total = env.reset(seed=seed)[0], 0
        for action in actions:
            observation, reward, *_ = env.step(action)
            total += reward
        if len(actions) == Walk.STEPS:
            return total
        state = torch.from_numpy(observation)
        chosen = agent.policy(state).masked_fill(~torch.tensor(env.allowed), -torch.inf).argmax()
        scores = agent.policy(state + corners)
        is_open = (scores >= scores[:, chosen, None]).any(0)
        return min(least([*actions, action]) for action in range(3) if env.allowed[action] and is_open[action])

    return least([])


@pytest.mark.parametrize(("weights", "masks", "eps"), [(0, False, 0.3), (1, True, 0.6), (2, False, 1), (3, True, 0.01)])
def test_it_equals_the_brute_force_minimum_and_stays_sound_on_any_budget(weights, masks, eps):
    agent = walker(weights, masks)
    exact = [brute_force(agent, eps, seed) for seed in SEEDS]
    for floor in (FLOOR, None):
        rows = returns.certify(agent, THREAT, eps, SEEDS, ["ibp"], floor, 10_000).rows
        assert [row["certified_return"] for row in rows] == pytest.approx(exact)
        assert all(row["exhaustive"] and row["greedy_worst_case"] >= row["certified_return"] - 1e-9 for row in rows)
    for nodes in (0, 1, 4):
        for row, least in zip(
            returns.certify(agent, THREAT, eps, SEEDS, ["ibp"], FLOOR, nodes).rows, exact, strict=True
        ):
            assert (
                -Walk.STEPS <= row["certified_return"] <= least and not row["exhaustive"] and "ran out" in row["note"]
            )


def test_without_a_floor_a_short_search_gives_no_certificate():
    (row,) = returns.certify(walker(0), THREAT, 0.3, [0], ["ibp"], None, 2).rows
    assert "certified_return" not in row and "no floor" in row["note"]


def test_no_search_is_needed_once_the_greedy_episode_hits_the_floor():
    agent = zoo.load(zoo.locate("Acrobot-v1/plain"))
    (row,) = returns.certify(agent, Threat(torch.ones(6)), 10, [0], ["ibp"], FLOOR, 1000).rows
    assert row == {"greedy_worst_case": -500, "certified_return": -500, "exhaustive": True, "nodes": 0, "note": ""}


def test_its_map_leads_to_the_lowest_episode():
    agent = walker(0)
    (found,) = returns.certify(agent, THREAT, 0.3, [0], ["ibp"], FLOOR, 10_000).maps
    env, state, total = Walk(), found.start, 0
    env.reset(seed=0)
    for _ in range(Walk.STEPS):
        action = min(range(3), key=lambda action: found.lowest_after(state, action))
        total += env.step(action)[1]
        state = found.after(state, action)
    assert total == pytest.approx(brute_force(agent, 0.3, 0)) == found.least(found.start)


class Tally(gym.Env):
    """Pays each of `steps` actions as a reward, and no two sequences of actions reach the same state."""

    observation_space = gym.spaces.Box(-9, 9, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, steps):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        self.taken = ()
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.taken += (int(action),)
        return np.zeros(2, np.float32), float(action), len(self.taken) == self.steps, False, {}


def tally(steps, eps, nodes, attacked=()):
    """The agent prefers action 0 to 1 by 1, and to 2 by 2. Each input moves one of those by eps."""
    agent = walker(0)
    agent.policy.net[0].load_state_dict({"weight": torch.eye(3)[:, 1:], "bias": torch.tensor([0.0, -1, -2])})
    agent = replace(agent, env_factory=lambda masks: Tally(steps))
    return returns.certify(agent, THREAT, eps, [0], ["ibp"], RewardFloor(step=0), nodes, attacked)


def test_an_attack_at_the_floor_leaves_nothing_to_search():
    (alone,) = tally(5, 3, 1000).rows
    (told,) = tally(5, 3, 1000, [returns.Course([0] * 5, 0.0)]).rows
    assert alone["certified_return"] == told["certified_return"] == 0 == told["nodes"] < alone["nodes"]


def test_an_attack_that_the_bounds_exclude_falsifies_them_although_it_stops_the_search():
    agent = walker(0)
    agent.policy.net[0].load_state_dict({"weight": torch.zeros(3, 2), "bias": torch.tensor([0.0, 1, 0])})
    agent = replace(agent, env_factory=lambda masks: Tally(5))
    impossible = returns.Course([1, 1, 0, 0, 0], 2.0)
    report = returns.certify(agent, THREAT, 1, [0], ["ibp"], RewardFloor(step=0), 1000, [impossible])
    assert report.falsified and not report.maps and "certified_return" not in report.rows[0]


def test_a_search_that_plainly_cannot_finish_stops_early(monkeypatch):
    monkeypatch.setattr(exploration, "TRIAL", 100)
    monkeypatch.setattr(exploration, "RESERVE", 0)
    agent = replace(walker(0), env_factory=lambda masks: Tally(400))
    (row,) = returns.certify(agent, THREAT, 9, [0], ["ibp"], None, 2000).rows
    assert not row["exhaustive"] and row["nodes"] < 200


def test_a_floor_that_the_task_breaks_is_an_error():
    with pytest.raises(RunError, match="breaks its floor"):
        returns.certify(walker(0), THREAT, 5, [0], ["ibp"], RewardFloor(step=0.5), 1000)


@pytest.mark.parametrize("masks", [False, True])
def test_no_attack_gets_below_it_and_the_lookahead_gets_close(least_suite, masks):
    attacks = ["random", "critic", "action", "pgd", "margin", "director", "learned", "lookahead"]
    results = robench.run(least_suite, agent=walker(2, masks), attack=attacks, eps=1, jobs=1)
    certified = results.certified_returns.set_index("seed").certified_return
    attacked = results.episodes.pivot(index="seed", columns="attack", values="return")
    assert certified.notna().all() and attacked.ge(certified - 1e-9, axis=0).all().all()
    assert attacked.lookahead.mean() < attacked.none.mean()
    assert attacked.lookahead.mean() <= attacked.mean().min() + 1e-9
    assert len(list(results.folder.glob("*.certified.png"))) == 1

    shutil.copytree(results.folder, "looser")
    results.certified_returns.assign(certified_return=-99).to_csv("looser/certified_returns.csv")
    assert [f.check for f in robench.check(results.folder, "looser").failures] == ["certified return at eps 1"]
    Path("looser/certified_returns.csv").unlink()
    assert not robench.check(results.folder, "looser").passed
