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
    """An agent under a threat, as every attack is given it.

    Attributes:
        agent: The agent. Its `make_env()` gives a new environment of its task.
        threat: The `scale` and `norm`. Its `around(observations, eps)` gives a `Box`.
        action_scale: The unit of each continuous action, or None for discrete ones.
        eps: The values above zero that the run plays.
        budget: The settings of the run's budget, such as `pgd_steps`.
        stochastic: Whether the agent's actions are sampled.
        hidden_gradients: Whether the policy's gradients were found to be useless.
        shipped_eps: A wider grid, for which the agent ships its tuned attacks.
    """

    agent: Agent
    threat: Threat
    action_scale: Tensor | None
    eps: tuple[float, ...]
    budget: Budget
    stochastic: bool = False
    hidden_gradients: bool = False
    shipped_eps: tuple[float, ...] = ()

    @property
    def policy(self) -> Policy:
        """The agent's policy."""
        return self.agent.policy

    @property
    def played_eps(self) -> tuple[float, ...]:
        """Another name for `eps`."""
        return self.eps

    @property
    def settings(self) -> list[object]:
        """The threat, eps and the action mode as JSON values, for a `Stage` that plays attacked episodes."""
        settings: list[object] = [self.threat.scale.tolist(), self.eps, self.stochastic]
        if self.threat.norm != "linf" or self.threat.limits is not None:  # defaults vanish, so that stored keys hold
            settings += [self.threat.norm, self.threat.limits]
        if self.hidden_gradients:  # what was tuned along the policy's own gradients must not be used again
            settings.append("hidden gradients")
        return settings


COST = "cost."  # a prepared tensor whose name begins so counts the simulator steps of a stage, or a part of one


class Stage(NamedTuple):
    """One step of an attack's preparation.

    Its result is cached under the agent, the task, the earlier stages and `settings`. Attacks with a stage in common
    prepare it once.

    Args:
        name: The start of its file's name, and its name in `costs.csv`.
        settings: Everything else that the result depends on, as JSON values.
        run: A function from the `Target` and the earlier stages' tensors to a dict of the tensors that it adds.
        alone: Whether it needs no earlier stage. If that holds for all of an attack's stages, they get no tensors,
            and run side by side.
    """

    name: str
    settings: object
    run: Callable[[Target, Tensors], Tensors]
    alone: bool = False

    @property
    def independent(self) -> bool:
        """Another name for `alone`."""
        return self.alone


class Attack:
    """The base class of attacks. Subclass it and write `perturb`.

    Name the subclass as `package.module:Class` wherever attacks are listed. robench makes an instance for each batch of
    episodes, whose `self.policy` is the agent's.

    Args:
        target: The agent and its threat.
        prepared: The tensors that its `stages` gave, by name.

    Attributes:
        batch_episodes: The most episodes in a batch. An attack that gains nothing from a large batch lowers this, so
            that the workers share its episodes.
    """

    batch_episodes = 1000

    def __init__(self, target: Target, prepared: Tensors) -> None:
        self.target, self.prepared = target, prepared
        self.policy = target.policy.at(target.policy.initial_state(1))

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        """Why the attack cannot apply, or None if it can. The reason goes into the leaderboard.

        Args:
            target: The agent and its threat.
        """
        return None

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        """Another name for `why_not_applicable`. robench asks this one, so a subclass may override either.

        Args:
            target: The agent and its threat.
        """
        return cls.why_not_applicable(target)

    @classmethod
    def strength(cls, budget: Budget) -> object:
        """The part of `budget` that the attack depends on. Where it differs, `full` plays the attack both ways.

        Args:
            budget: The settings of one of the suite's budgets.
        """
        return None

    def hold(self, memory: State | None) -> None:
        """The rollout calls this before each turn of a recurrent agent, so that `self.policy` has its memory.

        Args:
            memory: The agent's memory before this turn, with a row for each episode.
        """
        self.policy.hold(memory)

    @classmethod
    def stages(cls, target: Target) -> Sequence[Stage]:
        """What the attack has to learn first, as a list of `Stage`. By default nothing.

        Args:
            target: The agent and its threat.
        """
        return ()

    def scores(self, turn: Turn, observations: Tensor) -> Tensor:
        """The policy's outputs, with minus infinity for the discrete actions that the task forbids.

        Args:
            turn: The current step of the running episodes.
            observations: A batch with a row for each of the turn's episodes.
        """
        return masked(self.policy(observations), turn.mask)

    def perturb(self, turn: Turn) -> Tensor:
        """The observations that the agent is shown, each inside `turn.box`.

        Args:
            turn: The current step of the running episodes.
        """
        raise NotImplementedError


class GradientAttack(Attack):
    """An attack by projected gradient ascent. Subclass it and write `objective`.

    The defaults are the SA-MDP paper's settings. Where the agent hides its gradients, `self.policy` has estimates in
    their place, from its outputs alone.

    Args:
        target: The agent and its threat.
        prepared: The tensors that its `stages` gave, by name.

    Attributes:
        steps: How many gradient steps to take in each turn.
        step_size: The length of each, as a share of eps.
        start_within: The share of eps within which the random start lies.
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
        """A function from shown observations to the harm (batch,) that they do.

        Args:
            turn: The current step of the running episodes.
        """
        raise NotImplementedError

    def gradient(self, turn: Turn) -> Gradient:
        """A function from shown observations to the gradient of `objective`; by default from autograd.

        Args:
            turn: The current step of the running episodes.
        """
        return gradient_of(self.objective(turn))

    def aim(self, box: Box) -> None:
        """Tell the gradient estimator, if there is one, which sets it probes.

        Args:
            box: The turn's threat sets.
        """
        if self._estimator:
            self._estimator.box = box

    def perturb(self, turn: Turn) -> Tensor:
        self.aim(turn.box)
        return self.climb(turn)

    def climb(self, turn: Turn) -> Tensor:
        """The observations at the end of the ascent. Override it for another optimiser.

        Args:
            turn: The current step of the running episodes.
        """
        start = turn.box.sample(turn.noise(), self.start_within)
        return ascend(self.gradient(turn), turn.box, start, self.steps, self.step_size)
