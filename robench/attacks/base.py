"""What an attack is given, and what it must offer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from robench.ascent import Gradient, Objective, ascend, gradient_of
from robench.attacks.secants import Secants
from robench.policies import Policy, masked
from robench.rollout import Turn
from robench.specs.suite import Budget
from robench.threats import Box, Threat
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
    hidden_gradients: bool = False
    played_eps: tuple[float, ...] = ()  # those of `eps` that this run plays, if it leaves some out

    @property
    def policy(self) -> Policy:
        return self.agent.policy

    @property
    def settings(self) -> list[object]:
        """The threat and the action mode, for a `Stage` that plays attacked episodes."""
        unusual = (
            [] if (self.threat.norm, self.threat.limits) == ("linf", None) else [self.threat.norm, self.threat.limits]
        )
        return [self.threat.scale.tolist(), self.eps, self.stochastic, *unusual]


COST = "cost."  # a prepared tensor whose name begins so counts the simulator steps of a stage, or a part of one


class Stage(NamedTuple):
    """One step of an attack's preparation. `run` gets the tensors of the stages before, and adds its own.

    The result is cached under the agent, the task, the earlier stages and `settings`, which must therefore hold
    (as JSON values) everything else that it depends on. Attacks with a stage in common prepare it once.
    If all of an attack's stages stand `alone`, they get no tensors, and run side by side.
    """

    name: str
    settings: object
    run: Callable[[Target, Tensors], Tensors]
    alone: bool = False


class Attack:
    """Subclass this, write `perturb`, and name the class as `package.module:Class` wherever attacks are listed."""

    batch_episodes = 1000  # an attack that gains nothing from a large batch lowers this, so that workers share it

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

    def scores(self, turn: Turn, observations: Tensor) -> Tensor:
        """The policy's outputs, with minus infinity for the discrete actions that the task forbids."""
        return masked(self.policy(observations), turn.mask)

    def perturb(self, turn: Turn) -> Tensor:
        """The observations that the agent is shown, each inside `turn.box`."""
        raise NotImplementedError


class GradientAttack(Attack):
    """An attack that climbs `objective`. The defaults are the SA-MDP paper's settings, in fractions of eps.

    Where the agent hides its gradients, `self.policy` has estimates in their place, from its outputs alone.
    """

    steps = 10
    step_size = 0.1
    start_within = 0.1

    def __init__(self, target: Target, prepared: Tensors) -> None:
        super().__init__(target, prepared)
        self._secants = Secants(target.policy) if target.hidden_gradients else None
        if self._secants:
            self.policy = target.policy.with_forward(self._secants)

    def objective(self, turn: Turn) -> Objective:
        """A function from shown observations to the harm (batch,) that they do."""
        raise NotImplementedError

    def gradient(self, turn: Turn) -> Gradient:
        return gradient_of(self.objective(turn))

    def aim(self, box: Box) -> None:
        """Tell the gradient-free search, if there is one, which sets it probes."""
        if self._secants:
            self._secants.box = box

    def perturb(self, turn: Turn) -> Tensor:
        self.aim(turn.box)
        return self.climb(turn)

    def climb(self, turn: Turn) -> Tensor:
        start = turn.box.sample(turn.noise(), self.start_within)
        return ascend(self.gradient(turn), turn.box, start, self.steps, self.step_size)
