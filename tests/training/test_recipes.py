"""The keys that the published settings need."""

import numpy as np
import pytest
import torch
from torch import nn

from robench import zoo
from robench.errors import InputError
from robench.specs.card import zoo_folders
from robench.specs.dqn import DQNRecipe
from robench.threats import Box
from robench.training.ddpg import DDPG
from robench.training.dqn import DQN, losses
from robench.training.registry import load_recipe
from tests.training.test_dqn import SETTINGS


def test_the_published_pendulum_acts_within_one():
    small = {"actor_hidden": [4], "critic_hidden": [4], "buffer_size": 1000}
    made = DDPG(load_recipe("InvertedPendulum-v5/paper-plain", small)[0], torch.device("cpu"), None)
    sent, step = [], made.collector.step
    made.collector.step = lambda actions: sent.append(actions) or step(actions)
    for _ in range(100):
        made.advance()
    assert 0.9 < np.abs(sent).max() <= 1 and (made.policy().low.item(), made.policy().high.item()) == (-1, 1)


@pytest.mark.parametrize(("game", "actions"), [("Pong", 4), ("Freeway", 3), ("BankHeist", 6), ("RoadRunner", 6)])
def test_the_published_atari_recipes_see_a_square_with_black_sides(game, actions):
    recipe, _ = load_recipe(f"{game}NoFrameskip-v4/paper-pgd", {"buffer_size": 1000, "hidden": [8]})
    made = DQN(recipe, torch.device("cpu"), None)
    (frame,) = made.collector.observations[0]
    assert made.actions == actions and recipe.atari.crop[1] - recipe.atari.crop[0] == 168
    assert frame.any() and not frame[:, [0, 1, -2, -1]].any()


@pytest.mark.parametrize(("reach", "end"), [(1, 0), (None, 1)])
def test_pgds_steps_add_up_to_their_reach(reach, end):
    net = nn.Linear(1, 2, bias=False)
    net.weight.data = torch.tensor([[0.0], [1.0]])
    box, chosen = Box.around(torch.zeros(1, 1), torch.ones(1)), torch.zeros(1, dtype=torch.long)
    found = losses.margin_attack(net, box, chosen, None, 5, -torch.ones(1, 1), reach)
    assert found.item() == pytest.approx(end, abs=1e-6)


def test_the_best_agent_is_chosen_from_keep_best_from_on():
    def first(**settings):
        return DQNRecipe.model_validate(SETTINGS | settings).selectable_from

    late_eps = {"robust": {"eps": {"end": 0.1, "steps": 3500}}}
    assert [first(), first(keep_best_from=3000), first(keep_best_from=3000, **late_eps)] == [0, 3000, 3500]
    assert first(keep_best_from=9000) == SETTINGS["steps"]


def test_an_action_limit_must_suit_the_pretrained_agent():
    recipe, _ = load_recipe("InvertedPendulum-v5/plain", {"action_limit": 1})
    with pytest.raises(InputError, match="another range"):
        DDPG(recipe, torch.device("cpu"), zoo.load(zoo_folders()["InvertedPendulum-v5/plain"]))
