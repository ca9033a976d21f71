"""Robust SARSA's critics (Zhang, Chen et al., NeurIPS 2020): one data set, and the whole grid trained side by side.

A stack of K critics is stored as `weight<i>` (K, inputs, outputs) and `bias<i>` (K, 1, outputs), with ReLU between
the layers. It takes a raw observation followed by an action as the environment takes it.
"""

from collections.abc import Sequence
from contextlib import closing
from itertools import count, pairwise, product, takewhile

import numpy as np
import torch
from torch import Tensor

from robench.attacks import pullbacks
from robench.attacks.base import Target
from robench.attacks.pullbacks import Array, Differentiable
from robench.errors import RunError
from robench.policies import ContinuousPolicy
from robench.training.collect import Collector
from robench.training.flat import FlatAdam, FlatVector
from robench.training.replay import Replay
from robench.weights import Tensors

Layers = Sequence[tuple[Tensor, Tensor]]

ENVS = 20
NOISE = (0.05, 0.6)  # each environment explores at its own level in this range, in units of the action scale
MEMORY = 0.0
HIDDEN = (64, 64)
GAMMA = 0.99
N_STEP = 10
ROUNDS = 40  # how often the targets are computed again
BATCH, WIDTH_BATCH = 128, 32
LEARNING_RATE = 3e-3
VALUE_UNIT = 20.0  # a network output of 1 stands for this many mean rewards


def values_at(tensors: Tensors, chosen: Array, states: Array) -> Differentiable:
    """Q(`states`, actions) as a function of the actions, each row by its `chosen` critic."""
    which = chosen[0] if (chosen == chosen[0]).all() else chosen
    indices = takewhile(lambda index: f"weight{index}" in tensors, count())
    (first, bias), *rest = [
        (tensors[f"weight{i}"].numpy()[which], tensors[f"bias{i}"].numpy()[which, 0]) for i in indices
    ]
    fixed, _ = pullbacks.dense(first[..., : states.shape[1], :], bias)(states)
    later = [step for layer in rest for step in (pullbacks.relu, pullbacks.dense(*layer))]
    return pullbacks.chain([pullbacks.dense(first[..., states.shape[1] :, :], fixed), *later])


def forward(layers: Layers, inputs: Tensor) -> Tensor:
    """Every critic's values (K, batch) of the same `inputs` (batch, S + A)."""
    x = inputs.expand(len(layers[0][0]), *inputs.shape)
    for index, (weight, bias) in enumerate(layers):
        x = torch.baddbmm(bias, x.relu() if index else x, weight)
    return x.squeeze(2)


def width(layers: Layers, inputs: Tensor, radius: Tensor) -> Tensor:
    """The width (K, batch) of each critic's interval bounds over `inputs` ± its own `radius` (K, 1, S + A)."""
    centre = inputs.expand(len(radius), *inputs.shape)
    for (weight, bias), _ in pairwise(layers):
        centre, radius = torch.baddbmm(bias, centre, weight), radius @ weight.abs()
        lower, upper = (centre - radius).relu(), (centre + radius).relu()
        radius = (upper - lower) / 2
        centre = lower + radius
    return 2 * (radius @ layers[-1][0].abs()).squeeze(2)


def explore(target: Target, rng: np.random.Generator) -> Replay:
    """The frozen policy's steps under Gaussian action noise."""
    policy, steps = target.policy, target.budget.sarsa.steps
    assert isinstance(policy, ContinuousPolicy) and target.action_scale is not None
    noise = np.linspace(*NOISE, ENVS, dtype=np.float32)[:, None] * target.action_scale.numpy()
    replay = Replay(steps, ENVS, policy.observation_shape[0], policy.actions)
    drift = np.zeros_like(noise)
    with closing(Collector(target.agent.make_env, ENVS, rng)) as collector:
        while replay.added < steps:
            drift = MEMORY * drift + (1 - MEMORY**2) ** 0.5 * rng.standard_normal(noise.shape, dtype=np.float32)
            actions = policy.act(collector.observations) + noise * drift
            actions = actions.clip(policy.low.numpy(), policy.high.numpy())
            replay.add(actions=actions, **collector.step(actions))
    return replay


