"""Checkpoints in the layout of the SA-PPO code, against that layout's arithmetic in NumPy and torch's own LSTM."""

import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import robench
from robench import zoo
from tests.support import ROOT

MEAN, STD, COUNT = np.linspace(-1, 1, 11), np.linspace(0.01, 2, 11), 101


class Pickled:
    def __init__(self, **state):
        vars(self).update(state)


class ZFilter(Pickled):
    pass


class HopperEnv(Pickled):
    pass


def layers(lstm=False):
    torch.manual_seed(0)
    found = {"affine_layers": nn.ModuleList([nn.Linear(11, 8), nn.Linear(8, 8)]), "final_mean": nn.Linear(8, 3)}
    recurrent = {"embedding_layer": nn.Linear(11, 8), "lstm": nn.LSTM(8, 8), "output_layer": nn.Linear(8, 3)}
    return nn.ModuleDict(found | (recurrent if lstm else {})).requires_grad_(False)


def save(path, actor, **changes):
    critic = nn.ModuleDict({"affine_layers": nn.ModuleList([nn.Linear(11, 8)]), "final": nn.Linear(8, 1)})
    critic.final.weight.data *= -1  # so that a low value also lowers this untrained agent's return
    statistics = Pickled(_M=MEAN, _S=STD**2 * (COUNT - 1), _n=COUNT)
    env = Pickled(state_filter=ZFilter(rs=statistics, center=True, scale=True, clip=10), env=HopperEnv(frame_skip=4))
    content = {"policy_model": actor.state_dict() | {"log_stdev": torch.zeros(3)}, "val_model": critic.state_dict()}
    torch.save(content | {"envs": [env]} | changes, path)
    return critic.requires_grad_(False)


def normalised(observations):
    return torch.from_numpy(((observations.numpy() - MEAN) / (STD + 1e-8)).clip(-10, 10)).float()


@pytest.mark.parametrize("lstm", [False, True])
def test_it_acts_as_the_layout_says(lstm):
    save("model-sappo-hopper.model", actor := layers(lstm))
    robench.import_agent("model-sappo-hopper.model", env="Hopper-v5", out="agent")
    agent, observations = zoo.load(Path("agent")), torch.randn(6, 11)
    if lstm:
        expected = actor.output_layer(actor.lstm(actor.embedding_layer(normalised(observations)))[0])
    else:
        first, second = actor.affine_layers
        expected = actor.final_mean(second(first(normalised(observations)).tanh()).tanh())
    memory = agent.policy.initial_state(1)
    for observation, wanted in zip(observations, expected, strict=True):
        outputs, memory = agent.policy.step(observation[None], memory)
        torch.testing.assert_close(agent.policy.action(outputs)[0], wanted.clamp(-1, 1), atol=1e-5, rtol=0)
    assert agent.card.method == "sa-ppo" + "-lstm" * lstm


@pytest.mark.usefixtures("no_plots")
def test_in_its_own_units_critic_lowers_its_value_function_within_its_normaliser():
    critic = save("ppo.model", layers())
    options = {"attack": "critic", "eps": 0.1, "episodes": 6, "units": "agent", "jobs": 1, "out": "run"}
    episodes = robench.run(agent="ppo.model", env="Hopper-v5", **options).episodes
    returns = episodes.pivot_table("return", "seed", "attack")
    seed = int((returns["critic"] - returns["none"]).idxmin())  # its witness is the attacked episode
    shown = torch.tensor(robench.witness("run", None, 0.1, seed=seed).shown[:1])
    true = torch.tensor(gym.make("Hopper-v5").reset(seed=seed)[0][None]).float()
    assert ((shown - true).abs() / torch.tensor(STD)).max() == pytest.approx(0.1, rel=0.02)
    values = [critic.final(critic.affine_layers[0](normalised(each)).tanh()).item() for each in (shown, true)]
    assert values[0] < values[1]


def test_a_file_without_its_normaliser_is_refused():
    save("ppo.model", layers(), envs=[])
    with pytest.raises(robench.InputError, match="statistics of its observations"):
        robench.import_agent("ppo.model", env="Hopper-v5", out="agent")


def test_the_script_measures_a_release_once_and_publishes_no_weights(monkeypatch):
    Path("clones/release").mkdir(parents=True)
    save("clones/release/hopper.model", layers())
    git = ["git", "-C", "clones/release", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Release"]):
        subprocess.run([*git, *words], check=True)
    Path("table.toml").write_text(
        'repositories.release = { owner = "lab", commit = "HEAD" }\n[agents.mine]\nrepository = "release"\n'
        'file = "{task}.model"\ntasks = []\npublished.Hopper = [3000, 2000]\n'
    )
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", ["released_ppo.py", "clones", "--jobs", "1"])
    main = runpy.run_path(ROOT / "scripts/released_ppo.py")["main"]
    run = robench.run
    monkeypatch.setattr(robench, "run", lambda *given, **named: run(*given, **named, attack="random", episodes=2))
    monkeypatch.setitem(main.__globals__, "TABLE", Path("table.toml"))
    main()
    board = Path("leaderboards/released-ppo")
    text = (board / "README.md").read_text(encoding="utf-8")
    assert "`mine` †" in text and "| 2000 |" in text  # an untrained agent is far below its published return
    assert pd.read_csv(board / "agents.csv").witnesses_verified.tolist() == [2, 2]
    assert {path.suffix for path in board.rglob("*.*")} == {".csv", ".json", ".md", ".png", ".tex"}
    monkeypatch.setattr(robench, "run", None)
    monkeypatch.setattr(sys, "argv", ["released_ppo.py", "clones", "--work", "elsewhere"])
    main()
    assert (board / "README.md").read_text(encoding="utf-8") == text
