"""Rebuilding a Stable-Baselines3 policy from the tensors of its `policy.pth`.

Every tensor that the actor could use must be accounted for: one left over means a layer that would be lost.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robench.importers.layers import linear, take_linear, take_lstm, take_stack
from robench.nn.networks import PARAMETER_FREE, Normalise
from robench.nn.recurrent import sequential
from robench.nn.weights import Tensors
from robench.policies import ContinuousPolicy, Critic, DiscretePolicy, Policy

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    kind.__name__: kind for kind in (*PARAMETER_FREE.values(), nn.LeakyReLU, nn.ELU, nn.Hardtanh)
}
_NOT_THE_ACTORS = re.compile(
    r"\w+_target\.|critic\.|(mlp_extractor\.)?value_net\.|vf_features_extractor\.|(actor\.)?(log_std|sde_features)"
    r"|lstm_critic\."
)


@dataclass(frozen=True)
class Layout:
    """What the zip's `data` says: `options` are its policy_kwargs, and `box` its action range unless discrete."""

    shape: tuple[int, ...]
    pixels: bool
    box: tuple[Tensor, Tensor] | None
    actions: int
    options: Mapping[str, Any]

    def flag(self, name: str, default: bool) -> bool:
        return str(self.options.get(name, default)) == "True"

    def activation(self, default: str) -> Callable[[], nn.Module]:
        text = str(self.options.get("activation_fn", f"<class 'torch.nn.modules.activation.{default}'>"))
        match = re.fullmatch(r"<class 'torch\.nn\.modules\.\w+\.(\w+)'>", text)
        if not match or match[1] not in ACTIVATIONS:
            raise ValueError(f"its activation {text:.80} is not one that robench knows")
        return ACTIVATIONS[match[1]]


def is_on_policy(tensors: Tensors) -> bool:
    return "action_net.weight" in tensors


def build(stored: Tensors, layout: Layout, normaliser: Sequence[nn.Module]) -> Policy:
    """The policy behind `normaliser`. Raises ValueError or KeyError for one that cannot be rebuilt exactly."""
    extractor = str(layout.options.get("features_extractor_class", "stable_baselines3.common.torch_layers."))
    if "stable_baselines3.common.torch_layers." not in extractor:
        raise ValueError(f"it has its own features extractor, {extractor:.80}")
    tensors = dict(stored)

    def encoder(owner: str) -> list[nn.Module]:
        return [*normaliser, *_features(tensors, f"{owner}features_extractor", layout)]

    if is_on_policy(tensors):
        policy = _actor_critic(tensors, layout, encoder)
    elif any(name.startswith("actor.") for name in tensors):
        policy = _off_policy(tensors, layout, encoder)
    else:
        policy = _q_network(tensors, layout, encoder)
    if left := [name for name in tensors if not _NOT_THE_ACTORS.match(name)]:
        raise ValueError(f"its layer {left[0]} is not one that robench knows")
    return policy


def _features(tensors: Tensors, prefix: str, layout: Layout) -> list[nn.Module]:
    layers: list[nn.Module] = []
    if layout.pixels and layout.flag("normalize_images", True):
        layers.append(Normalise(torch.zeros(1), torch.full((1,), 255.0)))
    if f"{prefix}.cnn.0.weight" not in tensors:
        return layers + [nn.Flatten()] * (len(layout.shape) != 1)
    for index, stride in ((0, 4), (2, 2), (4, 1)):  # the Nature CNN
        weight, bias = (tensors.pop(f"{prefix}.cnn.{index}.{name}") for name in ("weight", "bias"))
        conv = nn.Conv2d(weight.shape[1], weight.shape[0], weight.shape[2], stride, device="meta")
        conv.load_state_dict({"weight": weight, "bias": bias}, assign=True)
        layers += [conv, nn.ReLU()]
    return [*layers, nn.Flatten(), take_linear(tensors, f"{prefix}.linear.0"), nn.ReLU()]


def _actor_critic(tensors: Tensors, layout: Layout, encoder: Callable[[str], list[nn.Module]]) -> Policy:
    """PPO, A2C and TRPO. Releases before 1.8 may have layers shared with the value function."""
    activation, layers = layout.activation("Tanh"), encoder("")
    if any(name.startswith("pi_features_extractor.") for name in tensors):
        layers = encoder("pi_")
    layers += take_lstm(tensors, "lstm_actor")
    layers += take_stack(tensors, "mlp_extractor.shared_net", activation)
    layers += take_stack(tensors, "mlp_extractor.policy_net", activation)
    net = sequential(*layers, take_linear(tensors, "action_net"))
    if layout.box is None:
        return DiscretePolicy(net, layout.shape, layout.actions, stochastic=True)
    if layout.flag("squash_output", False):
        return ContinuousPolicy(net, layout.shape, *layout.box, "tanh")
    log_std = tensors["log_std"]  # under gSDE it is a matrix, and the noise depends on the state
    return ContinuousPolicy(net, layout.shape, *layout.box, "clip", std=log_std.exp() if log_std.dim() == 1 else None)


def _off_policy(tensors: Tensors, layout: Layout, encoder: Callable[[str], list[nn.Module]]) -> Policy:
    """SAC and TQC, whose actors have a `log_std`; TD3 and DDPG."""
    if layout.box is None:
        raise ValueError("it has a continuous actor and discrete actions")
    activation = layout.activation("ReLU")
    layers = encoder("actor.")
    features = list(layers)
    if not any(name.startswith("actor.log_std") for name in tensors):
        layers += take_stack(tensors, "actor.mu", activation)[:-1]
    else:
        layers += take_stack(tensors, "actor.latent_pi", activation)
        if "actor.mu.weight" in tensors:
            layers.append(take_linear(tensors, "actor.mu"))
        else:
            limit = float(layout.options.get("clip_mean", 2.0))
            layers += [take_linear(tensors, "actor.mu.0"), nn.Hardtanh(-limit, limit)]
    if any(name.startswith("critic.features_extractor.") for name in tensors):
        features = encoder("critic.")
    prefix = "critic.qf0" if "critic.qf0.0.weight" in tensors else "critic.q1_net"
    critic = None
    if head := take_stack(tensors, prefix, activation)[:-1]:
        critic = Critic(nn.Sequential(*features), [nn.Sequential(*head[:-1], _mean_of_quantiles(head[-1], 1))])
    return ContinuousPolicy(nn.Sequential(*layers), layout.shape, *layout.box, "tanh", critic)


def _q_network(tensors: Tensors, layout: Layout, encoder: Callable[[str], list[nn.Module]]) -> Policy:
    """DQN and QR-DQN."""
    name = "q_net" if "q_net.q_net.0.weight" in tensors else "quantile_net"
    layers = encoder(f"{name}.")
    head = take_stack(tensors, f"{name}.{name}", layout.activation("ReLU"))[:-1]
    if not head or layout.box is not None:
        raise ValueError("it is none of PPO, A2C, TRPO, SAC, TQC, TD3, DDPG, DQN and QR-DQN")
    net = nn.Sequential(*layers, *head[:-1], _mean_of_quantiles(head[-1], layout.actions))
    return DiscretePolicy(net, layout.shape, layout.actions, stochastic=False)


def _mean_of_quantiles(layer: nn.Module, values: int) -> nn.Linear:
    assert isinstance(layer, nn.Linear)
    weight, bias = layer.weight.detach(), layer.bias.detach()
    return linear(weight.unflatten(0, (-1, values)).mean(0), bias.unflatten(0, (-1, values)).mean(0))
