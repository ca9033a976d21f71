"""What the learners of attacks store is what plays."""

import pytest
import torch

from robench.attacks.learned.stored_networks import load_network, store_network


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.Tanh])
def test_a_stored_network_equals_its_module_and_one_of_earlier_releases_has_relus(activation):
    module = torch.nn.Sequential(torch.nn.Linear(3, 8), activation(), torch.nn.Linear(8, 2))
    tensors = store_network("learned", module)
    assert (len(tensors) == 4) == (activation is torch.nn.ReLU)  # two weights and two biases, and no mark
    network = load_network("learned", tensors | {"mean": torch.zeros(3), "unit": torch.ones(3)})
    states = torch.randn(5, 3)
    assert network(states.numpy()) == pytest.approx(module(states).detach().numpy(), abs=1e-5)
