"""A user's own torch module as an agent."""

import copy
from dataclasses import replace

import gymnasium as gym
import torch
from torch import Tensor, nn

from robench import envs, zoo
from robench.errors import InputError, describe
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy
from robench.specs.card import Card
from robench.specs.task import Task
from robench.storage import code_fingerprint, files

_TORCHS_OWN = set(vars(nn.Module()))


def read(module: object, task: Task, name: str, origin: str, factory: envs.EnvFactory | None) -> zoo.Agent:
    """A frozen copy of `module`, which maps a batch of raw observations to actions, or to one score per action."""
    if not isinstance(module, nn.Module):
        hint = "give the path of its saved zip" if hasattr(module, "predict") else "give a torch.nn.Module"
        raise InputError(f"{origin}: a {type(module).__name__} is no agent; {hint}")
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            raise InputError(
                f"{origin}: a recurrent policy ({type(layer).__name__}), which robench cannot evaluate; "
                "use a feed-forward policy, with a frame stack if it needs memory"
            )
    try:
        frozen = copy.deepcopy(module).cpu().float()
    except Exception as error:
        raise InputError(f"{origin}: the module cannot be copied ({describe(error):.120}); load a fresh one") from None
    policy = frozen if isinstance(frozen, Policy) else _policy(frozen, task, origin, factory)
    card = Card(name=name, method="user", task=task)
    agent = zoo.Agent(card, policy, origin, env_factory=factory)
    _check_outputs(agent)
    # Behaviour can hide outside the weights: in code, in plain attributes, and in whatever those call.
    parts = list(policy.modules())
    settings = [{key: value for key, value in vars(part).items() if key not in _TORCHS_OWN} for part in parts]
    structure = code_fingerprint.of_values(*map(type, parts), *settings)
    code = files.digest(structure, code_fingerprint.of_files(*map(type, parts)), agent.sample()[1].tolist())
    return replace(agent, structure=structure, code=code)


def _policy(net: nn.Module, task: Task, origin: str, factory: envs.EnvFactory | None) -> Policy:
    with envs.make(task, factory) as env:
        shape, space = env.observation_space.shape or (), env.action_space
    if isinstance(space, gym.spaces.Discrete):
        return DiscretePolicy(net, shape, int(space.n), stochastic=True)
    if isinstance(space, gym.spaces.Box) and len(space.shape) == 1:
        return ContinuousPolicy(net, shape, torch.tensor(space.low), torch.tensor(space.high), "clip")
    raise InputError(
        f"{origin}: {task.env} takes {space}, and robench plays flat Box or Discrete actions; wrap the task"
    )


def _check_outputs(agent: zoo.Agent) -> None:
    inputs, policy = agent.probe(), agent.policy
    wanted = [len(inputs), policy.actions]
    fix = f"forward must map observations of shape {[*inputs.shape]} to one tensor of shape {wanted}"
    try:
        with torch.no_grad():
            outputs, again, alone = policy(inputs.clone()), policy(inputs.clone()), policy(inputs[:1].clone())
    except Exception as error:
        raise InputError(f"{agent.origin}: fails on {agent.card.task.env} ({describe(error):.200}); {fix}") from None
    if not isinstance(outputs, Tensor) or [*outputs.shape] != wanted or not outputs.is_floating_point():
        found = (
            f"{outputs.dtype} of shape {[*outputs.shape]}" if isinstance(outputs, Tensor) else type(outputs).__name__
        )
        raise InputError(f"{agent.origin}: gives a {found}; {fix}")
    if not bool(outputs.isfinite().all()):
        raise InputError(f"{agent.origin}: gives NaN or infinity; use weights from before training diverged")
    if not torch.equal(outputs, again):
        raise InputError(
            f"{agent.origin}: gives other outputs for the same observations, so it samples or is recurrent; "
            "forward must return the mean action or the logits, and keep no state"
        )
    if alone.shape != outputs[:1].shape or not torch.allclose(alone, outputs[:1], rtol=1e-2, atol=1e-3):
        raise InputError(f"{agent.origin}: a row's output depends on the rest of the batch; {fix}, row by row")
