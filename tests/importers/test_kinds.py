"""Recurrent, Dict and masked agents: equal to Stable-Baselines3's, and measured from end to end."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import robench
from robench import importers
from tests.importers.policies import DOORS, GOALS, WIDE, Doors, Goals, LstmInputs, Seeker, Wide, to_onnx
from tests.importers.test_exported import ROW, STATE
from tests.importers.test_sb3 import FLAT, SKEWED, Spaces

pytestmark = [pytest.mark.usefixtures("no_plots"), pytest.mark.filterwarnings("ignore")]
MIXED = gym.spaces.Dict(
    {
        "speed": gym.spaces.Box(-3, 3, (2, 2)),
        "gear": gym.spaces.Discrete(3),
        "lamps": gym.spaces.MultiBinary(2),
        "dials": gym.spaces.MultiDiscrete([2, 3]),
    }
)
CAMERA = gym.spaces.Dict({"image": gym.spaces.Box(0, 255, (36, 36, 3), np.uint8), "speed": FLAT})
SMALL = {"net_arch": [8]}
SUITE = """
attacks = ["random", "action", "search"]
discrete_attacks = ["pgd"]
eps_multiples = [0, 1]
bounds = ["crown"]
[budgets.standard]
episodes = 2
certified_states = 8
search = { steps = 150 }
"""


def shaken(model):
    for parameter in model.policy.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) / max(1, parameter[0].numel() / 16) ** 0.5
    model.save("model.zip")
    return model


@pytest.mark.parametrize(
    ("algorithm", "policy", "observations", "actions", "options"),
    [
        (RecurrentPPO, "MlpLstmPolicy", FLAT, SKEWED, {"lstm_hidden_size": 5, "n_lstm_layers": 2}),
        (
            RecurrentPPO,
            "MultiInputLstmPolicy",
            Goals.observation_space,
            gym.spaces.Discrete(3),
            {"lstm_hidden_size": 5},
        ),
        (PPO, "MultiInputPolicy", MIXED, SKEWED, SMALL),
        (PPO, "MultiInputPolicy", CAMERA, SKEWED, SMALL),
        (SAC, "MultiInputPolicy", MIXED, SKEWED, SMALL),
        (DQN, "MultiInputPolicy", MIXED, gym.spaces.Discrete(3), SMALL),
        (ARS, "LinearPolicy", FLAT, SKEWED, {}),
        (ARS, "MlpPolicy", FLAT, SKEWED, SMALL),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:16]),
)
def test_predict_equals_stable_baselines_over_100_steps(algorithm, policy, observations, actions, options):
    small = {SAC: {"buffer_size": 1}, DQN: {"buffer_size": 1}, ARS: {}}.get(algorithm, {"n_steps": 2})
    model = shaken(algorithm(policy, Spaces(observations, actions), seed=0, policy_kwargs=dict(options), **small))
    agent = importers.open_agent(
        "model.zip", importers.Context(lambda: Spaces(observations, actions), vecnormalize="none")
    )
    robench.zoo.save(agent, Path("agent"))
    ours, memory, theirs = robench.load_agent("agent"), None, None
    observations.seed(0)
    for _ in range(100):
        seen = observations.sample()
        expected, theirs = model.predict(seen, theirs, deterministic=True)
        action, memory = ours.predict(seen, memory)
        np.testing.assert_allclose(action, expected, atol=1e-4)


def test_statistics_for_some_keys_leave_the_others_alone():
    normaliser = VecNormalize(make_vec_env(Goals), norm_obs_keys=["position"], clip_obs=0.3)
    model = shaken(PPO("MultiInputPolicy", normaliser, n_steps=32, n_epochs=1, seed=0).learn(32))
    seen = {"position": np.float32([[0.4], [0]]), "goal": np.float32([[0.9], [-0.9]]), "mode": np.array([2, 0])}
    expected = model.predict(normaliser.normalize_obs(seen), deterministic=True)[0]
    np.testing.assert_allclose(robench.load_agent("model.zip", vecnormalize=normaliser).act(seen), expected, atol=1e-5)


def scaled_suite(state):
    Path("suite.toml").write_text(f'{SUITE}[[tasks]]\nenv = "{GOALS}"\neps = 0.1\nscale.state = {state}\n')
    return "suite.toml"


def test_each_key_has_its_own_scale_and_discrete_ones_pass_through():
    for state, lost in (("{ position = 2, goal = 0 }", 0.2), ("2", 0.4)):
        results = robench.run(scaled_suite(state), agent=Seeker(), env=GOALS, attack="action", jobs=1, out="run")
        assert results.leaderboard.query("attack == 'action'")["mean"].item() == pytest.approx(10 - 10 * lost, abs=0.05)
        assert results.certificates.l2.item() == pytest.approx(lost, abs=1e-5)
        assert results.run.manifest.agents[0].scale.state[1:4] == (0, 0, 0)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("{ position = 1 }", "'goal'"),
        ("{ position = 1, gaol = 0 }", "'gaol'"),
        ("{ goal = 1, position = 1, mode = 1 }", "discrete"),
    ],
)
def test_a_scale_that_misses_its_keys_is_refused(state, cause, refused):
    assert cause in refused(
        "run", "--suite", scaled_suite(state), "--agent", "tests.importers.policies:Seeker", "--env", GOALS
    )


def test_a_maskable_agent_needs_the_tasks_masks(refused):
    model = shaken(MaskablePPO("MlpPolicy", Doors(), seed=0))
    rng = np.random.default_rng(0)
    seen, masks = rng.normal(size=(100, 2)).astype(np.float32), np.arange(3) != rng.integers(3, size=(100, 1))
    expected = model.predict(seen, action_masks=masks, deterministic=True)[0]
    assert (robench.load_agent("model.zip").predict(seen, action_masks=masks)[0] == expected).all()
    assert "action_masks()" in refused("run", "--agent", "model.zip", "--env", f"{DOORS}WithoutMasks")


def zipped(algorithm, policy, env, **options):
    shaken(algorithm(policy, env(), seed=0, policy_kwargs=SMALL | options))
    return "model.zip"


@pytest.mark.parametrize(
    ("make", "env"),
    [
        (lambda: zipped(RecurrentPPO, "MlpLstmPolicy", Wide, lstm_hidden_size=8), WIDE),
        (lambda: zipped(PPO, "MultiInputPolicy", Goals), GOALS),
        (lambda: zipped(MaskablePPO, "MlpPolicy", Doors), DOORS),
        (lambda: to_onnx(torch.nn.Linear(2, 3, bias=False), ROW), DOORS),
        (lambda: to_onnx(LstmInputs(), ROW, STATE, STATE + 0, inputs=["x", "h", "c"], outputs=["y", "a", "b"]), WIDE),
    ],
    ids=["recurrent", "dict", "masked", "onnx", "onnx-lstm"],
)
def test_each_kind_is_searched_verified_and_gated(make, env, capsys):
    torch.manual_seed(0)
    Path("suite.toml").write_text(SUITE)
    results = robench.run("suite.toml", agent=(agent := make()), env=env, eps=3, jobs=1, out="run")
    means = results.leaderboard.set_index("attack")["mean"]
    assert means["search"] <= means["random"] and means["search"] < means["none"]
    assert "warning" not in capsys.readouterr().err
    assert robench.verify("run")
    assert robench.check("run", agent=agent, jobs=1, out="run-again")
