"""The perturbation that pushes a policy's action in a given direction, found in a few gradient steps."""

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Target
from robench.attacks.gradient import pullbacks
from robench.attacks.gradient.finite_differences import FiniteDifferences
from robench.envs.stepper import Array
from robench.policies import ContinuousPolicy, State
from robench.threats import Box

DISCRETE_STEPS = (1.0, 1.0, 0.5)  # towards one discrete action, in radii
DISCRETE_GOALS = 3  # how many of the most harmful actions are aimed at
LEAK = 1e-3  # this share of the gradient passes even where the action is at its limit


def _allowed(values: Array, mask: Tensor | None) -> Array:
    return values if mask is None else np.where(mask.numpy(), values, -np.inf)


class Pusher:
    """Call it with threat sets and directions, to get the observations that push the agent's actions that way.

    A direction (batch, actions) gives the harm of one unit of each continuous action, or of taking each discrete one.
    `reach` is how far a push tends to move the network's outputs. The slope of tanh or of clipping is taken over that
    distance, so that an action which is saturated now, but need not stay so, still has a gradient.
    """

    def __init__(self, target: Target, steps: int = 2) -> None:
        """A continuous action is pushed by this many steps to the edge of the set. The first gains nearly all."""
        self.steps = steps
        policy = target.policy.at(target.policy.initial_state(1))
        self._estimator = FiniteDifferences(policy) if target.hidden_gradients else None
        self.policy = policy = policy.with_forward(self._estimator) if self._estimator else policy
        self.outputs = pullbacks.of_policy(policy)
        if isinstance(policy, ContinuousPolicy):
            self._low, self._high = policy.low.numpy(), policy.high.numpy()
            self._before_tanh = policy.squashing == "tanh" and pullbacks.is_flat_network(policy)
            if self._before_tanh:
                self.outputs = pullbacks.of_module(policy.net)
                self._squashing = pullbacks.of_squashing(policy)

    def hold(self, memory: State | None) -> None:
        """Answer from this memory of a recurrent policy."""
        self.policy.hold(memory)

    def _squashed(self, outputs: Array) -> Array:
        """The continuous actions for what `self.outputs` gave."""
        if self._before_tanh:
            return self._squashing(outputs)[0]
        return np.asarray(np.minimum(np.maximum(outputs, self._low), self._high))

    def actions(self, shown: Tensor, mask: Tensor | None) -> Array:
        """The deterministic actions that the agent takes when it is shown these observations."""
        outputs, _ = self.outputs(shown.numpy())
        if isinstance(self.policy, ContinuousPolicy):
            return self._squashed(outputs)
        return self.policy.choices.best(_allowed(outputs, mask))

    def __call__(self, box: Box, directions: Array, mask: Tensor | None, reach: float | Array) -> Tensor:
        if self._estimator:
            self._estimator.box = box
        if not isinstance(self.policy, ContinuousPolicy):
            return self._towards_worst(box, directions, mask)
        points = box.centre
        for _ in range(self.steps):
            points = box.step(points, torch.from_numpy(self.gradient(points.numpy(), directions, reach)), 1.0)
        return points

    def gradient(self, points: Array, directions: Array, reach: float | Array) -> Array:
        """The gradient of a continuous action's harm at these observations."""
        outputs, pullback = self.outputs(points)
        ahead = reach * np.sign(directions)
        slopes = self._squashed(outputs + ahead) - self._squashed(outputs) + LEAK * ahead
        return pullback(np.abs(directions) * slopes)

    def _goals(self, gains: Array, mask: Tensor | None) -> list[Array]:
        """Mark the values to aim at, in turn: each of the most harmful alone, then the worst of every part at once."""
        choices = self.policy.choices
        most_harmful_first = (-_allowed(gains, mask)).argsort(1).T
        count = min(DISCRETE_GOALS, choices.size - len(choices.counts))
        goals = [
            (places[:, None] == np.arange(choices.size)).astype(np.float32) for places in most_harmful_first[:count]
        ]
        if len(choices.counts) > 1:
            goals.append(choices.one_hot(choices.best(_allowed(gains, mask))))
        return goals

    def _towards_worst(self, box: Box, harms: Array, mask: Tensor | None) -> Tensor:
        """Aims at each of the most harmful actions in turn, and keeps the worst that the agent then takes."""
        choices = self.policy.choices
        best = box.centre.numpy()
        taken = choices.one_hot(self.actions(box.centre, mask))
        best_harm = (harms * taken).sum(1)
        gains = harms - choices.totals(harms * taken)
        for goals in self._goals(gains, mask):
            aimed_parts = choices.totals(goals)
            wanted = np.where(aimed_parts, goals, taken)
            can_gain = ((harms * wanted).sum(1) > best_harm).any()
            points = box.centre
            for size in DISCRETE_STEPS if can_gain else ():  # up the goal's margin over the best other action
                scores, pullback = self.outputs(points.numpy())
                rivals = choices.one_hot(choices.best(np.where(goals, -np.inf, _allowed(scores, mask))))
                points = box.step(points, torch.from_numpy(pullback(goals - rivals * aimed_parts)), size)
            harm = (harms * choices.one_hot(self.actions(points, mask))).sum(1)
            gained = (harm > best_harm).reshape(-1, *[1] * (best.ndim - 1))
            best, best_harm = np.where(gained, points.numpy(), best), np.maximum(harm, best_harm)
        return torch.from_numpy(best)

    def reach(self, box: Box, rng: np.random.Generator) -> float:
        """How far pushes in random directions move a continuous policy's outputs, on average."""
        if not isinstance(self.policy, ContinuousPolicy):
            return 1.0
        shown = self(box, rng.standard_normal((len(box.centre), self.policy.actions), dtype=np.float32), None, 1.0)
        return max(1e-3, float(np.abs(self.outputs(shown.numpy())[0] - self.outputs(box.centre.numpy())[0]).mean()))
