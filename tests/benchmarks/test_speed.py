"""`make bench`. Each group times robench and the usual way in one run, on one thread: read their ratio."""

import copy
import statistics
import time

import pytest
import torch
from stable_baselines3 import DDPG as TheirDDPG
from stable_baselines3 import PPO as TheirPPO
from stable_baselines3.common.env_util import make_vec_env

from robench.nn.networks import mlp
from robench.specs.ddpg import DDPGRecipe
from robench.specs.ppo import PPORecipe
from robench.threats import Box
from robench.training.ddpg import DDPG, losses
from robench.training.ppo import PPO
from tests import lirpa

STEPS, WARMUP = 200, 300


@pytest.mark.parametrize("batch", [64, 256])
@pytest.mark.parametrize("trainer", ["robench", "stable-baselines3"])
def test_training(benchmark, trainer, batch):
    benchmark.group = f"{STEPS} steps of DDPG on Hopper, 400x300, batch {batch}, one update of each network a step"
    if trainer == "robench":
        recipe = DDPGRecipe(trainer="sa-ddpg", env="Hopper-v5", batch_size=batch, warmup_steps=WARMUP)
        ours = DDPG(recipe, torch.device("cpu"), None)
        torch.set_flush_denormal(True)  # as the training loop does
        benchmark.pedantic(lambda: [ours.advance() for _ in range(STEPS)], rounds=5, warmup_rounds=2)
        torch.set_flush_denormal(False)
        updates = ours.learner.updates
    else:
        theirs = TheirDDPG("MlpPolicy", "Hopper-v5", batch_size=batch, learning_starts=WARMUP, device="cpu", seed=0)
        benchmark.pedantic(lambda: theirs.learn(STEPS, reset_num_timesteps=False), rounds=5, warmup_rounds=2)
        updates = theirs._n_updates
    assert updates == pytest.approx(7 * STEPS - WARMUP, abs=1)


@pytest.mark.parametrize("beta", [0.5, 0])
@pytest.mark.parametrize("engine", ["robench", "auto_LiRPA"])
def test_convex_regulariser(benchmark, engine, beta):
    benchmark.group = f"actor_l2_reg forward and backward, 400x300, batch 64, beta {beta}"
    torch.manual_seed(0)
    actor, box = mlp([11, 400, 300, 3]), Box.around(torch.randn(64, 11), torch.full((11,), 0.01))
    expected = losses.actor_penalty(actor, box, ["actor_l2_reg"], losses.bounder(beta)).item()
    bounds, bounded = lirpa.bounder(copy.deepcopy(actor), box.centre)

    def theirs():
        interval = bounds(box.lower, box.upper, "IBP")
        if beta:
            backward = bounded.compute_bounds(IBP=False, method="backward")  # it reuses the intervals
            interval = [torch.lerp(one, other, beta) for one, other in zip(interval, backward, strict=True)]
        action = actor(box.centre).tanh()
        return torch.maximum(interval[1].tanh() - action, action - interval[0].tanh()).square().mean()

    def step():
        loss = (
            losses.actor_penalty(actor, box, ["actor_l2_reg"], losses.bounder(beta))
            if engine == "robench"
            else theirs()
        )
        loss.backward()
        return loss.item()

    assert benchmark(step) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("envs", [1, 8])
def test_ppo(envs, capsys):
    """Hopper, in batches of 2048 steps with 10 epochs of 32 minibatches. The two trainers take turns."""
    ours = PPO(PPORecipe(trainer="ppo", env="Hopper-v5", envs=envs), torch.device("cpu"), None)
    theirs = TheirPPO("MlpPolicy", make_vec_env("Hopper-v5", envs, seed=0), n_steps=2048 // envs, device="cpu", seed=0)
    ratios = []
    for _ in range(4):
        began = time.process_time()
        ours.advance()
        between = time.process_time()
        theirs.learn(2048, reset_num_timesteps=False)
        ratios.append((time.process_time() - between) / (between - began))
    ratio = statistics.median(ratios[1:])  # the first turn warms up
    with capsys.disabled():
        print(f"\nPPO with envs = {envs}: {ratio:.2f} times as fast as Stable-Baselines3", end=" ")
    assert ours.step == theirs.num_timesteps and (theirs.batch_size, theirs.n_epochs) == (2048 // 32, 10)
