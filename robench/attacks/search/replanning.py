"""The search where the task or the policy is random after the reset.

The attacker may not see future draws. So every few steps it tries some directions in copies of the simulator that
draw afresh, and holds the one whose mean return is lowest.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Attack, Target
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.search.guidance import Guidance, unit_length
from robench.envs import randomness
from robench.envs.gym_stepper import Copying, GymStepper
from robench.envs.stepper import Array, Stepper
from robench.policies import DiscretePolicy, State, masked
from robench.rollout import mask_of
from robench.threats import Turn

MAX_SEGMENT, MAX_HORIZON, MAX_CANDIDATES, MAX_DRAWS = 8, 12, 16, 16


class Effort(NamedTuple):
    """Every `segment` steps, each of the `candidates` is tried for `horizon` steps under each of the `draws`."""

    segment: int
    horizon: int
    candidates: int
    draws: int

    @classmethod
    def within(cls, steps: int, length: int, copying: Copying) -> "Effort":
        """The most that `steps` buy for an episode of about this length."""
        for segment in range(1, MAX_SEGMENT + 1):
            horizon = min(MAX_HORIZON, max(2 * segment, length // 2))
            cost = horizon + (length / 2 if copying is Copying.REPLAY else 0)
            if (branches := int(steps * segment / (length * cost))) >= 12:
                break
        if branches < 4:  # a long episode: plan less often
            segment, branches = int(np.ceil(4 * length * cost / steps)), 4
        candidates = int(np.clip(round(branches**0.5), 4, MAX_CANDIDATES))
        return cls(segment, horizon, candidates, int(np.clip(branches // candidates, 1, MAX_DRAWS)))


class Replanning(Attack):
    """`stepper` is the one that plays the real episodes. The copies use the rows behind theirs."""

    def __init__(self, target: Target, guidance: Guidance, stepper: Stepper, episodes: int, effort: Effort) -> None:
        super().__init__(target, {})
        self._guidance, self._stepper, self._effort, self._first_copy = guidance, stepper, effort, episodes
        self._push, self._time = Pusher(target), 0
        self._deviations = np.zeros((episodes, target.policy.actions), np.float32)
        self._reach: float | None = None

    def perturb(self, turn: Turn) -> Tensor:
        rows = turn.rows.numpy()
        self._push.hold(turn.memory)
        if self._reach is None:
            self._reach = self._push.reach(turn.box, turn.streams[0])
        if self._time % self._effort.segment == 0:
            with randomness.kept_global_state():
                self._deviations[rows] = self._most_harmful(turn)
            self._push.hold(turn.memory)
        self._time += 1
        return self._push(
            turn.box, self._directions(turn.box.centre.numpy(), self._deviations[rows]), turn.mask, self._reach
        )

    def _directions(self, observations: Array, deviations: Array) -> Array:
        """The best director's, if there is one, and the deviations from it."""
        directors = self._guidance.directors
        return deviations + unit_length(directors[0](observations)) if directors else deviations

    def _candidates(self, turn: Turn) -> Array:
        """Deviations (episodes, candidates, actions): none, the present one, and others in opposite pairs."""
        count, actions = self._effort.candidates, self.policy.actions
        drawn: Array = np.stack([unit_length(stream.standard_normal((count, actions))) for stream in turn.streams])
        drawn[:, 1::2] = -drawn[:, : count - 1 : 2]
        if isinstance(self.policy, DiscretePolicy) and actions <= count:
            drawn[:, :actions] = np.eye(actions)
            return 3 * drawn
        drawn[:, -1] = self._deviations[turn.rows.numpy()] / 3
        if self._guidance.directors:
            drawn[:, -2] = 0
        return 3 * drawn

    def _most_harmful(self, turn: Turn) -> Array:
        effort, policy, episodes = self._effort, self.target.policy, len(turn.rows)
        candidates, shape = self._candidates(turn), (episodes, effort.candidates, effort.draws)
        episode, candidate, draw = (index.ravel() for index in np.indices(shape))
        rows = self._first_copy + np.arange(len(episode))
        self._stepper.fork(turn.rows.numpy()[episode], rows)
        # All candidates of an episode meet the same fresh draws, so that luck does not choose among them.
        seeds = np.stack([stream.integers(2**31, size=effort.draws) for stream in turn.streams])[episode, draw].tolist()
        if isinstance(self._stepper, GymStepper):
            randomness.reseed_globals(seeds[0])
            for row, seed in zip(rows.tolist(), seeds, strict=True):
                randomness.reseed(self._stepper.envs[row], seed)
        streams = [np.random.default_rng(seed) for seed in seeds] if self.target.stochastic else []

        totals, going = np.zeros(len(rows)), np.arange(len(rows))
        observations, deviations = turn.box.centre.numpy()[episode], candidates[episode, candidate]
        mask = None if turn.mask is None else turn.mask[episode]
        memory: State | None = None if turn.memory is None else turn.memory[episode]
        for _ in range(effort.horizon):
            self._push.hold(memory)
            box = self.target.threat.around(torch.from_numpy(observations), turn.eps[episode[going]])
            shown = self._push(box, self._directions(observations, deviations[going]), mask, self._reach or 1.0)
            outputs, memory = policy.step(shown, memory)
            scores = masked(outputs, mask)
            actions = policy.sample(scores, [streams[index] for index in going]) if streams else policy.action(scores)
            step = self._stepper.step(rows[going], actions.numpy())
            totals[going] += step.rewards
            alive = np.flatnonzero(~step.ended)
            going, observations = going[alive], step.observations[alive].astype(np.float32)
            if not len(going):
                break
            mask, memory = mask_of(policy, [step.infos[i] for i in alive]), None if memory is None else memory[alive]
        if (
            self._guidance.value is not None
            and len(going)
            and self._stepper.steps_left(rows[going[0]]) > effort.horizon
        ):
            totals[going] += self._guidance.value(observations)[:, 0]
        return np.asarray(candidates[np.arange(episodes), totals.reshape(shape).mean(2).argmin(1)])