def train(target: Target, _: Tensors) -> Tensors:
    """One critic for each box size and weight of the budget."""
    rng = np.random.default_rng(target.budget.sarsa.seed)
    tensors = fit(target, explore(target, rng), rng)
    if not all(bool(tensor.isfinite().all()) for tensor in tensors.values()):
        raise RunError("a SARSA critic is not finite; check that the task's observations and rewards are")
    return tensors


def fit(target: Target, replay: Replay, rng: np.random.Generator) -> Tensors:
    """Minimise the n-step TD error plus a weight times the width of Q over a box around the action."""
    budget, action_scale = target.budget.sarsa, target.action_scale
    assert action_scale is not None
    data = replay.gather(np.arange(len(replay)), GAMMA, N_STEP)
    inputs = torch.from_numpy(np.hstack([data.observations, data.actions]))
    following = torch.from_numpy(np.hstack([data.next_observations, target.policy.act(data.next_observations)]))
    # In units of the mean reward, one grid of weights suits tasks of any reward scale.
    rewards = torch.from_numpy(data.rewards / (float(np.abs(replay.columns["rewards"]).mean()) or 1.0))
    discounts = torch.from_numpy(data.discounts)

    mean, actions = inputs.mean(0), slice(-len(action_scale), None)
    unit = torch.maximum(inputs.std(0), (inputs - mean).abs().amax(0) / 10)  # rare contacts stay within ±10
    unit = unit.where(unit > 1e-6, 1.0)
    unit[actions] = action_scale
    inputs, following = (inputs - mean) / unit, (following - mean) / unit

    boxes, weights = torch.tensor(list(product(budget.boxes, budget.weights))).T
    radius = torch.zeros(len(boxes), 1, len(mean))
    radius[..., actions] = boxes[:, None, None]
    layers = _fresh_layers(len(boxes), [len(mean), *HIDDEN, 1], rng)
    flat = FlatVector([tensor for layer in layers for tensor in layer])
    optimiser = FlatAdam(flat)
    for updates in np.array_split(np.arange(budget.updates), min(ROUNDS, budget.updates)):
        batches = torch.from_numpy(rng.integers(len(inputs), size=(len(updates), BATCH)))
        with torch.no_grad():
            goals = [rewards[b] + discounts[b] * VALUE_UNIT * forward(layers, following[b]) for b in batches]
        for done, batch, goal in zip(updates / budget.updates, batches, goals, strict=True):
            with torch.enable_grad():
                loss = (VALUE_UNIT * forward(layers, inputs[batch]) - goal).square().mean(1)
                if (grown := min(1.0, 3 * done - 1)) > 0:  # the box grows over the middle third
                    loss = loss + weights * VALUE_UNIT * width(
                        layers, inputs[batch[:WIDTH_BATCH]], grown * radius
                    ).mean(1)
                flat.gradient.zero_()
                torch.autograd.backward(loss.sum())
            optimiser.step(LEARNING_RATE * float(min(1.0, 2 * (1 - done))))

    plain = [(weight.detach(), bias.detach()) for weight, bias in layers]
    first = plain[0][0] / unit[:, None]
    plain[0] = first, plain[0][1] - mean[None] @ first
    plain[-1] = VALUE_UNIT * plain[-1][0], VALUE_UNIT * plain[-1][1]
    return {f"{name}{i}": t for i, layer in enumerate(plain) for name, t in zip(("weight", "bias"), layer, strict=True)}


def _fresh_layers(critics: int, sizes: Sequence[int], rng: np.random.Generator) -> Layers:
    def uniform(limit: float, *shape: int) -> Tensor:
        return torch.from_numpy(rng.uniform(-limit, limit, shape)).float().requires_grad_()

    return [(uniform(n**-0.5, critics, n, m), uniform(n**-0.5, critics, 1, m)) for n, m in pairwise(sizes)]
