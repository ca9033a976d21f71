import pytest
import torch

from robench.bounds.activations import Relu
from robench.bounds.cuts import SLOPE_WEIGHT, influence
from robench.bounds.engine import intervals
from robench.bounds.layers import Dense


def test_only_an_input_that_bends_a_relu_is_blamed_for_its_gap():
    """relu(2 x + 10) + relu(y) on [-1, 1]²: the first unit is linear there, and the second has a gap of 1/2 at zero."""
    layers = [Dense(torch.tensor([[2.0, 0], [0, 1]]), torch.tensor([10.0, 0])), Relu()]
    boxes = intervals(layers, -torch.ones(1, 2), torch.ones(1, 2))
    x, y = influence(layers, boxes, torch.ones(1, 1, 2))[0, 0].tolist()
    assert x == pytest.approx(SLOPE_WEIGHT * 2)
    assert y == pytest.approx(SLOPE_WEIGHT / 2 + 1 / 4)
