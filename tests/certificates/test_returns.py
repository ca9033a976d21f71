import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import robench
from robench import zoo
from robench.certificates import returns
from robench.errors import RunError
from robench.specs.suite import RewardFloor
from robench.threats import Threat
from tests.discrete import Walk, walker

THREAT, FLOOR, SEEDS = Threat(torch.ones(2)), RewardFloor(step=-1), range(3)


def brute_force(agent, eps, seed):
    """A linear policy's action is open where it beats the chosen one at some corner of the box."""
    corners, least = eps * torch.tensor(list(product([-1, 1], repeat=2))), np.inf
    for actions in product(range(3), repeat=Walk.STEPS):
        env = Walk(agent.card.task.args["masks"])
        observation, total = env.reset(seed=seed)[0], 0
        for action in actions:
            state = torch.from_numpy(observation)
            chosen = agent.policy(state).masked_fill(~torch.tensor(env.allowed), -torch.inf).argmax()
            scores = agent.policy(state + corners)
            if not (env.allowed[action] and (scores[:, action] >= scores[:, chosen]).any()):
                break
            observation, reward, *_ = env.step(action)
            total += reward
        else:
            least = min(least, total)
    return least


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


def test_a_floor_that_the_task_breaks_is_an_error():
    with pytest.raises(RunError, match="breaks its floor"):
        returns.certify(walker(0), THREAT, 5, [0], ["ibp"], RewardFloor(step=0.5), 1000)


@pytest.mark.parametrize("masks", [False, True])
def test_no_attack_gets_below_it_and_the_lookahead_gets_close(suite, masks):
    attacks = ["random", "critic", "action", "pgd", "margin", "director", "learned", "lookahead"]
    results = robench.run(suite, agent=walker(2, masks), attack=attacks, eps=1, jobs=1)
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
