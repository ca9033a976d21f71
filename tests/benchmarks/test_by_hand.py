"""`make bench`: each hand-written backpropagation against autograd, in CPU time, at the sizes that robench runs it at.

Each case first checks that both ways give the same numbers.
"""

import copy
import statistics
import time
from functools import partial

import pytest
import torch
from torch import nn

from robench.attacks.gradient.pullbacks import of_module
from robench.bounds import engine, to_layers
from robench.learning.distributions import Gaussian
from robench.nn.convolution import convolve
from robench.nn.flat import FlatAdam, FlatGroup
from robench.nn.natural import TanhNetwork
from robench.nn.networks import mlp
from robench.nn.pullbacks import through_autograd

TURNS = 15  # the two ways take turns, so that the machine's load affects both alike


def pullbacks(sizes, batch):
    net, x, gradient = mlp(sizes).requires_grad_(False), torch.randn(batch, sizes[0]), torch.randn(batch, sizes[-1])

    def input_gradient(function):
        return torch.from_numpy(function(x.numpy())[1](gradient.numpy()))

    return partial(input_gradient, of_module(net)), partial(input_gradient, through_autograd(net))


def flat(sizes, batch):
    """One step of Adam on a squared error. Autograd gets torch's fastest Adam."""
    net, x, goals = mlp(sizes), torch.randn(batch, sizes[0]), torch.randn(batch, sizes[-1])
    group = FlatGroup([copy.deepcopy(net)], torch.device("cpu"))
    (network,), ours, theirs = group.networks, FlatAdam(group), torch.optim.Adam(net.parameters(), 1e-6, fused=True)

    def by_hand():
        trace = network.forward(x)
        network.backward(trace, (trace[-1] - goals) * (2 / goals.numel()))
        ours.step(1e-6)
        return network.module[0].weight.grad

    def autograd():
        theirs.zero_grad()
        nn.functional.mse_loss(net(x), goals).backward()
        theirs.step()
        return net[0].weight.grad

    return by_hand, autograd


def natural(sizes, batch):
    """One product with the Fisher matrix. Autograd builds the KL's gradient once, and differentiates that."""
    network, gaussian, x = TanhNetwork(sizes), Gaussian(0.0), torch.randn(batch, sizes[0])
    vector = network.fresh(torch.Generator())
    trace, direction, weights = network.forward(vector, x), torch.randn_like(vector), vector.clone().requires_grad_()
    kl = gaussian.kl(trace[-1], network.forward(weights, x)[-1]).mean()
    (gradient,) = torch.autograd.grad(kl, weights, create_graph=True)

    def by_hand():
        return network.pull(vector, trace, gaussian.fisher(trace[-1], network.push(vector, trace, direction)) / batch)

    return by_hand, lambda: torch.autograd.grad(gradient, weights, direction, retain_graph=True)[0]


def crown_ibp(sizes, batch, beta):
    """The gradient of the distance to the further bound, against the general bound engine."""
    net, x = mlp(sizes), torch.randn(batch, sizes[0])
    clean = net(x).detach()

    def general(layers, lower, upper, beta):
        boxes = engine.intervals(layers, lower, upper)
        if beta == 0:
            return boxes[-1]
        return [torch.lerp(*pair, beta) for pair in zip(boxes[-1], engine.backward_bounds(layers, boxes), strict=True)]

    def gradient(bounds):
        low, high = bounds(to_layers(net), x - 0.01, x + 0.01, beta)
        return torch.autograd.grad(torch.maximum(high - clean, clean - low).square().mean(), list(net.parameters()))[0]

    return partial(gradient, engine.mixed_bounds), partial(gradient, general)


def convolution(image, channels, kernel, batch):
    """The gradient at the image, as PGD needs it."""
    x, weight = torch.randn(batch, *image, requires_grad=True), torch.randn(channels, image[0], kernel, kernel)

    def gradient(convolved):
        return torch.autograd.grad(convolved(x, weight, None, (kernel, kernel), (0, 0)).square().mean(), x)[0]

    return partial(gradient, convolve), partial(gradient, nn.functional.conv2d)


CASES = {
    "pullbacks, 64x64, batch 10": partial(pullbacks, [11, 64, 64, 3], 10),
    "pullbacks, 400x300, batch 10": partial(pullbacks, [11, 400, 300, 3], 10),
    "flat, 64x64, batch 256": partial(flat, [14, 64, 64, 1], 256),
    "flat, 400x300, batch 64": partial(flat, [14, 400, 300, 1], 64),
    "natural, 64 units, batch 5000": partial(natural, [11, 64, 3], 5000),
    "crown_ibp, Hopper, 64x64, batch 64": partial(crown_ibp, [11, 64, 64, 3], 64, 0.5),
    "crown_ibp, Walker2d, 64x64, batch 64": partial(crown_ibp, [17, 64, 64, 6], 64, 0.5),
    "crown_ibp, Hopper, 400x300, batch 64": partial(crown_ibp, [11, 400, 300, 3], 64, 0.5),
    "crown_ibp, Walker2d, 400x300, batch 64": partial(crown_ibp, [17, 400, 300, 6], 64, 0.5),
    "crown_ibp, Ant, 400x300, batch 64": partial(crown_ibp, [105, 400, 300, 8], 64, 0.5),
    "crown_ibp, IBP alone, Hopper, 400x300, batch 64": partial(crown_ibp, [11, 400, 300, 3], 64, 0),
    "convolution, the zoo's Pong, batch 32": partial(convolution, (2, 80, 80), 16, 4, 32),
}


def cpu_seconds(function, calls):
    began = time.process_time()
    for _ in range(calls):
        function()
    return time.process_time() - began


@pytest.mark.parametrize("case", CASES)
def test_backpropagation(case, capsys):
    torch.manual_seed(0)
    by_hand, autograd = CASES[case]()
    expected = autograd()
    torch.testing.assert_close(by_hand(), expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))
    calls = max(2, round(5 * 0.02 / cpu_seconds(autograd, 5)))  # about 20 ms a turn
    ratios = [cpu_seconds(autograd, calls) / cpu_seconds(by_hand, calls) for _ in range(TURNS)]
    low, median, high = statistics.quantiles(ratios)
    with capsys.disabled():
        print(f"\n{case}: {median:.2f} times as fast as autograd (quartiles {low:.2f} and {high:.2f})", end=" ")
