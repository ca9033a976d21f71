"""The model-based director and the search of the first steps, on tasks whose worst case has a closed form."""

from dataclasses import replace
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
import torch

import robench
from robench.attacks import Director
from robench.attacks.learned.model_based import imagination, race, training
from robench.attacks.learned.model_based.dynamics import Dynamics, Steps, Units
from robench.attacks.learned.model_based.steering import Steering
from robench.attacks.learned.model_based.victim import Victim
from robench.attacks.search.edges import edges_between
from robench.nn.recurrent import Recurrent
from robench.nn.stacks import Stack
from robench.policies import ContinuousPolicy
from robench.rollout import Episode, play
from robench.threats import Threat
from tests.support import linear, target_of

LENGTH = 100
CRUISE = "tests.attacks.test_model_based:cruise"
SPRING = "tests.attacks.test_model_based:spring"


class Cruise(gym.Env):
    """The speed follows the action, and is the reward. The second input is a distraction."""

    observation_space = gym.spaces.Box(-9, 9, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([1, self.np_random.uniform(-1, 1)], np.float32)
        return self.state, {}

    def step(self, action):
        self.state = np.array([(self.state[0] + action[0]) / 2, -self.state[1]], np.float32)
        return self.state, float(self.state[0]), False, False, {}


class Spring(Cruise):
    """Under an agent that acts its position, only pushes in time with the swing reach the end. Each step pays 1."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.01, 0.01, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        speed = self.state[1] + action[0] - 2 * self.state[0]
        self.state = np.array([self.state[0] + speed, speed], np.float32)
        return self.state, 1.0, bool(self.state[0] > 0.9), False, {}


def cruise():
    return gym.wrappers.TimeLimit(Cruise(), LENGTH)


def spring():
    return gym.wrappers.TimeLimit(Spring(), LENGTH)


class Lagging(Recurrent):
    """Acts 1 plus the mean of the second input, now and one step ago. The true ones cancel."""

    def initial_memory(self):
        return torch.zeros(1)

    def step(self, inputs, memory):
        return 1 + (inputs[:, 1:] + memory) / 2, inputs[:, 1:]


class Rounding(torch.nn.Module):
    def forward(self, inputs):
        return 1 + (200 * inputs[:, 1:].detach()).round() / 200


def policy_of(net):
    return ContinuousPolicy(net, [2], torch.tensor([-2.0]), torch.tensor([2.0]), "clip")


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(race, "LONG", LENGTH - 1)
    monkeypatch.setattr(race, "RECIPES", race.RECIPES[:3])
    monkeypatch.setattr(training, "BATCH", 64)
    monkeypatch.setattr(training, "STARTS", 16)
    monkeypatch.setattr(training, "FITS", 30)
    monkeypatch.setattr(training, "UPDATES", 8)
    monkeypatch.setattr(training, "STAND_IN_FITS", 20)
    monkeypatch.setattr(imagination, "HORIZON", 4)


def test_a_stack_has_the_gradients_of_autograd():
    rng = np.random.default_rng(0)
    stack = Stack.random(2, [3, 5, 4, 2], rng)
    x, at_outputs = (rng.standard_normal((2, 7, size), dtype=np.float32) for size in (3, 2))
    outputs, trace = stack.forward(x)
    at_inputs = stack.backward(trace, at_outputs, learn=True)
    leaves = [torch.tensor(part, requires_grad=True) for part in (x, *(p for layer in stack.layers for p in layer))]
    y = leaves[0] @ leaves[1] + leaves[2]
    for weight, bias in zip(leaves[3::2], leaves[4::2], strict=True):
        y = torch.nn.functional.silu(y) @ weight + bias
    expected = torch.autograd.grad(y, leaves, torch.from_numpy(at_outputs))
    np.testing.assert_allclose(outputs, y.detach(), atol=1e-5)
    np.testing.assert_allclose(at_inputs, expected[0], atol=1e-5)
    np.testing.assert_allclose(stack.gradient, torch.cat([part.flatten(1) for part in expected[1:]], 1), atol=1e-5)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_gradient_of_an_imagined_return_matches_its_differences(monkeypatch, norm):
    """The agent is linear and the model has no noise, so the gradient leaves nothing out."""

    class Mixing(Lagging):
        def step(self, inputs, memory):
            return 0.1 * inputs[:, :1] - 0.2 * inputs[:, 1:] + 0.2 * memory, (memory + inputs[:, :1]) / 2

    monkeypatch.setattr(imagination, "SHRINKING", 0)
    monkeypatch.setattr("robench.attacks.learned.model_based.steering.FLOOR", 0.01)  # rounds a corner at zero
    rng = np.random.default_rng(0)
    target = replace(target_of(policy_of(Mixing()), CRUISE), threat=Threat(torch.tensor([1.0, 2.0]), norm=norm))
    states, memory, actions, changes = (rng.standard_normal((16, size), dtype=np.float32) for size in (2, 1, 1, 2))
    steps = Steps(states, memory, actions, states[:, 0], states + changes / 2, states[:, 0] > 1)
    steering = Steering(target, Victim(target))
    units = Units.of(steps, steering.scale)
    dynamics = Dynamics(units, steps, rng)
    dynamics.examples(steps)
    dynamics.network.vector *= 2
    dreaming = imagination.Imagination(steering, units, dynamics, [0.0, 1.0], 1, 1.0, rng)
    dreaming._noise[:] = 0
    dreaming.values.vector *= 3
    weights = dreaming.directors.vector
    weights *= 2

    def returns():
        return dreaming.add_gradients(states, memory, np.full((16, 1), 0.5, np.float32))

    returns()
    lengths = np.linalg.norm(dreaming.directors.gradient, axis=1)
    step = 0.003 * dreaming.directors.gradient / lengths[:, None]
    weights += step
    above = returns()
    weights -= 2 * step
    assert (above - returns()) / 0.006 == pytest.approx(lengths, rel=0.03)


@pytest.mark.parametrize(("net", "hidden"), [(Lagging(), False), (Rounding(), True)])
def test_a_director_slows_an_agent_as_far_as_it_can_be(brief, net, hidden):
    """Lowering the second input by eps at every step lowers the speed from 1 to 1 - eps."""
    target = replace(target_of(policy_of(net), CRUISE, eps=(0.3,)), hidden_gradients=hidden)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    prepared = race.race("director", 5 * training.ROUND_STEPS, 0.3, target, {})
    assert torch.equal(torch.get_rng_state(), before[0]) and np.array_equal(np.random.get_state()[1], before[1])
    attack = Director(target, prepared), target.threat
    outcomes = play(target.policy, cruise, [Episode(seed, 0.3) for seed in range(3)], attack)
    assert fmean(outcome.total_reward for outcome in outcomes) == pytest.approx(0.7 * LENGTH, abs=3)


def test_the_search_prepares_a_director_of_its_own_and_finds_the_early_end(brief, no_plots, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text(
        f'attacks = ["action"]\nbounds = ["ibp"]\ntasks = [{{ env = "{SPRING}", eps = 0.1, scale.state = [1, 1] }}]\n'
        "eps_multiples = [1]\n[budgets.standard]\nepisodes = 2\ncertified_states = 4\nbattery.steps = 1000\n"
    )
    results = robench.run(suite, agent=linear(1, 0), env=SPRING, jobs=1, out=tmp_path / "run")
    board = results.leaderboard.set_index("attack")
    assert board["mean"]["none"] == LENGTH and board["mean"]["combined"] <= 30
    assert "model-based director at eps 0.1" in results.run.manifest.agents[0].costs["search"]
    assert robench.verify(tmp_path / "run", agent=linear(1, 0), env=SPRING)
    best, second, gap = board.loc["combined", ["best_method", "second_method", "method_gap"]]
    assert (best, second) == ("search", "gradients") and gap == board["mean"]["action"] - board["mean"]["search"]


def test_the_breaking_eps_of_an_agent_that_slows_down_is_where_it_loses_half_of_its_speed(brief, no_plots, tmp_path):
    """The speed is 1 - eps at worst. Five seeds are more than one of the search's beams takes at an added eps."""
    suite = tmp_path / "suite.toml"
    suite.write_text(f"""
        attacks = ["director"]
        bounds = ["ibp"]
        breaking = true
        eps_multiples = [1]
        tasks = [{{ env = "{CRUISE}", eps = 0.9, span = [0, {LENGTH}], scale.state = [1, 1] }}]
        budgets.standard = {{ episodes = 5, certified_states = 4, battery.steps = 1000, search.steps = 300 }}
    """)
    agent = torch.nn.Linear(2, 1)
    agent.load_state_dict({"weight": torch.tensor([[0.0, 1.0]]), "bias": torch.ones(1)})
    (row,) = robench.run(suite, agent=agent, env=CRUISE, jobs=1, out=tmp_path / "run").breaking.itertuples()
    assert row.held < 0.5 < row.broken <= 1.5 * row.held


@pytest.mark.parametrize(
    ("agent", "slows"),
    [("Ant-v5/plain", True), ("Hopper-v5/plain", False), ("Walker2d-v5/plain", False), ("Reacher-v5/plain", False)],
)
def test_only_a_long_task_that_goes_on_with_idle_motors_gets_model_based_directors(agent, slows):
    assert race.slows_down(target_of(robench.load_agent(agent), agent.partition("/")[0])) == slows


def test_edges_are_the_limits_that_explain_the_ends():
    states = np.random.default_rng(0).standard_normal((4000, 3))
    ended = (states[:, 0] > 1.5) | (states[:, 2] < -1)
    edges = edges_between(states[~ended], states[ended])
    assert np.sign(edges.weight).T.tolist() == [[0, 0, -1], [1, 0, 0]]
    assert edges.nearness(np.array([1.5, 0, -1])) == pytest.approx([0, 0], abs=0.02)
