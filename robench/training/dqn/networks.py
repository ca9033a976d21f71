"""The networks that an SA-DQN recipe describes."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from robench.errors import InputError
from robench.nn.convolution import Convolution
from robench.nn.networks import Dueling, Normalise, describe_layers, mlp
from robench.policies import DiscretePolicy
from robench.specs.dqn import NATURE, DQNRecipe
from robench.training import memory
from robench.zoo import Agent


class Networks(NamedTuple):
    """Q is `head(encoder(normalise(x)))`. Without an auto-encoder, `encoder` and `decoder` are empty."""

    normalise: Normalise
    encoder: nn.Sequential
    head: nn.Sequential
    decoder: nn.Sequential

    def whole(self) -> nn.Sequential:
        return nn.Sequential(self.normalise, *self.encoder, *self.head)


class _Convolved(NamedTuple):
    """One convolution of the network, and the shape of its output."""

    inputs: int
    kernel: int
    stride: int
    shape: tuple[int, int, int]  # (channels, height, width)


def _convolutions(recipe: DQNRecipe, shape: tuple[int, ...]) -> list[_Convolved]:
    """The recipe's convolutions on observations of `shape`. Flat ones have none."""
    if len(shape) == 1 and not recipe.convolutions:
        return []
    if len(shape) != 3 or recipe.autoencoder:
        raise InputError(
            f"{recipe.env} has observations of shape {shape}; SA-DQN takes flat ones, with or without an "
            "autoencoder, or images of shape (channels, height, width), with convolutions"
        )
    found = []
    channels, height, width = shape
    for outputs, kernel, stride in NATURE if recipe.convolutions is None else recipe.convolutions:
        if kernel > min(height, width):
            raise InputError(
                f"a {kernel}×{kernel} convolution does not fit its {height}×{width} input; set convolutions to suit "
                f"images of shape {shape}, read as (channels, height, width)"
            )
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        found.append(_Convolved(channels, kernel, stride, (recipe.width * outputs, height, width)))
        channels = recipe.width * outputs
    return found


def _dense_sizes(recipe: DQNRecipe, shape: tuple[int, ...]) -> list[int]:
    """The number of features that the dense layers start from, and then each hidden layer's units."""
    convolutions = _convolutions(recipe, shape)
    features = math.prod(convolutions[-1].shape if convolutions else shape)
    if recipe.autoencoder:
        features = recipe.autoencoder.embedding
    return [features, *(recipe.width * units for units in recipe.hidden)]


def check_memory(recipe: DQNRecipe, shape: tuple[int, ...], actions: int) -> None:
    convolutions, sizes = _convolutions(recipe, shape), _dense_sizes(recipe, shape)
    if recipe.dueling:
        sizes[-1] *= 2  # one hidden layer for each stream
    weights = memory.dense_weights([*sizes, actions])
    weights += sum(layer.inputs * layer.kernel**2 * layer.shape[0] for layer in convolutions)
    units = math.prod(shape) + sum(sizes) + sum(math.prod(layer.shape) for layer in convolutions)
    if code := recipe.autoencoder:
        weights += 2 * memory.dense_weights([shape[0], *code.hidden, code.embedding])
        units += 2 * sum(code.hidden)
    keys = "width, hidden, convolutions or autoencoder.hidden"
    memory.check_weights(weights, keys)
    rows = 3 * recipe.batch_size  # this step's values, their gradients, and the next step's values
    if recipe.robust and recipe.robust.solver == "convex":  # CROWN holds coefficients for each margin
        rows += 3 * actions * min(recipe.robust.penalty_rows or recipe.batch_size, recipe.batch_size)
    memory.check_update(max(rows, recipe.envs) * units, f"batch_size, {keys}")


def fresh_networks(recipe: DQNRecipe, shape: tuple[int, ...], actions: int) -> Networks:
    convolutions, sizes = _convolutions(recipe, shape), _dense_sizes(recipe, shape)
    encoder, decoder, head = nn.Sequential(), nn.Sequential(), nn.Sequential()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        if code := recipe.autoencoder:
            encoder = mlp([shape[0], *code.hidden, code.embedding])
            decoder = mlp([code.embedding, *code.hidden, shape[0]])
        for layer in convolutions:
            head.extend([Convolution(layer.inputs, layer.shape[0], layer.kernel, layer.stride), nn.ReLU()])
        if len(shape) == 3:
            head.append(nn.Flatten())
        for inputs, outputs in pairwise(sizes[:-1] if recipe.dueling else sizes):  # `Dueling` holds the last one
            head.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        head.append(Dueling(sizes[-2], sizes[-1], actions) if recipe.dueling else nn.Linear(sizes[-1], actions))
    return Networks(Normalise(torch.zeros(shape), torch.ones(shape)), encoder, head, decoder)


def load_pretrained(networks: Networks, agent: Agent, part: str) -> None:
    """Take the agent's weights: all of them, or only its auto-encoder's."""
    policy, ours = agent.policy, networks.whole()
    assert isinstance(policy.net, nn.Sequential)
    count = 1 + len(networks.encoder) if part == "encoder" else None  # the normaliser comes first
    theirs, ours = nn.Sequential(*list(policy.net)[:count]), nn.Sequential(*list(ours)[:count])
    pairs: list[tuple[nn.Module, nn.Module]] = [(theirs, ours)]
    if networks.decoder:
        decoder = policy.decoder if isinstance(policy, DiscretePolicy) else None
        pairs.append((decoder or nn.Sequential(), networks.decoder))
    for found, wanted in pairs:
        if describe_layers(found) != describe_layers(wanted):
            raise InputError(
                f"pretrained: {agent.origin} has the layers {list(describe_layers(found))} where the recipe needs "
                f"{list(describe_layers(wanted))}; set env and the network's settings to match"
            )
        wanted.load_state_dict(found.state_dict())
