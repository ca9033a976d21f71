"""Robust SARSA's critics (Zhang, Chen et al., NeurIPS 2020), all trained side by side on one data set.

There is one critic for each pair of a box size and a regulariser's weight. A stack of K critics is stored as
`weight<i>` (K, inputs, outputs) and `bias<i>` (K, 1, outputs), with ReLU between the layers. Its input is a raw
observation (S values) followed by an action as the environment takes it (A values).
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import count, pairwise, product, takewhile

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Target
from robench.envs.stepper import Array
from robench.errors import RunError
from robench.learning.collect import AgentCollector
from robench.learning.replay_buffer import Replay
from robench.nn.flat import FlatAdam, FlatVector
from robench.nn.pullbacks import Differentiable, chain, dense, linear, relu
from robench.nn.weights import Tensors
from robench.policies import ContinuousPolicy

Layers = Sequence[tuple[Tensor, Tensor]]

ENVS = 20
NOISE = (0.1, 0.5)  # each environment explores at its own level in this range, in units of the action scale
PUSHES = (0.05, 0.1, 0.2, 0.3, 0.45)  # how far the environments push their actions downhill, in the same units
HIDDEN = (64, 64)
GAMMA = 0.99
N_STEP = 10
PHASES = 5  # each collects its share of the steps, and then makes its share of the updates
ROUNDS = 8  # how often in a phase the targets are computed again
BATCH = 128
WIDTH_BATCH = 32  # the rows of a batch on which the regulariser is computed
LEARNING_RATE = 3e-3
VALUE_UNIT = 20.0  # a network output of 1 stands for this many mean rewards


def values_at(tensors: Tensors, chosen: Array, states: Array) -> Differentiable:
    """Q(`states`, actions) as a function of the actions, each row by its `chosen` critic."""
    return of_rows(tensors, chosen, states.shape[1])(states)


def of_rows(tensors: Tensors, chosen: Array, state_size: int) -> Callable[[Array], Differentiable]:
    """Gather each row's `chosen` critic once, for a function from states to what `values_at` gives for them."""
    which = chosen[0] if (chosen == chosen[0]).all() else chosen  # one critic for all rows is a plain matrix product
    indices = takewhile(lambda index: f"weight{index}" in tensors, count())
    (weight, bias), *later_layers = [
        (tensors[f"weight{i}"].numpy()[which], tensors[f"bias{i}"].numpy()[which, 0]) for i in indices
    ]
    of_states = dense(weight[..., :state_size, :], bias)
    of_actions, to_actions = linear(weight[..., state_size:, :])
    later_steps = [step for layer in later_layers for step in (relu, dense(*layer))]

    def at(states: Array) -> Differentiable:
        from_states, _ = of_states(states)  # the states stay the same, so their part of the first layer is a bias
        return chain([lambda actions: (of_actions(actions) + from_states, to_actions), *later_steps])

    return at


def forward(layers: Layers, inputs: Tensor) -> Tensor:
    """Every critic's values (K, batch) of the same `inputs` (batch, S + A)."""
    x = inputs.expand(len(layers[0][0]), *inputs.shape)
    for index, (weight, bias) in enumerate(layers):
        x = torch.baddbmm(bias, x.relu() if index else x, weight)
    return x.squeeze(2)


def width(layers: Layers, inputs: Tensor, radius: Tensor) -> Tensor:
    """The width (K, batch) of each critic's interval bounds over `inputs` ± its own `radius` (K, 1, S + A)."""
    centre = inputs.expand(len(radius), *inputs.shape)
    for weight, bias in layers[:-1]:
        centre, radius = torch.baddbmm(bias, centre, weight), radius @ weight.abs()
        lower, upper = (centre - radius).relu(), (centre + radius).relu()
        radius = (upper - lower) / 2
        centre = lower + radius
    return 2 * (radius @ layers[-1][0].abs()).squeeze(2)


def train(target: Target, _: Tensors) -> Tensors:
    """Train the stack of critics, in phases that each collect more steps and then fit to all steps so far."""
    budget, policy = target.budget.sarsa, target.policy
    rng = np.random.default_rng(budget.seed)
    memory = policy.initial_state(1)
    inputs = policy.observation_shape[0] + (0 if memory is None else memory.shape[1])
    replay, critics = Replay(budget.steps, ENVS, inputs, policy.actions), None
    with closing(AgentCollector(policy, target.agent.make_env, ENVS, rng)) as collector:
        for phase, updates in enumerate(np.array_split(np.arange(budget.updates), PHASES), start=1):
            so_far = critics.tensors() if critics else None
            while replay.added < budget.steps * phase / PHASES:
                _collect(collector, _explore(target, collector, so_far, rng), replay)
            critics = critics or _Critics(target, replay, rng)
            critics.fit(replay, updates / budget.updates)
    assert critics is not None
    tensors = critics.tensors()
    if not all(bool(tensor.isfinite().all()) for tensor in tensors.values()):
        raise RunError("a SARSA critic is not finite; check that the task's observations and rewards are")
    return tensors


def _collect(collector: AgentCollector, actions: Array, replay: Replay) -> None:
    """Take a step and store it. A recurrent policy's memory follows each observation, since its actions need it."""
    memory, step = collector.memory, collector.step(actions)
    if memory is not None:
        step["observations"] = np.hstack([step["observations"], memory.numpy()])
        step["next_observations"] = np.hstack([step["next_observations"], step.pop("next_memory")])
    replay.add(actions=actions, **step)


