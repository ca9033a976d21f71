"""`make bench`: an attacked cell against the one-state-at-a-time way, and TRPO against sb3-contrib's."""

import warnings

import gymnasium as gym
import pytest
import torch
from sb3_contrib import TRPO as TheirTRPO
from stable_baselines3.common.env_util import make_vec_env

from robench import attacks, importers
from robench.attacks import Target
from robench.rollout import Episode, play
from robench.specs.suite import load_suite
from robench.specs.trpo import TRPORecipe
from robench.threats import Threat
from robench.training.trpo import TRPO
from tests.support import SHARED, needs_shared

EPS = 0.075


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def one_at_a_time(policy, scale, steps):
    env, radius = gym.make("Hopper-v4"), EPS * scale
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        state = torch.tensor(observation, dtype=torch.float32)[None]
        shown = state + radius / 10 * (2 * torch.rand_like(state) - 1)
        for _ in range(10):
            policy.critic(state, policy(shown.requires_grad_())).sum().backward()
            shown = (shown.detach() - radius / 10 * shown.grad.sign()).clamp(state - radius, state + radius)
        observation, _, *ends, _ = env.step(policy.act(shown[0].numpy()))
        observation = env.reset()[0] if any(ends) else observation


@needs_shared
@pytest.mark.parametrize("way", ["robench", "one at a time"])
def test_critic_cell(benchmark, way):
    benchmark.group = "each 1000 steps of the released vanilla Hopper under `critic`"
    release = SHARED / "agents/sa-ddpg"
    context = importers.Context("Hopper-v4", config=release / "config/Hopper_vanilla.json")
    agent = importers.open_agent(release / "models/vanilla-ddpg/ddpg_Hopper-v2/model_best.model", context)
    scale = torch.tensor(agent.card.scale.state)
    target = Target(
        agent, Threat(scale), torch.tensor(agent.card.scale.action), (EPS,), load_suite("mujoco-linf").budget("paper")
    )

    def cell():
        attack = attacks.Critic(target, {}), target.threat
        return sum(o.length for o in play(agent.policy, agent.make_env, [Episode(s, EPS) for s in range(50)], attack))

    if way == "robench":
        steps = benchmark.pedantic(cell, rounds=3)
    else:
        benchmark.pedantic(one_at_a_time, (agent.policy, scale, steps := 1500), rounds=3)
    timings = benchmark.stats.stats.data
    timings[:] = [1000 * seconds / steps for seconds in timings]
    assert steps > 1000


@pytest.mark.parametrize("trainer", ["robench", "robench with the published filter", "sb3-contrib"])
def test_trpo(benchmark, trainer):
    benchmark.group = "a TRPO batch of 5000 on Hopper: 10 envs, 64 units, 10 solver steps, 40 Adam updates of 125"
    if trainer == "sb3-contrib":
        theirs = TheirTRPO(
            "MlpPolicy", make_vec_env("Hopper-v5", 10, seed=0), n_steps=500, batch_size=125, n_critic_updates=1,
            cg_max_steps=10, gamma=0.995, gae_lambda=0.97, policy_kwargs={"net_arch": [64]}, device="cpu", seed=0,
        )  # fmt: skip
        benchmark.pedantic(lambda: theirs.learn(5000, reset_num_timesteps=False), rounds=5, warmup_rounds=1)
        steps = theirs.num_timesteps
    else:
        settings = {"value_solver": "adam", "value_steps": 40, "value_batch_size": 125, "learn_std": True}
        recipe = TRPORecipe(
            trainer="trpo", env="Hopper-v5", batch_size=5000, sever={} if "filter" in trainer else None, **settings
        )
        ours = TRPO(recipe, torch.device("cpu"), None)
        benchmark.pedantic(ours.advance, rounds=5, warmup_rounds=1)
        steps = ours.step
    assert steps == 6 * 5000
