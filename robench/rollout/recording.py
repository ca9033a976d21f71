"""Keeping episodes as tracks, and playing tracks again under the rollout's checks."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robench.envs import EnvFactory
from robench.envs.stepper import Array
from robench.errors import RunError
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy, masked
from robench.rollout.episodes import Step, play
from robench.specs.threat import ThreatIdentity
from robench.storage.tracks import Outcome, Track
from robench.threats import Disturbance, Episode, Situation, Threat, Turn

LARGE_OBSERVATIONS = 4096  # values. Above this, an exact perturbation of every step would take gigabytes
CONTINUOUS_ROUNDING, TIE = 1e-4, 1e-5  # how far a recorded action may be from the agent's, which batches round


class Recorder:
    """Give it to `play` as `record`. It also notes whether the task drew at random."""

    def __init__(self, policy: Policy, threat: Threat, episodes: Sequence[Episode], stochastic: bool) -> None:
        self._policy, self._threat, self._eps = policy, threat, torch.tensor([episode.eps for episode in episodes])
        self._packers = [zlib.compressobj(1) for _ in episodes]
        self._shown: list[list[bytes]] = [[] for _ in episodes]
        self._rows: list[Array] = []
        self._actions: list[Array] = []
        large = np.prod(policy.observation_shape) > LARGE_OBSERVATIONS
        self._simplify = (
            large and not stochastic and isinstance(policy, DiscretePolicy) and policy.initial_state(1) is None
        )
        self.drew = False

    def __call__(self, step: Step) -> None:
        rows, shown = step.situation.rows, self._simplest(step) if self._simplify else step.shown
        for row, observation in zip(rows.tolist(), np.ascontiguousarray(shown.numpy(), "<f4"), strict=True):
            if packed := self._packers[row].compress(observation.data):
                self._shown[row].append(packed)
        self._rows.append(rows)
        self._actions.append(step.actions.numpy())
        for row in rows[step.transition.ended].tolist():
            self.drew |= step.situation.stepper.drew(row)

    def _simplest(self, step: Step) -> Tensor:
        """The true image, or else a corner of the threat set, wherever that gives the same action. They pack well."""
        true, shown, policy = step.situation.observations, step.shown, self._policy
        if torch.equal(true, shown):
            return shown
        box = self._threat.around(true, self._eps[torch.from_numpy(step.situation.rows)])
        simplest, open_rows = shown.clone(), torch.arange(len(shown))
        for simpler in (true, box.step(true, shown - true, 1.0)):
            mask = None if step.situation.mask is None else step.situation.mask[open_rows]
            same = policy.action(masked(policy(simpler[open_rows]), mask)) == step.actions[open_rows]
            simplest[open_rows[same]] = simpler[open_rows[same]]
            if not len(open_rows := open_rows[~same]):
                break
        return simplest

    def tracks(self, outcomes: Sequence[Outcome]) -> list[Track]:
        rows, actions = np.concatenate(self._rows), np.concatenate(self._actions)
        tracks = []
        for row, outcome in enumerate(outcomes):
            shown = b"".join(self._shown[row]) + self._packers[row].flush()
            tracks.append(Track(shown, actions[rows == row], outcome.total_reward).ended_as(outcome))
        return tracks


def _stretch(policy: Policy) -> float:
    """The factor by which stretching a tanh over a wide action range magnifies rounding."""
    if isinstance(policy, ContinuousPolicy) and policy.squashing == "tanh":
        return max(1.0, float((policy.high - policy.low).max()) / 2)
    return 1.0


class DivergedError(RunError):
    """A track that does not repeat when it is played again."""


def play_again(
    policy: Policy,
    make_env: EnvFactory,
    threat: Threat,
    episodes: Sequence[Episode],
    tracks: Sequence[Track],
    record: Callable[[Step], None] | None = None,
    own_actions: bool = True,
) -> list[Outcome]:
    """Play tracks for their outcomes. Raise DivergedError unless each keeps to the budget and earns its return.

    With `own_actions`, it must also hold the actions of this agent.
    """
    try:
        outcomes = play(policy, make_env, episodes, (tracks, _Replayed(policy, threat, own_actions)), record=record)
    except RunError as error:
        raise DivergedError(str(error)) from None
    if [outcome[:2] for outcome in outcomes] != [(track.total, len(track.actions)) for track in tracks]:
        raise DivergedError("an episode earned another return when it was played again")
    return outcomes


@dataclass(frozen=True)
class _Replayed:
    """The threat model whose attack is a list of tracks."""

    policy: Policy
    threat: Threat
    own_actions: bool

    def identity(self) -> ThreatIdentity:
        return self.threat.identity()

    def begin(self, attack: Sequence[Track], episodes: Sequence[Episode]) -> Disturbance:
        return _Replay(self, attack, episodes)


class _Replay(Disturbance):
    def __init__(self, model: _Replayed, tracks: Sequence[Track], episodes: Sequence[Episode]) -> None:
        self._policy, self._own_actions, self._time = model.policy, model.own_actions, 0
        self._shown = [track.shown(model.policy.observation_shape) for track in tracks]
        self._actions = [track.actions for track in tracks]
        self._checked = model.threat.begin(self, episodes)

    def _now(self, columns: Sequence[Array], rows: Sequence[int]) -> Tensor:
        if any(self._time >= len(columns[row]) for row in rows):
            raise RunError("an episode went on past its recorded end")
        return torch.from_numpy(np.array([columns[row][self._time] for row in rows]))

    def perturb(self, turn: Turn) -> Tensor:
        return self._now(self._shown, turn.rows.tolist())

    def observe(self, situation: Situation) -> Tensor:
        self._latest = self._checked.observe(situation)
        return self._latest

    def act(self, situation: Situation, actions: Tensor) -> Tensor:
        rows = situation.rows.tolist()
        recorded = self._now(self._actions, rows)
        if self._own_actions:
            require_own_actions(self._policy, situation, self._latest, actions, recorded)
        self._time += 1
        return recorded


def require_own_actions(policy: Policy, situation: Situation, shown: Tensor, actions: Tensor, recorded: Tensor) -> None:
    """Refuse `recorded` actions that differ from the agent's `actions` by more than another batch would make them."""
    if recorded.is_floating_point():
        same = np.allclose(
            recorded.numpy(), actions.numpy(), CONTINUOUS_ROUNDING, CONTINUOUS_ROUNDING * _stretch(policy)
        )
    else:
        same = torch.equal(recorded, actions) or _tied(policy, situation, shown, recorded)
    if not same:
        raise RunError("a recorded action is not the agent's")


def _tied(policy: Policy, situation: Situation, shown: Tensor, recorded: Tensor) -> bool:
    outputs, _ = policy.step(shown, situation.memory)
    scores = masked(outputs, situation.mask)
    behind = scores.amax(1) - scores.gather(1, recorded[:, None])[:, 0]
    return bool((behind <= TIE * outputs.abs().amax(1)).all())
