"""What an attack is given, and what it must offer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robench.ascent import Gradient, Objective, ascend, gradient_of
from robench.policies import Policy
from robench.rollout import Turn
from robench.specs.suite import Budget
from robench.threats import Threat
from robench.weights import Tensors
from robench.zoo import Agent


@dataclass(frozen=True)
class Target:
    """An agent under a threat. `eps` holds the run's values above zero, and `action_scale` each action's unit."""

    agent: Agent
    threat: Threat
    action_scale: Tensor | None
    eps: tuple[float, ...]
    budget: Budget
    stochastic: bool = False

    @property
    def policy(self) -> Policy:
        return self.agent.policy


class Stage(NamedTuple):
    """One step of an attack's preparation. `run` gets the tensors of the stages before, and adds its own.

    The result is cached under the agent, the task, the earlier stages and `settings`, which must therefore hold
    (as JSON values) everything else that it depends on. Attacks with a stage in common prepare it once.
    """

    name: str
    settings: object
    run: Callable[[Target, Tensors], Tensors]


class Attack:
    """Subclass this, write `perturb`, and name the class as `package.module:Class` wherever attacks are listed."""

    def __init__(self, target: Target, prepared: Tensors) -> None:
        self.target, self.policy, self.prepared = target, target.policy, prepared

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        """Why the attack cannot apply to `target`, if it cannot."""
        return None

    @classmethod
    def stages(cls, target: Target) -> Sequence[Stage]:
        """What the attack has to learn first."""
        return ()

    def perturb(self, turn: Turn) -> Tensor:
        """The observations that the agent is shown, each inside `turn.box`."""
        raise NotImplementedError


class GradientAttack(Attack):
    """An attack that climbs `objective`. The defaults are the SA-MDP paper's settings, in fractions of eps."""

    steps = 10
    step_size = 0.1
    start_within = 0.1

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        return "the policy's outputs carry no gradient" if input_gradient(target.agent) is None else None

    def objective(self, turn: Turn) -> Objective:
        """A function from shown observations to the harm (batch,) that they do."""
        raise NotImplementedError

    def gradient(self, turn: Turn) -> Gradient:
        return gradient_of(self.objective(turn))

    def perturb(self, turn: Turn) -> Tensor:
        start = turn.box.sample(turn.noise(), self.start_within)
        return ascend(self.gradient(turn), turn.box, start, self.steps, self.step_size)


def input_gradient(agent: Agent) -> Tensor | None:
    """The gradient of the network's outputs at a few inputs, or None if autograd cannot reach the inputs."""
    inputs = agent.sample()[0].requires_grad_()
    with torch.enable_grad():
        try:
            outputs = agent.policy.net(inputs.clone())
            (gradient,) = torch.autograd.grad(
                outputs, inputs, torch.linspace(1, 2, outputs.shape[1]).expand_as(outputs)
            )
        except RuntimeError:
            return None
    return gradient


def hides_gradients(agent: Agent) -> bool:
    """Whether the policy's outputs depend on its inputs while no gradient shows it."""
    gradient, outputs = input_gradient(agent), agent.sample()[1]
    return bool((gradient is None or not gradient.nan_to_num().any()) and (outputs != outputs[0]).any())
