"""A linear director, found by the cross-entropy method.

A director maps the true state to the direction in which to push the agent's action. Each candidate here is judged by a
whole episode, so the method finds strategies that end an episode early.
"""

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.gradient.pullbacks import Array
from robench.attacks.learned.learner import Learner
from robench.nn.weights import Tensors

ENVS, ROUNDS = 24, 32  # one call of `advance` takes this many steps in each environment
GENERATION, ELITE = 24, 8  # after each generation of candidates, the distribution is fitted to the most harmful
REMEMBERED = 48  # the latest candidates, among which the elite is chosen
LEAST_SPREAD = (0.3, 0.05)  # added to the elite's standard deviation, at the start and at the end of training
BIAS = 2.0  # the constant input, beside the standardised state
PATIENCE = 1.5  # an episode is broken off at this many times the elite's highest return, if that is positive


class DirectorSearch(Learner):
    """Each environment plays one candidate, and draws the next once that episode has ended or is hopeless."""

    def __init__(self, target: Target, eps: float, rng: np.random.Generator) -> None:
        super().__init__(target, eps, rng, ENVS)
        shape = len(self.mean) + 1, target.policy.actions
        self.centre, self.spread = np.zeros(shape, np.float32), np.ones(shape, np.float32)
        self.candidates = rng.standard_normal((ENVS, *shape), dtype=np.float32)
        self.totals, self.hopeless_return = np.zeros(ENVS), np.inf
        self.played: list[tuple[float, Array]] = []  # the return and the weights of each recent candidate

    def tensors(self) -> Tensors:
        """The distribution's mean, or the best candidate so far until a generation is complete."""
        scored = self.played or zip(self.totals, self.candidates, strict=True)
        _, best = min(scored, key=lambda pair: pair[0])
        weights = torch.tensor(self.centre if self.centre.any() else best)
        return super().tensors() | {"director.weight0": weights[:-1], "director.bias0": BIAS * weights[-1]}

    def advance(self, done: float) -> None:
        collector = self.collector
        for _ in range(ROUNDS):
            box, mask = self.situation()
            inputs = self.inputs(collector.observations)[:, None]
            directions = (inputs @ self.candidates[:, :-1])[:, 0] + BIAS * self.candidates[:, -1]
            shown = self.push(box, directions, mask, self.reach)
            step = collector.step(self.push.actions(shown, mask), shown)
            self.totals += step["rewards"]
            for row in np.flatnonzero(step["ended"] | (self.totals > self.hopeless_return)).tolist():
                if not step["ended"][row]:
                    collector.restart(row)
                self._next_candidate(row, done)

    def _next_candidate(self, row: int, done: float) -> None:
        """Score the candidate of environment `row`, refit the distribution if a generation is complete, and draw."""
        self.played.append((self.totals[row], self.candidates[row].copy()))
        if len(self.played) % GENERATION == 0:
            self.played = self.played[-REMEMBERED:]
            totals, elite = zip(*sorted(self.played, key=lambda pair: pair[0])[:ELITE], strict=True)
            least = LEAST_SPREAD[0] * (LEAST_SPREAD[1] / LEAST_SPREAD[0]) ** done
            self.centre, self.spread = np.mean(elite, axis=0), np.std(elite, axis=0) + np.float32(least)
            self.hopeless_return = PATIENCE * totals[-1] if totals[-1] > 0 else np.inf
        self.candidates[row] = self.centre + self.spread * self.rng.standard_normal(self.centre.shape)
        self.totals[row] = 0
