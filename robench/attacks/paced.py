"""Spending one budget over a whole episode: a gradient attack picks the directions, and a pace picks the steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robench.attacks.base import GradientAttack
from robench.threats import Episode, Turn


class Pace(NamedTuple):
    """The budget goes in equal `pieces` to the first steps whose urgency is at least `threshold`.

    A step's urgency is the length of the attack's gradient, in units of the scale, at a random point within `radius`
    of it. A distance's gradient grows with that radius, so a threshold holds only for the radius it was found with.
    """

    pieces: int
    threshold: float = 0.0
    radius: float = 0.0

    def describe(self) -> str:
        return f"{self.pieces} {'urgent' if self.threshold else 'first'} step{'s' * (self.pieces > 1)}"


class Paced:
    """An attack for `threats.smoothed.Smoothed`. The threat of `attack`'s target must be that model's `per_step`."""

    def __init__(self, attack: GradientAttack, pace: Pace, episodes: Sequence[Episode]) -> None:
        self.attack, self.pace = attack, pace
        self.urgencies: list[Tensor] = []  # of every step at which one was needed
        self._sizes = torch.tensor([episode.eps / math.sqrt(pace.pieces) for episode in episodes])
        self._pieces_left = torch.full([len(episodes)], pace.pieces)

    def perturb(self, turn: Turn) -> Tensor:
        shown, chosen = turn.box.centre.clone(), (self._pieces_left[turn.rows] > 0).nonzero()[:, 0]
        if len(chosen) and self.pace.threshold:
            radii = turn.eps.new_full([len(chosen)], self.pace.radius)
            self.urgencies.append(self._urgency(self._begin(turn, chosen, radii)))
            chosen = chosen[self.urgencies[-1] >= self.pace.threshold]
        if len(chosen):
            piece = torch.minimum(self._sizes[turn.rows[chosen]], turn.eps[chosen])
            shown[chosen] = turn.box[chosen].project(self.attack.perturb(self._begin(turn, chosen, piece)).detach())
            self._pieces_left[turn.rows[chosen]] -= 1
        return shown

    def _urgency(self, turn: Turn) -> Tensor:
        """The gradient is taken at a random point of the ball, since that of a distance vanishes at the centre."""
        self.attack.aim(turn.box)
        gradient = self.attack.gradient(turn)(turn.box.sample(turn.noise()))
        return (gradient.double() * self.attack.target.threat.scale).flatten(1).square().sum(1).sqrt()

    def _begin(self, turn: Turn, chosen: Tensor, eps: Tensor) -> Turn:
        """The turn of the `chosen` rows, with a ball of `eps` each. The attack is given their memory."""
        rows, memory = turn.rows[chosen], None if turn.memory is None else turn.memory[chosen]
        self.attack.hold(memory)
        return Turn(
            self.attack.target.threat.around(turn.box.centre[chosen], eps),
            eps,
            rows,
            [turn.streams[index] for index in chosen.tolist()],
            None if turn.mask is None else turn.mask[chosen],
            memory=memory,
        )
