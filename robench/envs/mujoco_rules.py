"""Observations, rewards and terminations of Gymnasium's MuJoCo tasks, for a whole batch of states at once.

They are Gymnasium's to the last bit, which is why the order and the precision of each sum matter here.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from robench.envs.stepper import Array


class Physics(NamedTuple):
    """A batch of simulator states. `bodies` and `forces` are only filled in for rules that ask for them."""

    qpos: Array
    qvel: Array
    bodies: Array  # positions (batch, bodies, 3)
    forces: Array  # contact forces (batch, 6 × bodies)


@dataclass(frozen=True)
class Rules:
    version: int
    reads_bodies = False
    reads_forces = False

    def outcome(self, before: Physics, after: Physics, effort: Array, dt: float) -> tuple[Array, Array, Array]:
        """The observations, the rewards, and whether each episode goes on. `effort` is the squared action's sum."""
        raise NotImplementedError

    def _alive_bonus(self, healthy: Array) -> Array | float:
        return 1.0 if self.version == 4 else healthy  # v4 also pays for the step that falls


class Hopper(Rules):
    def _healthy(self, observations: Array, qvel: Array) -> Array:
        upright = (observations[:, 0] > 0.7) & (np.abs(observations[:, 1]) < 0.2)
        bounded = np.maximum(np.abs(observations[:, 1:]).max(1), np.abs(qvel).max(1)) < 100
        healthy: Array = upright & bounded
        return healthy

    def outcome(self, before: Physics, after: Physics, effort: Array, dt: float) -> tuple[Array, Array, Array]:
        observations = np.concatenate([after.qpos[:, 1:], np.minimum(np.maximum(after.qvel, -10), 10)], axis=1)
        healthy = self._healthy(observations, after.qvel)
        speed = (after.qpos[:, 0] - before.qpos[:, 0]) / dt
        return observations, speed + self._alive_bonus(healthy) - 1e-3 * effort, healthy


class Walker2d(Hopper):
    def _healthy(self, observations: Array, qvel: Array) -> Array:
        height, angle = observations[:, 0], observations[:, 1]
        return np.logical_and((height > 0.8) & (height < 2.0), np.abs(angle) < 1.0)


@dataclass(frozen=True)
class NonTerminating(Rules):
    """HalfCheetah and Swimmer, which cannot fall."""

    unobserved_positions: int
    effort_weight: float

    def outcome(self, before: Physics, after: Physics, effort: Array, dt: float) -> tuple[Array, Array, Array]:
        observations = np.concatenate([after.qpos[:, self.unobserved_positions :], after.qvel], axis=1)
        speed = (after.qpos[:, 0] - before.qpos[:, 0]) / dt
        return observations, speed - self.effort_weight * effort, np.ones(len(speed), bool)


class Ant(Rules):
    """With contact forces. v5 leaves out the six that act on the world."""

    reads_bodies = reads_forces = True

    def outcome(self, before: Physics, after: Physics, effort: Array, dt: float) -> tuple[Array, Array, Array]:
        forces, costs = np.minimum(np.maximum(after.forces, -1.0), 1.0), 0.5 * effort
        parts = [after.qpos[:, 2:], after.qvel]
        if self.reads_forces:
            parts.append(forces if self.version == 4 else forces[:, 6:])
            costs = costs + 5e-4 * (forces * forces).sum(1)
        observations = np.concatenate(parts, axis=1)
        healthy = (observations[:, 0] >= 0.2) & (observations[:, 0] <= 1.0) & np.isfinite(observations.sum(1))
        speed = (after.bodies[:, 1, 0] - before.bodies[:, 1, 0]) / dt
        return observations, speed + self._alive_bonus(healthy) - costs, healthy


class AntWithoutForces(Ant):
    reads_forces = False


class Reacher(Rules):
    reads_bodies = True
    FINGERTIP, TARGET = 3, 4

    def _miss(self, physics: Physics) -> Array:
        return np.subtract(physics.bodies[:, self.FINGERTIP], physics.bodies[:, self.TARGET])

    def outcome(self, before: Physics, after: Physics, effort: Array, dt: float) -> tuple[Array, Array, Array]:
        angles, seen = after.qpos[:, :2], self._miss(after)
        seen, paid = (seen, self._miss(before)) if self.version == 4 else (seen[:, :2], seen)
        parts = [np.cos(angles), np.sin(angles), after.qpos[:, 2:], after.qvel[:, :2], seen]
        return np.concatenate(parts, axis=1), -np.sqrt(np.vecdot(paid, paid)) - effort, np.ones(len(paid), bool)


class InvertedPendulum(Rules):
    def outcome(self, before: Physics, after: Physics, effort: Array, dt: float) -> tuple[Array, Array, Array]:
        observations = np.concatenate([after.qpos, after.qvel], axis=1)
        healthy = np.isfinite(observations.sum(1)) & (np.abs(observations[:, 1]) <= 0.2)
        return observations, np.zeros(len(healthy)) + self._alive_bonus(healthy), healthy


# Each task's id, the arguments that it may be given, and its rules.
TASKS: list[tuple[str, dict[str, Any], Rules]] = [
    *((f"{kind.__name__}-v{v}", {}, kind(v)) for kind in (Hopper, Walker2d, Reacher, InvertedPendulum) for v in (4, 5)),
    *((f"HalfCheetah-v{v}", {}, NonTerminating(v, 1, 0.1)) for v in (4, 5)),
    ("Swimmer-v5", {}, NonTerminating(5, 2, 1e-4)),
    ("Ant-v4", {}, AntWithoutForces(4)),
    ("Ant-v4", {"use_contact_forces": True}, Ant(4)),
    ("Ant-v5", {}, Ant(5)),
]
