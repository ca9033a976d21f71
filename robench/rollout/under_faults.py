"""Playing episodes under faults, and keeping each as a witness."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.envs import EnvFactory
from robench.envs.stepper import Array
from robench.errors import RunError
from robench.policies import Policy
from robench.rollout.episodes import Step, play
from robench.rollout.recording import LARGE_OBSERVATIONS, DivergedError, require_own_actions
from robench.specs.threat import ThreatIdentity
from robench.storage.tracks import Outcome
from robench.storage.witnesses import STATE_EVERY, FaultDetails, Witness
from robench.threats import Disturbance, Episode, Situation
from robench.threats.faults import Adversary, Faults
from robench.threats.faults.model import FaultsAtWork


class Faulted(NamedTuple):
    outcomes: list[Outcome]
    witnesses: list[Witness]  # none where the observations are too large to keep
    truncated: list[bool] | None  # whether each hit a step cap, if known
    drew: bool  # whether the task or a fault drew at random


class Script(NamedTuple):
    """An episode to play again: the adversary's moves, and the agent's actions to their last bits."""

    moves: Array
    chosen: Array
    total: float


def play_faults(
    policy: Policy,
    make_env: EnvFactory,
    faults: Faults,
    seeds: Sequence[int],
    adversary: Adversary | None = None,
    stochastic: bool = False,
) -> Faulted:
    return _Recording(policy, faults, seeds, adversary).run(make_env, stochastic)


def play_scripts(
    policy: Policy, make_env: EnvFactory, faults: Faults, seeds: Sequence[int], scripts: Sequence[Script]
) -> Faulted:
    """Raise DivergedError unless each holds the agent's actions and earns its return, within the faults' budgets."""
    try:
        played = _Scripted(policy, faults, seeds, scripts).run(make_env, stochastic=False)
    except RunError as error:
        raise DivergedError(str(error)) from None
    earned = [outcome[:2] for outcome in played.outcomes]
    if not played.drew and earned != [(script.total, len(script.chosen)) for script in scripts]:
        raise DivergedError("an episode earned another return when it was played again")
    return played


class _Recording(FaultsAtWork):
    """The faults at work on one batch. It is its own threat model, so that the rollout uses this very instance."""

    def __init__(self, policy: Policy, faults: Faults, seeds: Sequence[int], adversary: Adversary | None) -> None:
        self._episodes = [Episode(seed, faults.level) for seed in seeds]
        super().__init__(faults, adversary, self._episodes)
        self._policy, self._keeps = policy, np.prod(policy.observation_shape) <= LARGE_OBSERVATIONS
        self._steps: list[tuple[Array, ...]] = []
        self._states: list[list[Array]] = [[] for _ in seeds]
        self._kicks: list[dict[int, Array]] = [{} for _ in seeds]
        self._truncated, self._task_drew = [False] * len(seeds), False

    def identity(self) -> ThreatIdentity:
        return self._model.identity()

    def begin(self, attack: None, episodes: Sequence[Episode]) -> Disturbance:
        return self

    def observe(self, situation: Situation) -> Tensor:
        for row in situation.rows.tolist() if self.time % STATE_EVERY == 0 else ():
            self._states[row].append(situation.stepper.physical_state(row))
        self._shown = super().observe(situation)
        return self._shown

    def _record(self, step: Step) -> None:
        rows, after = step.situation.rows, step.transition
        for index in np.flatnonzero(after.ended).tolist():
            self._truncated[rows[index]] = bool(after.truncated[index] and not after.terminated[index])
            self._task_drew |= step.situation.stepper.drew(rows[index])
        for row in rows[self.moves.any(1)].tolist():
            if (kick := self.stacks[row].kick()) is not None:
                self._kicks[row][self.time - 1] = kick
        if self._keeps:
            tensors = step.shown, step.actions, step.situation.observations
            self._steps.append((rows, *(tensor.numpy() for tensor in tensors), self.chosen, self.moves, after.rewards))

    def run(self, make_env: EnvFactory, stochastic: bool) -> Faulted:
        outcomes = play(self._policy, make_env, self._episodes, (None, self), stochastic, record=self._record)
        witnesses = []
        if self._keeps:
            rows, *columns = map(np.concatenate, zip(*self._steps, strict=True))
            for row, outcome in enumerate(outcomes):
                witnesses.append(self._witness(row, outcome, *(column[rows == row] for column in columns)))
        return Faulted(outcomes, witnesses, self._truncated, self._task_drew or self.drew)

    def _witness(self, row: int, outcome: Outcome, *columns: Array) -> Witness:
        shown, sent, true, chosen, moves, rewards = columns
        kicks = np.zeros((outcome.length, max(map(len, self._kicks[row].values()), default=0)))
        for time, kick in self._kicks[row].items():
            kicks[time] = kick
        details = FaultDetails(self._model.level, self._model.variant, chosen, moves, kicks, true, rewards)
        seed, level = self._episodes[row]
        states = np.array(self._states[row])
        total, _, truncated, success = outcome
        return Witness(shown, sent, total, seed, level, states, details, truncated, success)


class _Replayed(NamedTuple):
    """The adversary that reads its moves from scripts."""

    scripts: Sequence[Script]

    def moves(self, time: int, situation: Situation, sensed: Array) -> Array:
        if any(time >= len(self.scripts[row].moves) for row in situation.rows):
            raise RunError("an episode went on past its recorded end")
        return np.array([self.scripts[row].moves[time] for row in situation.rows])


class _Scripted(_Recording):
    def __init__(self, policy: Policy, faults: Faults, seeds: Sequence[int], scripts: Sequence[Script]) -> None:
        super().__init__(policy, faults, seeds, _Replayed(scripts))
        self._scripts = scripts

    def act(self, situation: Situation, actions: Tensor) -> Tensor:
        recorded = torch.from_numpy(np.array([self._scripts[row].chosen[self.time] for row in situation.rows]))
        require_own_actions(self._policy, situation, self._shown, actions, recorded)
        return super().act(situation, recorded)
