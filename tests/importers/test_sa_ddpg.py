import json
import pickle
from pathlib import Path

import pytest
import torch

import robench
from robench import zoo
from robench.attacks.sarsa.critics import values_at
from robench.nn.networks import mlp

CONFIG = {
    "env_id": "InvertedPendulum-v2",
    "test_config": {"attack_params": {"eps": 0.3, "sarsa_action_ratio": 0.9}},
    "data_config": {"method": "mean_std", "state_std": [1, 2, 3, 4], "action_std": [0.1]},
}
WORDS = ["import", "best.model", "--config", "config.json", "--out", "agent", "--env"]


@pytest.fixture
def released():
    torch.manual_seed(0)
    actor, critic, sarsa = mlp([4, 8, 6, 1]), mlp([5, 8, 1]), mlp([5, 7, 1])
    for name, values in (("best.model", critic), ("best.model_sarsa_0_0.1_10.0_10.0_0.3", sarsa)):
        torch.save(torch.nn.ModuleDict({"fc_action": actor, "fc_critic": values}).state_dict(), name)
    Path("config.json").write_text(json.dumps(CONFIG))
    return actor, critic, sarsa


def test_import_keeps_the_actor_both_critics_and_the_scales(released, command):
    assert command(*WORDS, "InvertedPendulum-v4").code == 0
    (actor, critic, sarsa), agent, inputs = released, zoo.load(Path("agent")), torch.randn(9, 5)
    states, actions = inputs[:, :4], inputs[:, 4:]
    torch.testing.assert_close(agent.policy(states), actor(states).tanh())  # not stretched to the task's ±3
    torch.testing.assert_close(agent.policy.critic(states, actions), critic(inputs)[:, 0])
    values, _ = values_at(agent.released_sarsa, torch.zeros(9, dtype=int).numpy(), states.numpy())(actions.numpy())
    torch.testing.assert_close(torch.from_numpy(values), sarsa(inputs))
    assert (agent.card.scale.state, agent.card.eps, agent.card.sarsa.action_ratio) == ((1, 2, 3, 4), 0.3, 0.9)
    board = robench.run(agent="agent", attack="sarsa_action", episodes=2, jobs=1).leaderboard
    assert board[board.attack == "sarsa_action"][["eps", "note"]].values.tolist() == [
        [eps, "with the agent's released critic"] for eps in (0.15, 0.3, 0.6)
    ]
    assert not Path("cache").exists() or not list(Path("cache").glob("critics-*"))


def test_the_wrong_task_a_lost_normaliser_and_foreign_weights_are_refused(released, refused):
    assert "config for InvertedPendulum-v2" in refused(*WORDS, "Hopper-v4")
    Path("best.stats").write_bytes(pickle.dumps({"mean": [0.0], "var": [1.0]}))
    assert "normaliser" in refused(*WORDS, "InvertedPendulum-v4")
    Path("best.stats").unlink()
    torch.save(mlp([4, 1]).state_dict(), "best.model")
    assert "neither" in refused(*WORDS, "InvertedPendulum-v4")
    assert not Path("agent").exists()
