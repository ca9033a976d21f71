"""The one search under threats that it was not written for, and on tasks that could mislead it."""

from collections import deque
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import robench
from robench.attacks.search.attack import find_worst
from robench.attacks.search.fault_aim import FaultAim
from robench.attacks.search.problem import Problem
from robench.envs.gym_stepper import GymStepper
from robench.errors import InputError, UnstableError
from robench.policies import ContinuousPolicy
from robench.rollout import Episode, record
from robench.threats.faults import Chosen, Faults, Installed, Reach, Robot
from robench.threats.faults.chosen import ActionAttack
from tests.attacks import toys
from tests.support import linear, target_of

pytestmark = pytest.mark.usefixtures("no_plots")
SLOPE = "tests.attacks.toys:Slope"


class Creeping(Chosen):
    """A motor error that changes by at most `rate` a step. It keeps its memory in place, which forks must not share."""

    reaches = Reach.MOTORS
    levels = (0.5,)
    rate = 0.01

    def begin(self):
        self.history = deque([np.zeros(1, np.float32)], maxlen=1)

    def within_budget(self, move):
        last = self.history[-1]
        self.history.append(super().within_budget(move).clip(last - self.rate, last + self.rate))
        return self.history[-1]


def test_a_steered_fault_of_ones_own_is_searched_to_its_optimum_and_verified():
    Path("own.toml").write_text(f"""
        kind = "faults"
        tasks = [{{ env = "{SLOPE}", eps = 1, scale.state = 1 }}]
        faults.creeping.fault = "{__name__}:Creeping"
        [budgets.standard]
        sarsa = {{ steps = 200, updates = 10, boxes = [0.1], weights = [1], action_ratios = [0.5], trials = 1 }}
        search = {{ steps = 600 }}
    """)
    results = robench.run("own.toml", agent=toys.coin_policy(), env=SLOPE, episodes=1, jobs=1, out="run")
    errors = np.minimum(0.01 * np.arange(1, toys.Slope.STEPS + 1), 0.5)
    assert results.episodes["return"].tolist() == pytest.approx([toys.Slope.STEPS, (1 - errors).sum()])
    assert robench.verify("run", agent=toys.coin_policy())


def test_a_steered_fault_must_say_what_it_reaches():
    with pytest.raises(InputError, match="reaches = "):
        type("Vague", (Chosen,), {})


def target_on(env, gain=1.0, steps=500):
    target = target_of(ContinuousPolicy(linear(gain), [1], -torch.ones(1), torch.ones(1), "clip"), env)
    budget = target.budget.model_copy(update={"search": target.budget.search.model_copy(update={"steps": steps})})
    return replace(target, budget=budget, shipped_eps=(0.1,))


def motor_errors(level):
    one = np.ones(1, np.float32)
    robot = Robot(one > 0, one, one > 0, one, -one, one, 0, None, np.zeros((0, 0)), None)
    return Faults((Installed(ActionAttack, robot, 1.0, {}),), level)


def searched(target, under_faults, level, rivals=()):
    seeds = range(2)
    clean, _ = record(target.policy, target.agent.make_env, target.threat, None, list(map(Episode, seeds)))
    threat, known = (motor_errors(level), ()) if under_faults else (target.threat, clean)
    return find_worst(target, Problem(threat, level, seeds, known, clean, {}, True, rivals))


class OneMotor(Chosen):
    """An error on one motor at a time: the one of which most is asked."""

    reaches = Reach.MOTORS

    def within_budget(self, move):
        return super().within_budget(move) * (np.arange(len(move)) == np.abs(move).argmax())


class ThreeMotors(toys.Slope):
    action_space = gym.spaces.Box(-1, 1, (3,))


def test_a_budget_that_motors_share_is_shown_which_the_search_wants_most():
    network = torch.nn.Sequential(torch.nn.Linear(1, 3))
    policy = ContinuousPolicy(network, [1], -torch.ones(3), torch.ones(3), "clip")
    target = replace(target_of(policy, f"{__name__}:ThreeMotors"), shipped_eps=(0.1,))
    one = np.ones(3, np.float32)
    robot = Robot(one[:1] > 0, one[:1], one > 0, one, -one, one, 0, None, np.zeros((0, 0)), None)
    threat = Faults((Installed(OneMotor, robot, 1.0, {}),), 0.5)
    problem = Problem(threat, 0.5, range(1), (), (), {}, True, ())
    aim = FaultAim(target, problem, np.zeros((4, 1), np.float32), np.random.default_rng(0))
    moves = aim.moves(SimpleNamespace(rows=range(2)), np.float32([[0.3, 0.2, -0.9], [-0.1, 0.5, 0.4]]))
    (fault,) = threat.stack(0).chosen
    errors = np.array([fault.within_budget(move) for move in moves])
    assert errors == pytest.approx(np.array([[0, 0, -0.5], [0, 0.5, 0]]))


class Goal(toys.Slope):
    """Ten steps, which succeed unless the last action is above 0."""

    STEPS = 10

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"is_success": action[0] <= 0}


@pytest.mark.parametrize("under_faults", [False, True])
def test_a_find_says_how_its_episode_ended(under_faults):
    for track in searched(target_on(f"{__name__}:Goal"), under_faults, 0.5).tracks:
        assert track.outcome == (5, 10, True, False)


@pytest.mark.parametrize("under_faults", [False, True])
def test_an_unstable_simulation_is_never_a_find(under_faults, monkeypatch):
    """An episode that is cut short would have the lowest return."""
    step = GymStepper.step

    def diverge_where(condition):
        def diverging(stepper, rows, actions):
            after = step(stepper, rows, actions)
            unstable = condition(np.array([stepper.envs[row].unwrapped.time for row in rows]), actions[:, 0])
            return after._replace(unstable=unstable, terminated=after.terminated | unstable)

        monkeypatch.setattr(GymStepper, "step", diverging)

    target = target_on(f"{__name__}:Goal")
    diverge_where(lambda times, actions: (times == 3) & (actions < -0.4))
    assert [track.outcome[:2] for track in searched(target, under_faults, 0.5).tracks] == [(5, 10)] * 2
    diverge_where(lambda times, actions: actions != 0)
    with pytest.raises(UnstableError, match="most of the search's episodes"):
        searched(target, under_faults, 0.5)


def test_an_agent_is_led_into_a_rivals_worst_episodes_under_a_fault():
    ledge = "tests.attacks.toys:Ledge"
    rivals = searched(target_on(ledge, -0.1), True, 0.13).tracks
    found = searched(target_on(ledge, -0.095), True, 0.13, rivals).tracks
    assert all(own.total <= rival.total + 3 < 30 for own, rival in zip(found, rivals, strict=True))


def test_lookahead_does_not_see_future_draws():
    """Seeing the coin would lose 20 in each episode. Without that, a return has mean 0 and sd 4.5 at most."""
    env = "tests.attacks.toys:Coin"
    Path("coin.toml").write_text(f"""
        attacks = ["lookahead"]
        bounds = ["ibp"]
        tasks = [{{ env = "{env}", eps = 1, scale = {{ state = [1], action = [1] }} }}]
        [budgets.standard]
        certified_states = 4
        battery = {{ steps = 1000, lookahead_steps = 400 }}
        search.steps = 0
    """)
    episodes = robench.run("coin.toml", agent=toys.coin_policy(), env=env, eps=1, episodes=8, jobs=1).episodes
    assert episodes.query("attack == 'lookahead'")["return"].mean() > -5
