"""What a threat model must offer, so that the rollout can play episodes under it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from robench.envs import EnvFactory
from robench.envs.stepper import Array, Stepper
from robench.policies import State
from robench.specs.threat import ThreatIdentity


class Episode(NamedTuple):
    seed: int
    eps: float = 0.0


class Situation(NamedTuple):
    """One step of the episodes that are still running."""

    rows: Array  # each episode's position in the batch as it began, which is its row of the stepper
    observations: Tensor  # the true ones
    mask: Tensor | None  # the discrete actions that the task allows now
    memory: State | None  # the policy's, before this step
    stepper: Stepper


class Disturbance:
    """A threat at work on one batch of episodes. It enforces its own budget. This base class changes nothing."""

    row_by_row = False  # whether the policy must be run on each row alone, so that no last bit depends on the batch

    def configure(self, make_env: EnvFactory) -> EnvFactory:
        """The task in which the episodes are played, whose dynamics may differ."""
        return make_env

    def observe(self, situation: Situation) -> Tensor:
        """The observations that the agent is shown."""
        return situation.observations

    def act(self, situation: Situation, actions: Tensor) -> Tensor:
        """The actions that reach the task, given those that the agent chose."""
        return actions


class ThreatModel(Protocol):
    def identity(self) -> ThreatIdentity:
        """Equal for two threats that allow the same."""

    def begin(self, attack: Any, episodes: Sequence[Episode]) -> Disturbance:
        """The disturbance of `episodes`, in which `attack` makes whatever choices the threat leaves open."""


class Way(NamedTuple):
    """One way in which a threat can go wrong at a level, such as "heavier" for a change in mass."""

    model: Any  # the `ThreatModel` that plays it
    key: str  # differs between any two models that play differently. Levels with one key can share a batch
    steered: bool = True  # whether it leaves an adversary anything to choose
    remark: str = ""  # what tables call it
    recorded: bool = True  # whether its episodes are kept as tracks, for witnesses and for the search to start from


class PlayableThreat(Protocol):
    """A threat as a cell holds it: an eps ball, a fault, a whole data sheet, or smoothing's budget for an episode."""

    @property
    def key(self) -> str:
        """Equal for two threats that allow the same, at any level."""

    def ways(self, level: float) -> Sequence[Way]:
        """List the ways to play it at `level`. The one with the lowest mean return counts."""
