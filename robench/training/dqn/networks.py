"""The networks that an SA-DQN recipe describes."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from robench.errors import InputError
from robench.nn.convolution import Convolution
from robench.nn.networks import Dueling, Normalise, describe_layers, mlp
from robench.policies import DiscretePolicy
from robench.specs.dqn import NATURE, DQNRecipe
from robench.zoo import Agent


class Networks(NamedTuple):
    """Q is `head(encoder(normalise(x)))`. Without an auto-encoder, `encoder` and `decoder` are empty."""

    normalise: Normalise
    encoder: nn.Sequential
    head: nn.Sequential
    decoder: nn.Sequential

    def whole(self) -> nn.Sequential:
        return nn.Sequential(self.normalise, *self.encoder, *self.head)


def fresh_networks(recipe: DQNRecipe, shape: tuple[int, ...], actions: int) -> Networks:
    if (
        len(shape) not in (1, 3)
        or (len(shape) == 3 and recipe.autoencoder)
        or (len(shape) == 1 and recipe.convolutions)
    ):
        raise InputError(
            f"{recipe.env} has observations of shape {shape}; SA-DQN takes flat ones, with or without an "
            "autoencoder, or images of shape (channels, height, width), with convolutions"
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        encoder, decoder, size = nn.Sequential(), nn.Sequential(), shape[0]
        layers: list[nn.Module] = []
        if code := recipe.autoencoder:
            encoder, decoder = mlp([size, *code.hidden, code.embedding]), mlp([code.embedding, *code.hidden, size])
            size = code.embedding
        if len(shape) == 3:
            layers, size = _convolutions(recipe, shape)
        sizes = [size, *(recipe.width * units for units in recipe.hidden)]
        plain = sizes[:-1] if recipe.dueling else sizes
        layers += [layer for pair in pairwise(plain) for layer in (nn.Linear(*pair), nn.ReLU())]
        layers.append(Dueling(sizes[-2], sizes[-1], actions) if recipe.dueling else nn.Linear(sizes[-1], actions))
    return Networks(Normalise(torch.zeros(shape), torch.ones(shape)), encoder, nn.Sequential(*layers), decoder)


def _convolutions(recipe: DQNRecipe, shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    layers: list[nn.Module] = []
    channels, height, width = shape
    for outputs, kernel, stride in NATURE if recipe.convolutions is None else recipe.convolutions:
        if kernel > min(height, width):
            raise InputError(
                f"a {kernel}×{kernel} convolution does not fit its {height}×{width} input; set convolutions to suit "
                f"images of shape {shape}, read as (channels, height, width)"
            )
        layers += [Convolution(channels, recipe.width * outputs, kernel, stride), nn.ReLU()]
        channels, height, width = (
            recipe.width * outputs,
            (height - kernel) // stride + 1,
            (width - kernel) // stride + 1,
        )
    return [*layers, nn.Flatten()], channels * height * width


def load_pretrained(networks: Networks, agent: Agent, part: str) -> None:
    """Take the agent's weights: all of them, or only its auto-encoder's."""
    policy, ours = agent.policy, networks.whole()
    assert isinstance(policy.net, nn.Sequential)
    count = 1 + len(networks.encoder) if part == "encoder" else None
    theirs, ours = nn.Sequential(*list(policy.net)[:count]), nn.Sequential(*list(ours)[:count])
    decoder = (isinstance(policy, DiscretePolicy) and policy.decoder) or nn.Sequential()
    for found, wanted in [(theirs, ours), *([(decoder, networks.decoder)] if networks.decoder else [])]:
        if describe_layers(found) != describe_layers(wanted):
            raise InputError(
                f"pretrained: {agent.origin} has the layers {list(describe_layers(found))} where the recipe needs "
                f"{list(describe_layers(wanted))}; set env and the network's settings to match"
            )
        wanted.load_state_dict(found.state_dict())