def _explore(target: Target, collector: AgentCollector, critics: Tensors | None, rng: np.random.Generator) -> Array:
    """The policy's actions under Gaussian noise, and pushed downhill on one of the `critics`, if there are any yet.

    Under noise alone a good agent fails too rarely for a critic to learn which actions lead there.
    """
    policy = target.policy
    assert isinstance(policy, ContinuousPolicy) and target.action_scale is not None
    states, row = collector.observations, np.arange(ENVS)
    actions, _ = policy.predict(states, collector.memory)
    change = np.linspace(*NOISE, ENVS)[:, None] * rng.standard_normal(actions.shape)
    if critics:
        _, pullback = values_at(critics, row % len(critics["weight0"]), states)(actions)
        change -= np.array(PUSHES)[row % len(PUSHES), None] * np.sign(pullback(np.ones((ENVS, 1), np.float32)))
    explored: Array = (actions + change * target.action_scale.numpy()).clip(policy.low.numpy(), policy.high.numpy())
    return explored.astype(np.float32)


class _Critics:
    """The stack of critics in training, on standardised inputs.

    Each minimises the n-step TD error, plus its weight times the width of Q's bounds over its box around the action.
    """

    def __init__(self, target: Target, replay: Replay, rng: np.random.Generator) -> None:
        assert target.action_scale is not None
        self.policy, self.rng, budget = target.policy, rng, target.budget.sarsa
        seen = {name: column[: len(replay)] for name, column in replay.columns.items()}
        self.observation_size = target.policy.observation_shape[0]
        inputs = torch.from_numpy(np.hstack([seen["observations"][:, : self.observation_size], seen["actions"]]))
        self.mean = inputs.mean(0)
        # An input that is rarely nonzero, such as a contact force, would be huge in units of its standard deviation.
        unit = torch.maximum(inputs.std(0), (inputs - self.mean).abs().amax(0) / 10)
        self.unit = torch.cat([unit.where(unit > 1e-6, 1.0)[: self.observation_size], target.action_scale])
        # In units of the mean reward, one grid of weights suits tasks of any reward scale.
        self.reward_unit = float(np.abs(seen["rewards"]).mean()) or 1.0
        boxes, self.width_weights = torch.tensor(list(product(budget.boxes, budget.weights))).T
        self.radius = torch.zeros(len(boxes), 1, len(self.mean))
        self.radius[..., self.observation_size :] = boxes[:, None, None]
        self.layers = _fresh_layers(len(boxes), [len(self.mean), *HIDDEN, 1], rng)
        self.flat = FlatVector([tensor for layer in self.layers for tensor in layer])
        self.optimiser = FlatAdam(self.flat)

    def _inputs(self, observations: Array, actions: Array) -> Tensor:
        inputs = torch.from_numpy(np.hstack([observations[:, : self.observation_size], actions]))
        return ((inputs - self.mean) / self.unit).clamp(-20, 20)

    def _policy_actions(self, stored: Array) -> Array:
        observations, memory = stored[:, : self.observation_size], stored[:, self.observation_size :]
        actions: Array = self.policy.predict(observations, memory if memory.size else None)[0]
        return actions

    def fit(self, replay: Replay, schedule: Array) -> None:
        """One update for each entry of `schedule`, the share of all training that is done by then."""
        data = replay.gather(np.arange(len(replay)), GAMMA, N_STEP)
        inputs = self._inputs(data.observations, data.actions)
        next_inputs = self._inputs(data.next_observations, self._policy_actions(data.next_observations))
        rewards, discounts = torch.from_numpy(data.rewards / self.reward_unit), torch.from_numpy(data.discounts)
        for part in np.array_split(schedule, ROUNDS):
            batches = torch.from_numpy(self.rng.integers(len(inputs), size=(len(part), BATCH)))
            with torch.no_grad():
                td_targets = [
                    rewards[rows] + discounts[rows] * VALUE_UNIT * forward(self.layers, next_inputs[rows])
                    for rows in batches
                ]
            for done, batch, td_target in zip(part.tolist(), batches, td_targets, strict=True):
                self._update(inputs[batch], td_target, done)

    @torch.enable_grad()
    def _update(self, inputs: Tensor, td_target: Tensor, done: float) -> None:
        loss = (VALUE_UNIT * forward(self.layers, inputs) - td_target).square().mean(1)
        if (grown := min(1.0, 3 * done - 1)) > 0:  # the box grows from nothing over the middle third of training
            widths = width(self.layers, inputs[:WIDTH_BATCH], grown * self.radius)
            loss = loss + self.width_weights * VALUE_UNIT * widths.mean(1)
        self.flat.gradient.zero_()
        torch.autograd.backward(loss.sum())
        self.optimiser.step(LEARNING_RATE * min(1.0, 2 * (1 - done)))  # it falls to zero over the second half

    def tensors(self) -> Tensors:
        """The stack as it is stored, with the standardisation of inputs and `VALUE_UNIT` folded into its layers."""
        plain = [(weight.detach(), bias.detach()) for weight, bias in self.layers]
        first = plain[0][0] / self.unit[:, None]
        plain[0] = first, plain[0][1] - self.mean[None] @ first
        plain[-1] = VALUE_UNIT * plain[-1][0], VALUE_UNIT * plain[-1][1]
        weights, biases = zip(*plain, strict=True)
        return {f"weight{i}": w for i, w in enumerate(weights)} | {f"bias{i}": b for i, b in enumerate(biases)}


def _fresh_layers(critics: int, sizes: Sequence[int], rng: np.random.Generator) -> Layers:
    def uniform(limit: float, *shape: int) -> Tensor:
        return torch.from_numpy(rng.uniform(-limit, limit, shape)).float().requires_grad_()

    return [(uniform(n**-0.5, critics, n, m), uniform(n**-0.5, critics, 1, m)) for n, m in pairwise(sizes)]
