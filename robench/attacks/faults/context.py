"""The simulator search's sweeps, with faults in the place of the observation attack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from robench.attacks.faults.aim import Aim
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.context import Context
from robench.envs.stepper import Array, Transition
from robench.threats.faults import Faults, Stack


@dataclass
class FaultContext(Context):
    """Each row of the stepper has faults of its own, which are copied with it. Paths hold moves as their `shown`."""

    faults: Faults
    aim: Aim
    offsets: Array | None = None  # one for each row, in place of that of its seed's worst episode

    fits_guidance = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rationed = math.isfinite(self.faults.stack(0).savings)
        self._stacks: dict[int, Stack] = {}

    @property
    def direction_size(self) -> int:
        return self.aim.size

    def start(self, seeds: Sequence[int], boost: float) -> Transition:
        self._stacks = {row: self.faults.stack(self.seeds[seed], boost) for row, seed in enumerate(seeds)}
        return super().start(seeds, boost)

    def fork(self, sources: Array, copies: Array) -> None:
        super().fork(sources, copies)
        for source, row in zip(sources.tolist(), copies.tolist(), strict=True):
            self._stacks[row] = self._stacks[source].copy()

    def savings(self, rows: Array) -> Array:
        return np.array([self._stacks[row].savings for row in rows.tolist()])

    def advance(
        self, branches: Branches, directions: Array, time: int, boost: float, full_pushes: bool
    ) -> tuple[Array, Array, Transition]:
        rows, masks = branches.rows.tolist(), branches.masks
        stacks = [self._stacks[row] for row in rows]
        sensed = np.array([stack.sense(true) for stack, true in zip(stacks, branches.observations, strict=True)])
        moves = self._moves(branches, sensed, directions, time, boost)
        shown = np.array([stack.mislead(*own) for stack, *own in zip(stacks, sensed, moves, strict=True)], np.float32)
        if self.rationed:  # a path's directions guide others, so it must not seem to push where it could not
            directions *= self.aim.moved(moves)[:, None]
        self.push.hold(branches.memory)
        chosen = self.push.actions(torch.from_numpy(shown), masks)
        if branches.memory is not None:
            _, branches.memory = self.target.policy.step(torch.from_numpy(shown), branches.memory)
        sent = np.empty_like(chosen)
        for index, stack in enumerate(stacks):
            sent[index] = stack.act(chosen[index, ...], None if masks is None else masks[index].numpy())
            if (kick := stack.kick()) is not None:
                self.stepper.kick(rows[index], kick)
        return moves, chosen, self.stepper.step(branches.rows, sent)

    def _moves(self, branches: Branches, sensed: Array, directions: Array, time: int, boost: float) -> Array:
        moves = self.aim(sensed, directions, branches.masks, branches.memory, boost) * branches.strengths[:, None]
        for index in np.flatnonzero(branches.leads == Lead.EXACT).tolist():
            if time < len((path := self.worst[branches.seeds[index]]).rewards):
                moves[index] = path.shown[time]
        if time == 0:  # an offset holds from here on
            held = np.array([self.worst[seed].shown[0] for seed in branches.seeds])
            offsets = held if self.offsets is None else self.offsets[branches.rows]
            moves = np.where(self.aim.largest_offset > 0, offsets, moves)
        return np.asarray(moves, np.float32)
