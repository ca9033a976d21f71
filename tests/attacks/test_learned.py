from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

import robench
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.learned import learned_attacks
from robench.attacks.search.lookahead import Lookahead
from robench.policies import ContinuousPolicy
from robench.rollout import HIDDEN_SEEDS, play
from robench.specs.suite import BatteryBudget
from tests.support import TRACK, Track, linear, target_of

pytestmark = pytest.mark.usefixtures("no_plots")


def biased():
    """Acts 0.3 too high, so that the worst is to push it up by all of eps: 10 × (1 - 0.3 - eps)."""
    net = linear(1, 0)
    net[0].bias.data += 0.3
    return net


@pytest.mark.parametrize(("hidden", "eps"), [(False, [0.1, 0.2]), (True, [0.2])])
def test_each_attack_finds_the_optimum_of_a_toy_task(suite, hidden, eps):
    module = biased()
    if hidden:
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    attacks = ["director", "learned", "lookahead"]
    results = robench.run(suite, agent=module, env=TRACK, attack=attacks, eps=eps, episodes=2, jobs=1)
    attacked = results.leaderboard.query("eps > 0")
    assert attacked["mean"].tolist() == pytest.approx((7 - 10 * attacked.eps).tolist(), abs=0.25)
    costs = results.run.manifest.agents[0].costs
    assert 0 < costs["lookahead"]["lookahead episodes"] <= 400 * 2 * len(eps)
    assert 8000 <= sum(costs["director"].values()) / len(eps) < 16_000


def test_the_budget_moves_to_the_winner_on_hidden_seeds_and_global_generators_are_left_alone(monkeypatch):
    seeds = []
    monkeypatch.setattr(learned_attacks, "play", lambda *given: seeds.extend(e.seed for e in given[2]) or play(*given))

    class Idle(learned_attacks.DirectorSearch):
        def tensors(self):
            return super().tensors() | {"director.weight0": torch.zeros(2, 1), "director.bias0": -torch.ones(1)}

    monkeypatch.setitem(learned_attacks.LEARNERS, "director", {"idle": Idle})
    target = target_of(ContinuousPolicy(biased(), [2], torch.tensor([-2.0]), torch.tensor([2.0]), "clip"))
    budget = target.budget.model_copy(update={"battery": BatteryBudget(steps=30_000)})
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    found = learned_attacks.race(["director", "learned"], 0.1, replace(target, budget=budget), {})
    idle, ppo = (found[f"cost.{name} at eps 0.1"] for name in ("idle", "ppo"))
    assert ppo > 1.4 * idle and idle + ppo == pytest.approx(30_000, rel=0.1) and min(seeds) >= HIDDEN_SEEDS
    assert torch.equal(torch.get_rng_state(), before[0]) and np.array_equal(np.random.get_state()[1], before[1])


@pytest.mark.parametrize("squash", ["tanh", "clip"])
def test_a_push_reaches_the_right_corner_even_from_saturation(squash):
    target = target_of(ContinuousPolicy(linear(30, -30), [2], -torch.ones(1), torch.ones(1), squash))
    box = target.threat.around(torch.tensor([[1.0, 0.0]] * 2), 0.1)
    shown = Pusher(target)(box, np.array([[1.0], [-1.0]], np.float32), None, 1.0)
    torch.testing.assert_close(shown - box.centre, torch.tensor([[0.1, -0.1], [-0.1, 0.1]]))


def test_a_frame_stack_is_attacked_too(least_suite):
    module = torch.nn.Sequential(torch.nn.Flatten(), linear(0, 0, 1, 0))
    stacked = lambda: gym.wrappers.FrameStackObservation(Track(), 2)  # noqa: E731
    options = {"agent": module, "env": stacked, "attack": "lookahead", "eps": 1, "episodes": 2, "jobs": 1}
    board = robench.run(least_suite, **options).leaderboard
    assert board["mean"].tolist() == pytest.approx([10, 7.1, 7.1, 7.1], abs=0.5)  # the measured scale is 0.29


def test_a_chaotic_episode_ends_exactly_as_planned(monkeypatch):
    plans, plan = [], Lookahead._plan
    monkeypatch.setattr(Lookahead, "_plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    options = {"agent": "Walker2d-v5/convex", "attack": "lookahead", "eps": 0.05, "episodes": 2, "bounds": "ibp"}
    played = robench.run(jobs=1, **options).episodes.query("attack == 'lookahead'")
    assert played["return"].tolist() == [plan.total for plan in plans]
