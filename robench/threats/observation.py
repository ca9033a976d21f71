"""The threat model of the SA-MDP paper: at every step, the agent is shown an observation within eps of the true one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from robench.errors import RunError
from robench.policies import State, Streams
from robench.specs.threat import ImagePart, Limits, ThreatIdentity
from robench.storage import files
from robench.threats.model import Disturbance, Episode, Situation, Way
from robench.threats.sets import Ball, Box, per_row


@dataclass(frozen=True)
class Turn:
    """One step of the episodes that are still running, as an attack sees it. Every field has a row for each.

    Attributes:
        box: The true observations, as its `centre`, and what may be shown in their place.
        eps: Each episode's eps.
        rows: Each episode's position in the batch as it began.
        streams: Each episode's own NumPy generator. Draw from these, so that runs repeat.
        mask: The discrete actions (batch, actions) that the task allows now, or None if it allows all.
        snapshot: A function from a row to the state of its simulator, for `robench.envs.snapshots.restore`.
        memory: A recurrent policy's memory before this step.
    """

    box: Box
    eps: Tensor
    rows: Tensor
    streams: Streams
    mask: Tensor | None = None
    snapshot: Callable[[int], bytes] | None = None
    memory: State | None = None

    def noise(self) -> Tensor:
        """Uniform in ±1, shaped like the observations, each row from its episode's own stream."""
        noise = np.empty(self.box.centre.shape, np.float32)
        for stream, row in zip(self.streams, noise, strict=True):
            stream.random(out=row, dtype=np.float32)
        return torch.from_numpy(noise * 2 - 1)


class Perturber(Protocol):
    def perturb(self, turn: Turn) -> Tensor:
        """The observations that the agent is shown, each inside `turn.box`."""


@dataclass(frozen=True)
class Threat:
    """The change, in units of `scale`, has a `norm` of at most eps. Images also stay within their `limits`."""

    scale: Tensor
    limits: Limits | None = None
    norm: str = "linf"

    @classmethod
    def of(
        cls,
        scale: Sequence[float],
        shape: Sequence[int],
        limits: Limits | None,
        device: torch.device | None = None,
        norm: str = "linf",
    ) -> Self:
        """For observations of `shape`, from one scale for all their coordinates or one for each."""
        values = torch.tensor(scale, device=device)
        return cls(values.reshape(tuple(shape)) if len(values) > 1 else values, limits, norm)

    def to(self, device: str) -> Self:
        return replace(self, scale=self.scale.to(device))

    def around(self, observations: Tensor, eps: Tensor | float) -> Box:
        """The sets around a batch of observations, with one eps for all or one for each row."""
        return self.within(observations, self.radius(observations, eps))

    def radius(self, observations: Tensor, eps: Tensor | float) -> Tensor:
        """How far each coordinate of such a batch may move."""
        return per_row(torch.as_tensor(eps).to(observations), observations) * self.scale

    def within(self, observations: Tensor, radius: Tensor) -> Box:
        """The sets of this `radius` around a batch of observations."""
        lower = self.clip_(observations - radius)
        upper = self.clip_(observations + radius)
        return (Ball if self.norm == "l2" else Box)(observations, radius, lower, upper)

    def clip_(self, observations: Tensor) -> Tensor:
        """Hold the images in a batch of observations to their range, in place."""
        match self.limits:
            case (int() | float() as low, int() | float() as high):
                observations.clamp_(low, high)
            case parts:
                for part in parts or ():
                    assert isinstance(part, ImagePart)
                    observations[..., part.start : part.stop].clamp_(0, part.high)
        return observations

    def identity(self) -> ThreatIdentity:
        return ThreatIdentity.of(self.norm, self.scale.flatten().tolist(), self.limits)

    @cached_property
    def key(self) -> str:
        return files.digest(self.identity())

    def ways(self, level: float) -> list[Way]:
        """Give the one way. Each episode carries its own eps, so all levels can share a batch."""
        return [Way(self, self.key)]

    def begin(self, attack: Perturber, episodes: Sequence[Episode]) -> Disturbance:
        return Perturbation(self, attack, episodes)


class Perturbation(Disturbance):
    def __init__(self, threat: Threat, attack: Perturber, episodes: Sequence[Episode]) -> None:
        self._threat, self._attack = threat, attack
        self._eps = torch.tensor([episode.eps for episode in episodes]).numpy()
        self._streams = [np.random.default_rng([episode.seed, 1]) for episode in episodes]
        self.row_by_row = getattr(attack, "exact", False)
        self._radius_eps = b""  # the bytes of the eps for which `_radius` holds

    def observe(self, situation: Situation) -> Tensor:
        """The attack gets copies of everything, so that it cannot widen the set that it is checked against."""
        rows, mask, memory = situation.rows.tolist(), situation.mask, situation.memory
        eps = self._eps[situation.rows]
        if eps.tobytes() != self._radius_eps:
            self._radius = self._threat.radius(situation.observations, torch.from_numpy(eps))
            self._radius_eps = eps.tobytes()
        allowed = self._threat.within(situation.observations, self._radius)
        turn = Turn(
            allowed.clone(),
            torch.from_numpy(eps),
            torch.from_numpy(situation.rows.copy()),
            [self._streams[row] for row in rows],
            None if mask is None else mask.clone(),
            lambda index: situation.stepper.snapshot(rows[index]),
            None if memory is None else memory.clone(),
        )
        if memory is not None and hasattr(self._attack, "hold"):
            self._attack.hold(turn.memory)
        shown = self._attack.perturb(turn)
        if not isinstance(shown, Tensor) or not allowed.contains(shown):
            raise RunError("the attack left its budget; it must return a tensor inside turn.box (see Box.project)")
        return shown.detach().float()
