"""Training on the search's finds, and hardening an agent that was trained elsewhere."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO as TheirPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import robench
from robench import envs, zoo
from robench.envs.steppers import open_stepper
from robench.policies import ContinuousPolicy
from robench.specs.card import Card
from robench.specs.ppo import PPORecipe
from robench.specs.task import Task
from robench.training.ppo import PPO
from robench.training.ppo.sweep import SEGMENT, Sweep
from tests.support import SHARED, needs_shared
from tests.training.test_ppo import SETTINGS, trainer

HERE = "tests.training.test_rehearsal"
SMALL = {"every": 200, "width": 6, "depth": 80, "length": 10}
BRIEFLY = {"steps": 256, "batch_size": 64, "envs": 2, "epochs": 1, "minibatches": 2, "critic_warmup": 64}
BRIEFLY |= {"eval_episodes": 1, "card_episodes": 1, "robust.rehearsal": SMALL}


class Ledge(gym.Env):
    """The action moves a point, which falls off at ±1. Under actions within ±1 that takes at least 50 steps."""

    observation_space = gym.spaces.Box(-2, 2, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.01, 0.01)
        return np.float32([self.place]), {}

    def step(self, action):
        self.place += 0.0198 * float(action[0])
        return np.float32([self.place]), 1.0, abs(self.place) > 1, False, {}


class Leaky(Ledge):
    """Keeps some of its state where no snapshot looks."""

    snapshot_attributes = ()


def places(seed, actions):
    env = Ledge()
    return [env.reset(seed=seed)[0][0], *(env.step(action)[0][0] for action in actions)]


def test_a_sweep_finds_the_earliest_fall_and_its_routes_can_be_played_again():
    rng = np.random.default_rng(0)
    stepper = open_stepper(envs.TaskFactory(Task(env=f"{HERE}:Ledge")))
    sweep = Sweep(stepper, lambda _, memories, directions: (np.sign(directions), memories + 1), np.ones(1), rng)
    routes = sweep.run(7, 80, np.zeros((12, 1), np.float32), rng.standard_normal((12, 1), dtype=np.float32))
    assert routes[0].fell and len(routes[0].actions) == 51 and not all(route.fell for route in routes)
    for route in routes:
        beyond = np.abs(places(route.seed, route.actions)) > 1
        assert not beyond[:-1].any() and beyond[-1] == route.fell
        assert np.array_equal(route.actions[::SEGMENT], np.sign(route.directions))
        assert route.memories[:, 0].tolist() == list(range(0, len(route.actions), SEGMENT))


def on_the_ledge(gain, eps, **rehearsal):
    """A trainer whose agent steers to the middle by `gain`, and learns nothing."""
    robust = {"eps": {"end": eps}, "scale": [1], "rehearsal": SMALL | rehearsal}
    recipe = SETTINGS | {"env": f"{HERE}:Ledge", "envs": 4, "log_std": -9, "critic_warmup": 2500, "robust": robust}
    net = torch.nn.Sequential(torch.nn.Linear(1, 1))
    net[0].load_state_dict({"weight": torch.tensor([[-gain]]), "bias": torch.zeros(1)})
    policy = ContinuousPolicy(net, [1], -torch.ones(1), torch.ones(1), "clip")
    card = Card(name="steering", method="linear", task=Task(env=f"{HERE}:Ledge"))
    return PPO(PPORecipe.model_validate(recipe), torch.device("cpu"), zoo.Agent(card, policy, "steering"))


def test_rehearsals_replay_the_falls_which_drift_alone_would_hardly_meet():
    falls = {}
    for share in (0, 1):
        made = on_the_ledge(gain=1.0, eps=3, share=share, hold=1, length=80)
        batches = []
        made.agent.learn = lambda batch, rate, critic_only, batches=batches: batches.append(batch) or {}
        for _ in range(8):
            made.advance()
        falls[share] = sum(batch.terminated.sum() for batch in batches)
        assert max(np.abs(batch.shown - batch.states).max() for batch in batches) == pytest.approx(3)
    assert falls[0] == 0 and falls[1] >= 3


@pytest.mark.parametrize(("eps", "rises"), [(0.2, True), (5, False)])
def test_the_sweeps_eps_moves_towards_that_at_which_the_agent_just_falls(eps, rises):
    made = on_the_ledge(gain=1.0, eps=eps, width=12)
    made.advance()
    assert (made.metrics()["search_eps"] > eps) == rises


@pytest.mark.parametrize("lstm", [False, True])
def test_a_restored_rehearsal_goes_on_to_the_same_weights(lstm):
    settings = {"env": "Hopper-v5", "batch_size": 100, "envs": 2, "epochs": 1, "lstm": lstm, "memory_steps": 4}
    settings["robust"] = {"eps": {"end": 0.1}, "rehearsal": SMALL}
    whole = trainer(1, **settings)
    resumed = trainer(**settings)
    resumed.restore(copy.deepcopy(whole.state()))
    assert (resumed.rehearsal.playing >= 0).any()
    for _ in range(2):
        whole.advance()
        resumed.advance()
    np.testing.assert_equal(whole.state(), resumed.state())


def test_a_task_that_cannot_be_copied_is_refused():
    with pytest.raises(robench.InputError, match=r"must copy the task.*use robust\.drift"):
        trainer(env=f"{HERE}:Leaky", robust={"eps": {"end": 0.1}, "scale": [1], "rehearsal": {}})


def their_model(activation, normalised):
    env = make_vec_env("Hopper-v5", seed=0)
    env = VecNormalize(env, clip_obs=2) if normalised else env
    layers = {"net_arch": [8, 5], "activation_fn": activation}
    return TheirPPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, policy_kwargs=layers).learn(64)


def start_from(folder):
    """A trainer that has warmed up its critic, which must leave the policy as it was."""
    recipe = SETTINGS | {"env": "Hopper-v5", "batch_size": 64, "critic_warmup": 64}
    made = PPO(PPORecipe.model_validate(recipe), torch.device("cpu"), zoo.load(Path(folder)))
    critic = made.agent.critic.flat.vector.clone()
    made.advance()
    assert not torch.equal(critic, made.agent.critic.flat.vector)
    return made


@pytest.mark.parametrize(("activation", "normalised"), [(torch.nn.Tanh, False), (torch.nn.ReLU, True)])
def test_training_starts_from_the_very_policy_of_stable_baselines3(activation, normalised):
    model = their_model(activation, normalised)
    robench.import_agent(model, env="Hopper-v5", out="mine")
    made = start_from("mine")
    states = np.random.default_rng(0).normal(size=(50, 11)).astype(np.float32)
    theirs = model.predict(model.env.normalize_obs(states) if normalised else states, deterministic=True)[0]
    assert made.policy()(torch.from_numpy(states)).numpy() == pytest.approx(theirs, abs=1e-5)
    made.advance()
    assert made.policy()(torch.from_numpy(states)).numpy() != pytest.approx(theirs, abs=1e-3)


@needs_shared
def test_training_starts_from_the_very_policy_of_a_released_checkpoint():
    robench.import_agent(SHARED / "agents/wocar/wocar_hopper.model", env="Hopper-v5", out="mine")
    states = torch.randn(50, 11, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(start_from("mine").policy()(states), zoo.load(Path("mine")).policy(states))


def test_a_users_zip_is_hardened_and_then_gated(command):
    their_model(torch.nn.Tanh, normalised=False).save("model.zip")
    assert command("import", "model.zip", "--env", "Hopper-v5", "--out", "mine").code == 0
    card = robench.train("Hopper-v5/harden", out="hardened", changes=BRIEFLY | {"pretrained": "mine"})
    assert card.method == "rehearsal-sa-capped" and card.training.pretrained == "../mine"
    assert card.policy.layers[1:] == zoo.load(Path("mine")).card.policy.layers
    Path("brief.toml").write_text(
        'attacks = ["random"]\nbounds = ["ibp"]\neps_multiples = [0, 1]\ntasks = [{ env = "Hopper-v5" }]\n'
        "budgets.standard = { episodes = 3, certified_states = 4, more_attacks = [], search = { steps = 0 } }\n"
    )
    gate = ("check", "--agent", "hardened", "--suite", "brief.toml", "--jobs", "1", "--min-worst")
    assert [command(*gate, floor).code for floor in ("1", "2000")] == [0, 1]
