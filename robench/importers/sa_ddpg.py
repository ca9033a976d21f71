"""Checkpoints of the code released with the SA-MDP paper (Zhang, Chen et al., NeurIPS 2020)."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from robench import zoo
from robench.errors import InputError, describe
from robench.importers import pickles
from robench.importers.layers import OWN_CODE, take_stack
from robench.nn import weights
from robench.policies import ContinuousPolicy, Critic
from robench.progress import warn
from robench.specs.base import validate
from robench.specs.card import Card
from robench.specs.task import Scale, Task, family
from robench.storage import files

# The configs of plain and robust agents are alike, so only the release's folders tell how one was trained.
METHODS = {"vanilla-ddpg": "ddpg", "sa-ddpg-convex": "sa-ddpg-convex", "sa-ddpg-sgld": "sa-ddpg-sgld"}
DEFAULT_ACTION_RATIO = 0.5


def read(path: Path, task: Task, name: str, config_path: Path | None) -> zoo.Agent:
    """The agent in `path`, with the scales of its config and the Robust SARSA critic that lies beside it."""
    policy = read_policy(path)
    config = files.read_json(config_path) if config_path else {}
    if config_path and "data_config" not in config:
        raise InputError(f"{config_path}: has no data_config; give the JSON config that the agent was trained with")
    if (trained_on := str(config.get("env_id", ""))) and ":" not in task.env and family(trained_on) != family(task.env):
        raise InputError(f"{config_path}: is a config for {trained_on}, not {task.env}; correct --env or --config")
    if not config_path:
        warn(f"{path}: without --config, eps is in other units than the paper's")
    critic_path = _critic_beside(path, config)
    ratio = _setting(config, "test_config.attack_params.sarsa_action_ratio")
    card = {
        "name": name,
        "method": next((METHODS[part] for part in path.resolve().parts if part in METHODS), "ddpg-imported"),
        "task": task,
        "policy": zoo.architecture(policy),
        "scale": _scale(config, policy, config_path) if config_path else None,
        "eps": _setting(config, "test_config.attack_params.eps"),
        "sarsa": critic_path
        and {"action_ratio": DEFAULT_ACTION_RATIO if ratio is None else ratio, "source": critic_path.name},
        "source": {"format": "sa-ddpg", "file": path.name},
    }
    released = _released_critic(critic_path, policy) if critic_path else {}
    return zoo.Agent(validate(Card, card, config_path or path), policy, str(path), released_sarsa=released)


def _setting(config: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def read_policy(path: Path) -> ContinuousPolicy:
    weights.check_plausible(path)
    tensors = pickles.state_dict(files.read_bytes(path, weights.MAX_BYTES), path)
    weights.check_finite(tensors, path)
    _refuse_normaliser(path.with_suffix(".stats"))
    try:
        actor, critic = (nn.Sequential(*take_stack(tensors, name, nn.ReLU)[:-1]) for name in ("fc_action", "fc_critic"))
        if tensors or not len(actor) or not len(critic):
            raise ValueError(f"it holds {next(iter(tensors), 'no actor or no critic')}")
        inputs, actions = actor[0].in_features, actor[-1].out_features
        assert isinstance(inputs, int) and isinstance(actions, int)
        if critic[0].in_features != inputs + actions or critic[-1].out_features != 1:
            raise ValueError("its critic does not fit its actor")
    except (ValueError, KeyError) as error:
        cause = f"neither a Stable-Baselines3 zip nor an SA-DDPG checkpoint ({error})"
        raise InputError(f"{path}: {cause}; {OWN_CODE}") from None
    ones = torch.ones(actions)  # that code sends tanh's outputs as they are, whatever the task's range
    return ContinuousPolicy(actor, [inputs], -ones, ones, "tanh", Critic(nn.Sequential(), [critic]))


def _refuse_normaliser(path: Path) -> None:
    fix = "load the agent with its normaliser in a function, and give --agent package.module:function"
    if path.is_file() and pickles.read(files.read_bytes(path, 16 << 20), path, fix):
        raise InputError(f"{path}: the agent was trained under a state normaliser, unlike the released ones; {fix}")


def _scale(config: dict[str, Any], policy: ContinuousPolicy, source: object) -> Scale:
    method, inputs = _setting(config, "data_config.method"), policy.observation_shape[0]
    state = _setting(config, "data_config.state_std")
    try:
        if method == "min_max":
            state = [high - low for low, high in _setting(config, "data_config.state_space_range")]
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: state_space_range needs pairs of low and high ({describe(error)})") from None
    content = {
        "state": [1.0] * inputs if method == "none" else state,
        "action": _setting(config, "data_config.action_std"),
    }
    scale = validate(Scale, content, f"{source}: data_config")
    if len(scale.state) != inputs or (scale.action and len(scale.action) != policy.actions):
        raise InputError(
            f"{source}: its scales do not fit the agent's {inputs} inputs and {policy.actions} actions; "
            "give the agent's own config"
        )
    return scale


def _critic_beside(path: Path, config: dict[str, Any]) -> Path | None:
    """Such a file's name ends in `_sarsa_<start>_<box>_<steps>_<start step>_<weight>`."""
    found = sorted(other for other in path.parent.iterdir() if other.name.startswith(f"{path.name}_sarsa_"))
    if len(found) <= 1:
        return next(iter(found), None)
    wanted = [_setting(config, f"test_config.sarsa_params.{key}") for key in ("action_eps_scheduler.end", "sarsa_reg")]
    for other in found:
        if other.name.removeprefix(f"{path.name}_sarsa_").split("_")[1::3] == list(map(str, wanted)):
            return other
    warn(f"{path}: none of the {len(found)} SARSA critics beside it is the config's, so robench will train its own")
    return None


def _released_critic(path: Path, policy: ContinuousPolicy) -> weights.Tensors:
    """The critic as a stack of one; see `robench.attacks.sarsa.critics`."""
    other = read_policy(path)
    if weights.fingerprint(other.net.state_dict()) != weights.fingerprint(policy.net.state_dict()):
        warn(f"{path}: was trained against other weights than the agent's, so it may be weak; --own-critics ignores it")
    if (other.observation_shape, other.actions) != (policy.observation_shape, policy.actions):
        raise InputError(f"{path}: is a critic for another task; move it out of the agent's folder")
    assert other.critic is not None
    tensors = {}
    layers = [layer for layer in other.critic.heads[0].children() if isinstance(layer, nn.Linear)]
    for index, layer in enumerate(layers):
        tensors[f"weight{index}"] = layer.weight.detach().T[None].contiguous()
        tensors[f"bias{index}"] = layer.bias.detach()[None, None]
    return tensors
