"""Playing episodes under any threat and keeping them as tracks, and playing them again under the rollout's checks."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.envs import EnvFactory
from robench.envs.stepper import Array, Stepper
from robench.errors import RunError
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy, masked
from robench.rollout.episodes import Step, play
from robench.specs.threat import ThreatIdentity
from robench.storage.tracks import STATE_EVERY, FaultDetails, Outcome, Track
from robench.threats import Disturbance, Episode, Situation, Threat, Turn
from robench.threats.faults import Faults
from robench.threats.faults.model import FaultsAtWork

LARGE_OBSERVATIONS = 4096  # values. Above this, an exact perturbation of every step would take gigabytes
SMALL_OBSERVATIONS = 128  # values. Up to this they are a simulator's state, which zlib would be slow to shrink a little
PACKED_TOGETHER = 1 << 20  # bytes of observations, since each call of zlib is slow
CONTINUOUS_ROUNDING, TIE = 1e-4, 1e-5  # how far a recorded action may be from the agent's, which batches round


class Recorded(NamedTuple):
    tracks: list[Track]
    drew: bool  # whether the task or a fault drew at random after a reset


class Script(NamedTuple):
    """What it takes to play an episode again."""

    moves: Array  # the adversary's. Under the observation threat, they are what the agent is shown
    chosen: Array  # the agent's actions, to their last bits
    total: float


class DivergedError(RunError):
    """An episode that does not repeat when it is played again."""


class DrewError(DivergedError):
    """An episode that drew at random when it was played again, so that whoever planned it has seen that draw."""


def record(
    policy: Policy,
    make_env: EnvFactory,
    threat: Threat | Faults,
    attack: Any,
    episodes: Sequence[Episode],
    stochastic: bool = False,
    stepper: Stepper | None = None,
) -> Recorded:
    """Play `episodes`, and keep each as a track.

    `attack` is a `Perturber` for a `Threat`, a `Mover` for `Faults`, or None for no moves.
    """
    recording = _Recording(policy, threat, attack, episodes, stochastic)
    outcomes = play(policy, make_env, episodes, (None, recording), stochastic, record=recording.keep, stepper=stepper)
    return Recorded(recording.tracks(outcomes), recording.drew)


def play_again(
    policy: Policy,
    make_env: EnvFactory,
    threat: Threat | Faults,
    episodes: Sequence[Episode],
    scripts: Sequence[Script],
    watch: Callable[[Step], None] | None = None,
    own_actions: bool = True,
) -> list[Track]:
    """Play scripts for their tracks. Raise DivergedError unless each keeps to the budget and earns its return.

    With `own_actions`, each must also hold the actions of this agent.
    """
    replay = _Replay(policy, threat, episodes, scripts, own_actions)

    def keep(step: Step) -> None:
        replay.keep(step)
        if replay.drew:
            raise DrewError("an episode drew at random")
        if watch is not None:
            watch(step)

    try:
        outcomes = play(policy, make_env, episodes, (None, replay), record=keep)
    except DrewError:
        raise
    except RunError as error:
        raise DivergedError(str(error)) from None
    if [outcome[:2] for outcome in outcomes] != [(script.total, len(script.chosen)) for script in scripts]:
        raise DivergedError("an episode earned another return when it was played again")
    return replay.tracks(outcomes)


class _Recording(Disturbance):
    """Wraps a threat at work, and keeps all that happens. It is its own threat model, so that the rollout uses it."""

    def __init__(
        self, policy: Policy, threat: Threat | Faults, attack: Any, episodes: Sequence[Episode], stochastic: bool
    ) -> None:
        self._policy = policy
        self._threat = threat
        clean = attack is None and isinstance(threat, Threat)
        self._inner = Disturbance() if clean else threat.begin(attack, episodes)
        self.row_by_row = self._inner.row_by_row
        self._eps = torch.tensor([episode.eps for episode in episodes])
        large = math.prod(policy.observation_shape) > LARGE_OBSERVATIONS
        self._keeps_shown = not large or isinstance(threat, Threat)
        memoryless = policy.initial_state(1) is None
        draws = stochastic or policy.draws is not None
        self._simplifies = large and not draws and isinstance(policy, DiscretePolicy) and memoryless
        self._compact = large and isinstance(threat, Threat)
        self._changed: list[list[bool]] = [[] for _ in episodes]
        level = 0 if math.prod(policy.observation_shape) <= SMALL_OBSERVATIONS else 1
        self._packers = [zlib.compressobj(level) for _ in episodes]
        self._shown = [bytearray() for _ in episodes]
        self._unpacked: list[tuple[Array, Array]] = []  # of the latest steps, the rows and what they were shown
        self._unpacked_bytes = 0
        self._states: list[list[Array]] = [[] for _ in episodes]
        self._kicks: list[dict[int, Array]] = [{} for _ in episodes]  # by their time
        self._steps: list[tuple[Array, ...]] = []  # the running rows, their actions, and any details of faults
        self.drew = False

    def identity(self) -> ThreatIdentity:
        return self._threat.identity()

    def begin(self, attack: None, episodes: Sequence[Episode]) -> Disturbance:
        return self

    def configure(self, make_env: EnvFactory) -> EnvFactory:
        return self._inner.configure(make_env)

    def observe(self, situation: Situation) -> Tensor:
        if len(self._steps) % STATE_EVERY == 0:
            for row in situation.rows.tolist():
                self._states[row].append(situation.stepper.physical_state(row))
        return self._inner.observe(situation)

    def act(self, situation: Situation, actions: Tensor) -> Tensor:
        return self._inner.act(situation, actions)

    def keep(self, step: Step) -> None:
        """Keep a step that has been taken."""
        rows = step.situation.rows
        faults = self._inner if isinstance(self._inner, FaultsAtWork) else None
        columns = [rows, step.actions.numpy()]
        if self._keeps_shown:
            self._keep_shown(step)
        if self._keeps_shown and faults:
            columns += [faults.chosen, faults.moves, step.situation.observations.numpy(), step.transition.rewards]
            for row, kick in faults.kicks.items():
                self._kicks[row][len(self._steps)] = kick
        self._steps.append(tuple(columns))
        for row in rows[step.transition.ended].tolist():
            self.drew |= step.situation.stepper.drew(row) or bool(faults and faults.drew(row))

    def _keep_shown(self, step: Step) -> None:
        """Keep what each episode was shown. Of large observations, only those that were changed are kept."""
        shown = (self._simplest(step) if self._simplifies else step.shown).numpy().astype("<f4")
        rows = step.situation.rows
        if self._compact:
            changed = (shown != step.situation.observations.numpy()).reshape(len(rows), -1).any(1)
            for row, is_changed in zip(rows.tolist(), changed.tolist(), strict=True):
                self._changed[row].append(is_changed)
            rows = rows[changed]
            shown = shown[changed]
        self._unpacked.append((rows, shown))
        self._unpacked_bytes += shown.nbytes
        if self._unpacked_bytes >= PACKED_TOGETHER:
            self._pack()

    def _pack(self) -> None:
        if self._unpacked:
            rows, shown = map(np.concatenate, zip(*self._unpacked, strict=True))
            for row in np.unique(rows).tolist():
                self._shown[row] += self._packers[row].compress(shown[rows == row].tobytes())
        self._unpacked.clear()
        self._unpacked_bytes = 0

    def _simplest(self, step: Step) -> Tensor:
        """Pick the true image, or else a corner of the threat set, where that gives the same action. They pack well."""
        assert isinstance(self._threat, Threat)
        true = step.situation.observations
        if torch.equal(true, step.shown):
            return step.shown
        box = self._threat.around(true, self._eps[torch.from_numpy(step.situation.rows)])
        simplest = step.shown.clone()
        open_rows = torch.arange(len(true))
        for simpler in (true, box.step(true, step.shown - true, 1.0)):
            mask = None if step.situation.mask is None else step.situation.mask[open_rows]
            actions = self._policy.action(masked(self._policy(simpler[open_rows]), mask))
            same = (actions == step.actions[open_rows]).reshape(len(actions), -1).all(1)
            simplest[open_rows[same]] = simpler[open_rows[same]]
            open_rows = open_rows[~same]
            if not len(open_rows):
                break
        return simplest

    def tracks(self, outcomes: Sequence[Outcome]) -> list[Track]:
        """Split the steps that were kept into episodes."""
        rows, *columns = map(np.concatenate, zip(*self._steps, strict=True))
        self._pack()
        tracks = []
        for row, (total, _, truncated, success) in enumerate(outcomes):
            sent, *details = (column[rows == row] for column in columns)
            shown = bytes(self._shown[row]) + self._packers[row].flush() if self._keeps_shown else b""
            fault = self._fault_details(row, *details) if details else None
            changed = np.array(self._changed[row]) if self._compact else None
            tracks.append(Track(shown, sent, total, truncated, success, np.array(self._states[row]), fault, changed))
        return tracks

    def _fault_details(self, row: int, chosen: Array, moves: Array, true: Array, rewards: Array) -> FaultDetails:
        assert isinstance(self._threat, Faults)
        kicks = np.zeros((len(moves), max(map(len, self._kicks[row].values()), default=0)))
        for time, kick in self._kicks[row].items():
            kicks[time] = kick
        return FaultDetails(self._threat.level, self._threat.variant, chosen, moves, kicks, true, rewards)


class _Replay(_Recording):
    """A recording that is its own attack, which reads each move and each of the agent's actions from a script."""

    def __init__(
        self,
        policy: Policy,
        threat: Threat | Faults,
        episodes: Sequence[Episode],
        scripts: Sequence[Script],
        own_actions: bool,
    ) -> None:
        super().__init__(policy, threat, self, episodes, stochastic=False)
        self._moves = [script.moves for script in scripts]
        self._chosen = [script.chosen for script in scripts]
        self._own_actions = own_actions
        self._stretch = _stretch(policy)

    def _now(self, columns: Sequence[Array], rows: Sequence[int]) -> Array:
        time = len(self._steps)
        if any(time >= len(columns[row]) for row in rows):
            raise RunError("an episode went on past its recorded end")
        return np.array([columns[row][time] for row in rows])

    def perturb(self, turn: Turn) -> Tensor:
        return torch.from_numpy(self._now(self._moves, turn.rows.tolist()))

    def moves(self, time: int, situation: Situation, sensed: Array) -> Array:
        return self._now(self._moves, situation.rows.tolist())

    def observe(self, situation: Situation) -> Tensor:
        self._latest = super().observe(situation)
        return self._latest

    def act(self, situation: Situation, actions: Tensor) -> Tensor:
        recorded = torch.from_numpy(self._now(self._chosen, situation.rows.tolist()))
        if self._own_actions:
            _require_own(self._policy, self._stretch, situation, self._latest, actions, recorded)
        return super().act(situation, recorded)


