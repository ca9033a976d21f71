"""What all the sweeps of one search share: the simulator, the units, and each seed's worst episode so far."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.search.guidance import Guidance
from robench.attacks.search.landmarks import Landmarks
from robench.attacks.search.paths import Path
from robench.envs.stepper import Array, Stepper
from robench.envs.wrappers import Meter
from robench.policies import ContinuousPolicy, DiscretePolicy
from robench.rollout.episodes import Step
from robench.rollout.recording import play_again
from robench.storage.tracks import Track
from robench.threats import Episode

CLEAN_LANDMARKS = 256


@dataclass
class Context:
    target: Target
    eps: float
    seeds: Sequence[int]
    worst: list[Path]  # for each seed
    stepper: Stepper
    meter: Meter
    guidance: Guidance
    rng: np.random.Generator
    clean_observations: Array

    def __post_init__(self) -> None:
        states = self.clean_observations[:: 1 + len(self.clean_observations) // CLEAN_LANDMARKS]
        unit = np.maximum(self.clean_observations.std(0), self.target.threat.scale.numpy() / 2).ravel()
        self.unit = np.where(unit > 1e-6, unit, 1).astype(np.float32)  # of each observation coordinate
        self.clean = Landmarks(states, self.unit)
        self.push = Pusher(self.target, steps=2 if self.target.hidden_gradients else 1)
        self.push.hold(self.target.policy.initial_state(len(states)))
        self.reach = self.push.reach(self.target.threat.around(torch.from_numpy(states.copy()), self.eps), self.rng)

    @property
    def pushes_to_corners(self) -> bool:
        """Whether a push is just the radius times the gradient's sign."""
        target = self.target
        plain_box = target.threat.norm == "linf" and target.threat.limits is None
        return plain_box and isinstance(target.policy, ContinuousPolicy) and not target.hidden_gradients


def paths_of(
    target: Target, episodes: Sequence[Episode], tracks: Sequence[Track], own_actions: bool = True
) -> list[Path]:
    """Play known episodes again, for their true observations, their rewards, and how their actions were pushed.

    Without `own_actions` they may be another agent's, and the pushes lead from this agent's actions to that one's.
    """
    policy, steps = target.policy, list[tuple[Array, Path]]()

    def record(step: Step) -> None:
        true, actions = step.situation.observations, step.actions.numpy()
        if isinstance(policy, DiscretePolicy):
            pushes = np.eye(policy.actions, dtype=np.float32)[actions]
        else:
            pushes = actions - policy.action(policy.step(true, step.situation.memory)[0]).numpy()
        steps.append(
            (step.situation.rows, Path(true.numpy(), step.shown.numpy(), actions, pushes, step.transition.rewards))
        )

    play_again(policy, target.agent.make_env, target.threat, episodes, tracks, record, own_actions)
    rows = np.concatenate([rows for rows, _ in steps])
    columns = [np.concatenate(column) for column in zip(*(level for _, level in steps), strict=True)]
    return [Path(*(column[rows == row] for column in columns)) for row in range(len(episodes))]
