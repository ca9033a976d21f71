"""The PPO checkpoints released with SA-PPO, ATLA, PA-ATLA, WocaR, RADIAL and CAR, which share one layout.

Each is a `torch.save` dictionary. `policy_model` and `val_model` hold the weights, and `envs` the pickled
environments, of which the first has the running statistics that normalise observations.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from robench.errors import InputError, describe
from robench.importers import pickles
from robench.importers.layers import OWN_CODE, take_linear, take_lstm
from robench.importers.trained import Imported, Trained, constants_of
from robench.nn import networks, weights
from robench.nn.networks import Normalise
from robench.nn.recurrent import sequential
from robench.policies import ContinuousPolicy

STD_FLOOR = 1e-8  # which that code adds to each standard deviation
# A file does not say how its agent was trained, but the releases name their files after it.
METHODS = {
    "wocar": "wocar",
    "radial": "radial",
    r"(?<![a-z])car(?![a-z])": "car",
    "pa.?atla": "pa-atla",
    "atla.*sa.?ppo": "atla-sa",
    "atla": "atla",
    "sa.?ppo": "sa-ppo",
}
_NOT_THE_ACTORS = ("final_value.", "affine_layers.", "final_mean.")  # an LSTM's file also holds an unused MLP


def is_checkpoint(content: object) -> bool:
    return isinstance(content, dict) and "policy_model" in content


def read(content: dict[str, Any], path: Path) -> Imported:
    policy, constants = _policy(content, path), None
    if isinstance(first := next(policy.net.children()), Normalise):
        mean, std = first.mean.double().numpy(), first.std.double().numpy()
        constants = constants_of(mean, std, std < 2 * STD_FLOOR)
    trained = Trained(source=path, env=_task_id(content["envs"][0]), constants=constants)
    return Imported(policy, trained, _method(path, policy), "sa-ppo")


def _task_id(env: pickles.Record) -> str | None:
    """From the class of the innermost pickled environment. That code ran on Gym's v2 tasks."""
    for _ in range(10):
        if isinstance(env.state, dict) and isinstance(env.state.get("env"), pickles.Record):
            env = env.state["env"]
    name = type(env).__name__.removesuffix("Env")
    return f"{name}-v2" if name in ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Walker2d") else None


def _method(path: Path, policy: ContinuousPolicy) -> str:
    method = next((name for sign, name in METHODS.items() if re.search(sign, path.stem.lower())), "ppo-imported")
    return method if policy.initial_state(1) is None else f"{method}-lstm"


def _policy(content: dict[str, Any], path: Path) -> ContinuousPolicy:
    """The policy behind its normaliser. Its action is the mean, clipped to the range that it was trained with."""
    tensors = pickles.plain_tensors(content["policy_model"], path)
    weights.check_finite(tensors, path)
    try:
        if not content.get("envs"):
            raise ValueError("it has no envs, which hold the statistics of its observations")
        env = content["envs"][0].state
        std = tensors.pop("log_stdev").exp()
        layers = _lstm(tensors) if "lstm.weight_ih_l0" in tensors else _mlp(tensors, "final_mean")
        if left := [name for name in tensors if not name.startswith(_NOT_THE_ACTORS)]:
            raise ValueError(f"its layer {left[0]} is not one that robench knows")
        assert isinstance(layers[0], nn.Linear)
        net = sequential(*_normaliser(env["state_filter"]), *layers)
        shape, value = [layers[0].in_features], _value_function(content, path)
        policy = ContinuousPolicy(net, shape, *_action_range(env, len(std)), "clip", std=std, value=value)
        if networks.output_shape(net, policy.observation_shape) != [len(std)]:
            raise ValueError("its layers do not fit its actions")
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error) if type(error) is ValueError else describe(error)
        raise InputError(f"{path}: cannot rebuild this PPO checkpoint: {cause:.200}; {OWN_CODE}") from None
    return policy.eval().requires_grad_(False)


def _value_function(content: dict[str, Any], path: Path) -> nn.Module | None:
    """None for one with memory, which the attack `critic` cannot follow."""
    tensors = pickles.plain_tensors(content.get("val_model") or {}, path)
    if "final.weight" not in tensors or "lstm.weight_ih_l0" in tensors:
        return None
    weights.check_finite(tensors, path)
    return sequential(*_normaliser(content["envs"][0].state["state_filter"]), *_mlp(tensors, "final"))


def _mlp(tensors: weights.Tensors, last: str) -> list[nn.Module]:
    count = sum(bool(re.fullmatch(r"affine_layers\.\d+\.weight", name)) for name in tensors)
    hidden = [take_linear(tensors, f"affine_layers.{index}") for index in range(count)]
    if (sizes := [layer.out_features for layer in hidden]) in ([400, 300], [256, 256]):
        raise ValueError(f"layers of {sizes} units may be followed by ReLU or by tanh, and the file does not say which")
    return [*(module for layer in hidden for module in (layer, nn.Tanh())), take_linear(tensors, last)]


def _lstm(tensors: weights.Tensors) -> list[nn.Module]:
    return [take_linear(tensors, "embedding_layer"), *take_lstm(tensors, "lstm"), take_linear(tensors, "output_layer")]


def _normaliser(state_filter: pickles.Record) -> list[nn.Module]:
    if (kind := type(state_filter).__name__) == "Identity":
        return []
    if kind != "ZFilter" or not (state_filter.state["center"] and state_filter.state["scale"]):
        raise ValueError(f"its observations pass through a {kind} that robench does not know")
    running, limit = state_filter.state["rs"].state, state_filter.state["clip"]
    mean, squares = (np.asarray(pickles.array(running[key]), float) for key in ("_M", "_S"))
    if running["_n"] < 2 or not np.isfinite(mean + squares).all() or (squares < 0).any():
        raise ValueError("the statistics of its observations are empty or not finite")
    normalise = Normalise(torch.tensor(mean), torch.tensor(np.sqrt(squares / (running["_n"] - 1)) + STD_FLOOR))
    return [normalise, nn.Hardtanh(-float(limit), float(limit))] if limit else [normalise]


def _action_range(env: dict[str, Any], actions: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The range of the pickled task. Every released agent's is ±1."""
    space = (getattr(env.get("env"), "state", None) or {}).get("action_space")
    if space is None:
        return -torch.ones(actions), torch.ones(actions)
    low, high = (torch.tensor(pickles.array(space.state[side])) for side in ("low", "high"))
    return low, high