def _stretch(policy: Policy) -> float:
    """The factor by which stretching a tanh over a wide action range magnifies rounding."""
    if isinstance(policy, ContinuousPolicy) and policy.squashing == "tanh":
        return max(1.0, float((policy.high - policy.low).max()) / 2)
    return 1.0


def _require_own(
    policy: Policy, stretch: float, situation: Situation, shown: Tensor, actions: Tensor, recorded: Tensor
) -> None:
    """Refuse `recorded` actions that differ from the agent's `actions` by more than another batch would make them."""
    if recorded.is_floating_point():
        own = actions.numpy()
        same = bool((abs(recorded.numpy() - own) <= CONTINUOUS_ROUNDING * (stretch + abs(own))).all())
    else:
        same = torch.equal(recorded, actions) or (policy.draws is None and _tied(policy, situation, shown, recorded))
    if not same:
        raise RunError("a recorded action is not the agent's")


def _tied(policy: Policy, situation: Situation, shown: Tensor, recorded: Tensor) -> bool:
    if not (isinstance(policy, DiscretePolicy) and all(map(policy.choices.allows, recorded.numpy()))):
        return False
    outputs, _ = policy.step(shown, situation.memory)
    behind = policy.shortfall(masked(outputs, situation.mask), recorded)
    return bool((behind <= TIE * outputs.abs().amax(1)).all())
