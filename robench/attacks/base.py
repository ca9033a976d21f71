"""What an attack is given, and what it must offer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from robench.ascent import Gradient, Objective, ascend, gradient_of
from robench.attacks.gradient.finite_differences import FiniteDifferences
from robench.nn.weights import Tensors
from robench.policies import Policy, State, masked
from robench.specs.suite import Budget
from robench.threats import Box, Threat, Turn
from robench.zoo import Agent


@dataclass(frozen=True)
class Target:
    """An agent under a threat, as every attack is given it."""

    agent: Agent
    threat: Threat
    action_scale: Tensor | None  # the unit of each continuous action
    eps: tuple[float, ...]  # the values above zero that the run plays
    budget: Budget
    stochastic: bool = False  # whether the agent's actions are sampled
    hidden_gradients: bool = False
    shipped_eps: tuple[float, ...] = ()  # a wider grid, for which the agent ships its tuned attacks

    @property
    def policy(self) -> Policy:
        return self.agent.policy

    @property
    def played_eps(self) -> tuple[float, ...]:
        """The older name of `eps`."""
        return self.eps

    @property
    def settings(self) -> list[object]:
        """The threat, eps and the action mode as JSON values, for a `Stage` that plays attacked episodes."""
        settings: list[object] = [self.threat.scale.tolist(), self.eps, self.stochastic]
        if self.threat.norm != "linf" or self.threat.limits is not None:  # defaults vanish, so that stored keys hold
            settings += [self.threat.norm, self.threat.limits]
        return settings


COST = "cost."  # a prepared tensor whose name begins so counts the simulator steps of a stage, or a part of one


class Stage(NamedTuple):
    """One step of an attack's preparation. `run` gets the tensors of the stages before, and adds its own.

    The result is cached under the agent, the task, the earlier stages and `settings`, which must therefore hold
    (as JSON values) everything else that it depends on. Attacks with a stage in common prepare it once.
    If all of an attack's stages are independent (`alone=True`), they get no tensors, and run side by side.
    """

    name: str
    settings: object
    run: Callable[[Target, Tensors], Tensors]
    alone: bool = False

    @property
    def independent(self) -> bool:
        return self.alone


class Attack:
    """Subclass this, write `perturb`, and name the class as `package.module:Class` wherever attacks are listed."""

    batch_episodes = 1000  # an attack that gains nothing from a large batch lowers this, so that workers share it

    def __init__(self, target: Target, prepared: Tensors) -> None:
        self.target, self.prepared = target, prepared
        self.policy = target.policy.at(target.policy.initial_state(1))

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        """Why the attack cannot apply to `target`, if it cannot."""
        return None

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        """The older name of `why_not_applicable`. robench asks this one, so a subclass may override either."""
        return cls.why_not_applicable(target)

    @classmethod
    def strength(cls, budget: Budget) -> object:
        """The part of `budget` that the attack depends on. Where it differs, `full` plays the attack both ways."""
        return None

    def hold(self, memory: State | None) -> None:
        """The rollout calls this before each turn of a recurrent agent, so that `self.policy` has its memory."""
        self.policy.hold(memory)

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
        self._estimator = FiniteDifferences(self.policy) if target.hidden_gradients else None
        if self._estimator:
            self.policy = self.policy.with_forward(self._estimator)

    def objective(self, turn: Turn) -> Objective:
        """A function from shown observations to the harm (batch,) that they do."""
        raise NotImplementedError

    def gradient(self, turn: Turn) -> Gradient:
        return gradient_of(self.objective(turn))

    def aim(self, box: Box) -> None:
        """Tell the gradient estimator, if there is one, which sets it probes."""
        if self._estimator:
            self._estimator.box = box

    def perturb(self, turn: Turn) -> Tensor:
        self.aim(turn.box)
        return self.climb(turn)

    def climb(self, turn: Turn) -> Tensor:
        start = turn.box.sample(turn.noise(), self.start_within)
        return ascend(self.gradient(turn), turn.box, start, self.steps, self.step_size)
