"""What the learned attacks share: how they begin, and small networks over standardised states."""

from collections.abc import Callable
from contextlib import closing
from itertools import count, takewhile

import numpy as np
import torch
from torch import Tensor, nn

from robench.attacks.base import Target
from robench.attacks.pullbacks import Array
from robench.attacks.pushing import Pusher
from robench.policies import masked
from robench.rollout import mask_of
from robench.threats import Box
from robench.training.collect import Collector
from robench.weights import Tensors

CLIP = 8.0
SURVEY_ENVS, SURVEY_ROUNDS = 4, 150
Network = Callable[[Array], Array]


class Learner:
    """One contestant of the battery. It begins with a survey of the clean agent, which gives it its units."""

    def __init__(self, target: Target, eps: float, rng: np.random.Generator, envs: int) -> None:
        self.target, self.eps, self.rng, self.push = target, eps, rng, Pusher(target)
        seen, policy = [], target.policy
        with closing(Collector(target.agent.make_env, SURVEY_ENVS, rng)) as clean:
            for _ in range(SURVEY_ROUNDS):
                scores = masked(policy(torch.from_numpy(clean.observations)), mask_of(policy, clean.infos))
                seen.append(clean.step(policy.action(scores).numpy()))
        states, rewards = (np.concatenate([step[name] for step in seen]) for name in ("observations", "rewards"))
        unit = np.maximum(states.std(0), target.threat.scale.numpy() / 2)  # an attack widens what a calm agent sees
        self.mean, self.unit = states.mean(0).ravel(), np.where(unit > 1e-6, unit, 1).ravel()
        self.reward_unit = float(np.abs(rewards).mean()) or 1.0
        self.reach = self.push.reach(target.threat.around(torch.from_numpy(states[::4]), eps), rng)
        self.collector = Collector(target.agent.make_env, envs, rng)

    def advance(self, done: float) -> None:
        """Take some steps and learn from them. `done` is the share of the battery's budget that is spent."""
        raise NotImplementedError

    def tensors(self) -> Tensors:
        """A copy of the attack so far."""
        return {name: torch.tensor(getattr(self, name)) for name in ("mean", "unit", "reach")}

    def situation(self, boost: float = 1.0) -> tuple[Box, Tensor | None]:
        """The threat sets and the action masks of the collector's episodes."""
        box = self.target.threat.around(torch.from_numpy(self.collector.observations), boost * self.eps)
        return box, mask_of(self.target.policy, self.collector.infos)

    def inputs(self, states: Array) -> Array:
        return standardised(states, self.mean, self.unit)

    def close(self) -> None:
        self.collector.close()


def standardised(states: Array, mean: Array, unit: Array) -> Array:
    return np.asarray(np.minimum(np.maximum((states.reshape(len(states), -1) - mean) / unit, -CLIP), CLIP))


def stored(name: str, network: nn.Module) -> Tensors:
    """The linear layers of a ReLU network."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    weights = {
        f"{name}.weight{index}": layer.weight.detach().T.contiguous().clone() for index, layer in enumerate(layers)
    }
    return weights | {f"{name}.bias{index}": layer.bias.detach().clone() for index, layer in enumerate(layers)}


def network(name: str, tensors: Tensors) -> Network:
    """A stored network, as a function of raw states."""
    indices = takewhile(lambda index: f"{name}.weight{index}" in tensors, count())
    *hidden, last = [(tensors[f"{name}.weight{i}"].numpy(), tensors[f"{name}.bias{i}"].numpy()) for i in indices]
    mean, unit = tensors["mean"].numpy(), tensors["unit"].numpy()

    def forward(states: Array) -> Array:
        x = standardised(states, mean, unit)
        for weight, bias in hidden:
            x = np.maximum(x.dot(weight) + bias, 0)
        return np.asarray(x.dot(last[0]) + last[1])

    return forward
