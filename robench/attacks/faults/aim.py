"""From a direction in which to disturb the agent, to the moves of an adversary's faults.

A direction has an entry for each action, if any fault reaches sensors or motors, and then one for each way in which the
body can be kicked. A direction of zero makes no move.
"""

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Target
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.search.guidance import unit_length
from robench.envs.stepper import Array
from robench.policies import DiscretePolicy, State
from robench.storage.witnesses import FaultDetails
from robench.threats import Box
from robench.threats.faults import Reach, Stack


class Aim:
    """`states` are some of the agent's usual ones."""

    def __init__(self, target: Target, stack: Stack, states: Array, rng: np.random.Generator) -> None:
        self._policy, self._states, self._move_size = target.policy, states, stack.move_size
        steered = [
            (fault, place) for fault, place in zip(stack.chosen, stack.places, strict=True) if not fault.at_random
        ]
        self._parts = {
            reach: [(place, fault.limits) for fault, place in steered if fault.reaches is reach] for reach in Reach
        }
        self.actions = target.policy.actions if self._parts[Reach.SENSORS] or self._parts[Reach.MOTORS] else 0
        self.size = self.actions + max((len(limits) for _, limits in self._parts[Reach.BODY]), default=0)
        self.largest_offset = self._laid_out(Reach.OFFSET, np.ones((1, states[0].size), np.float32))[0]
        self._push = Pusher(target, steps=2 if target.hidden_gradients else 1)
        self._push.hold(target.policy.initial_state(len(states)))
        self._radius = {
            reach: sum((limits for _, limits in self._parts[reach]), np.zeros(states[0].size, np.float32))
            for reach in (Reach.SENSORS, Reach.OFFSET)
        }
        self._effect = {reach: self._push.reach(self._box(reach, states), rng) for reach in self._radius}

    def _box(self, reach: Reach, observations: Array, boost: float = 1.0) -> Box:
        radius = boost * self._radius[reach].reshape(observations.shape[1:])
        return Box.around(torch.tensor(observations), torch.from_numpy(radius))

    def _laid_out(self, reach: Reach, shares: Array) -> Array:
        """Moves that give the faults of this `reach` these shares of their limits, and the others nothing."""
        moves = np.zeros((len(shares), self._move_size), np.float32)
        for place, limits in self._parts[reach]:
            moves[:, place] = shares * limits
        return moves

    def _signs(self, reach: Reach, sensed: Array, directions: Array, masks: Tensor | None, boost: float = 1.0) -> Array:
        """Which way each input must move, to push the agent's actions along `directions`."""
        shown = self._push(self._box(reach, sensed, boost), directions, masks, boost * self._effect[reach]).numpy()
        return np.asarray(np.sign(shown - sensed).reshape(len(sensed), -1))

    def __call__(
        self, sensed: Array, directions: Array, masks: Tensor | None, memory: State | None, boost: float = 1.0
    ) -> Array:
        """Moves of full size, without offsets."""
        moves = np.zeros((len(sensed), self._move_size), np.float32)
        pushes, kicks = directions[:, : self.actions], directions[:, self.actions :]
        if self._parts[Reach.SENSORS]:
            self._push.hold(memory)
            moves += self._laid_out(Reach.SENSORS, self._signs(Reach.SENSORS, sensed, pushes, masks, boost))
        if self._parts[Reach.MOTORS] and isinstance(self._policy, DiscretePolicy):
            wanted = (pushes if masks is None else np.where(masks.numpy(), pushes, -np.inf)).argmax(1)
            moves += self._laid_out(Reach.MOTORS, np.eye(self.actions)[wanted] * pushes.any(1, keepdims=True))
        elif self._parts[Reach.MOTORS]:
            moves += self._laid_out(Reach.MOTORS, np.sign(pushes))
        if self._parts[Reach.BODY]:
            moves += self._laid_out(Reach.BODY, unit_length(kicks))
        return moves * np.float32(boost)

    def offset(self, directions: Array) -> Array:
        """The constant offset that mostly pushes the actions along `directions`: one, or one for each usual state."""
        states = self._states
        self._push.hold(self._policy.initial_state(len(states)))
        each = np.broadcast_to(directions, (len(states), self._policy.actions)).astype(np.float32)
        signs = self._signs(Reach.OFFSET, states, each, None)
        return np.asarray(self._laid_out(Reach.OFFSET, np.sign(signs.mean(0, keepdims=True)))[0])

    def directions_of(self, details: FaultDetails, sent: Array) -> Array:
        """Directions that would lead to an episode like this one. Memory is left out, since they only guide."""
        moves, directions = details.moves, np.zeros((len(sent), self.size), np.float32)
        if self.actions and isinstance(self._policy, DiscretePolicy):
            directions[:, : self.actions] = np.eye(self.actions)[sent]
        elif self.actions:
            directions[:, : self.actions] = sent - self._policy.act(details.observations)
        for place, _ in self._parts[Reach.BODY]:
            directions[:, self.actions :] += moves[:, place]
        return np.asarray(directions * self.moved(moves)[:, None])

    def moved(self, moves: Array) -> Array:
        """Whether each of `moves` does more than hold an offset."""
        return np.asarray(moves[:, self.largest_offset == 0].any(1))
