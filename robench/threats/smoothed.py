"""The threat model of policy smoothing: one l2 budget for a whole episode, against an agent that adds noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from robench.specs.threat import ThreatIdentity
from robench.threats.model import Disturbance, Episode, Situation, Way
from robench.threats.observation import Perturbation, Perturber, Threat

ROUNDING = 1e-6  # the share of the remaining budget that is given up, so that single precision never adds to it


@dataclass(frozen=True)
class Smoothed:
    """An episode's eps bounds the l2 norm of all its perturbations together, in units of the scale.

    After the attack has chosen, Gaussian noise of `sigma` times the scale is added, and images are clipped.
    """

    threat: Threat
    sigma: float

    @property
    def per_step(self) -> Threat:
        """What one step may do with a part of the budget."""
        return replace(self.threat, norm="l2")

    def identity(self) -> ThreatIdentity:
        scale = self.threat.scale.flatten().tolist()
        return ThreatIdentity.of(f"episode l2, noise {self.sigma!r}", scale, self.threat.limits)

    @property
    def key(self) -> str:
        return f"{self.threat.key}, smoothed by {self.sigma!r}"

    def ways(self, level: float) -> list[Way]:
        """Give the one way. A certificate rests on thousands of episodes, so none is recorded."""
        return [Way(self, self.key, recorded=False)]

    def begin(self, attack: Perturber | None, episodes: Sequence[Episode]) -> Disturbance:
        """Without an attack there is only the noise. An attack's `turn.eps` is what is left of each budget."""
        return _Noise(self, _Spending(self.per_step, attack, episodes) if attack else Disturbance(), episodes)


class _Spending(Perturbation):
    def observe(self, situation: Situation) -> Tensor:
        shown, scale, rows = super().observe(situation), self._threat.scale, situation.rows.tolist()
        spent = ((shown.double() - situation.observations) / scale.where(scale > 0, 1)).flatten(1).square().sum(1)
        before = torch.from_numpy(self._eps[rows]).double()
        left = (before.square() * (1 - ROUNDING) - spent).clamp(min=0).sqrt()
        self._eps[rows] = left.where(spent > 0, before).numpy()
        return shown


class _Noise(Disturbance):
    def __init__(self, model: Smoothed, inner: Disturbance, episodes: Sequence[Episode]) -> None:
        self._inner = inner
        self._size = model.sigma * model.threat.scale
        self._threat = model.threat
        self._streams = [np.random.default_rng([episode.seed, 3]) for episode in episodes]  # that no attack is given

    def observe(self, situation: Situation) -> Tensor:
        noise = np.empty(situation.observations.shape, np.float32)
        for row, values in zip(situation.rows, noise, strict=True):
            self._streams[row].standard_normal(out=values, dtype=np.float32)
        noisy = torch.addcmul(self._inner.observe(situation), torch.from_numpy(noise), self._size)
        return self._threat.clip_(noisy)
