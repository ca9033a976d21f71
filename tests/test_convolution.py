import pytest
import torch
from torch.nn import functional as F

from robench.nn.convolution import convolve, pull_back


@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (4, 4), (3, 2)])
def test_values_and_gradients_equal_torchs(kernel, stride):
    torch.manual_seed(0)
    x, weight, second = (
        torch.randn(shape).double().requires_grad_() for shape in [(3, 2, 16, 32), (4, 2, kernel, kernel), (5, 4, 2, 2)]
    )
    results = []
    for conv in (convolve, F.conv2d):
        middle = conv(x, weight, torch.ones(4).double(), (stride, stride), (0, 0))
        y = conv(middle.relu(), second, None, (2, 2), (0, 0))
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, weight, second], retain_graph=True)])
    torch.testing.assert_close(*results)
    a = torch.randn_like(middle)
    torch.testing.assert_close(
        pull_back(x.shape, weight, a, (stride, stride), (0, 0)), torch.autograd.grad(middle, x, a)[0]
    )
