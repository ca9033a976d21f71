"""What all the sweeps of one search share: the simulator, the units, and each seed's worst episode so far.

It also turns a branch's direction into a step. A subclass does that for faults.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Target
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.guidance import Guidance
from robench.attacks.search.landmarks import Landmarks
from robench.attacks.search.paths import Path
from robench.envs.stepper import Array, Stepper, Transition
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

    rationed = False  # whether a push now may leave none for later
    fits_guidance = True  # whether a director and a value function may be learned, where none is given

    def __post_init__(self) -> None:
        states = self.clean_observations[:: 1 + len(self.clean_observations) // CLEAN_LANDMARKS]
        unit = np.maximum(self.clean_observations.std(0), self.target.threat.scale.numpy() / 2).ravel()
        self.unit = np.where(unit > 1e-6, unit, 1).astype(np.float32)  # of each observation coordinate
        self.clean = Landmarks(states, self.unit)
        self.push = Pusher(self.target, steps=2 if self.target.hidden_gradients else 1)
        self.push.hold(self.target.policy.initial_state(len(states)))
        self.reach = self.push.reach(self.target.threat.around(torch.from_numpy(states.copy()), self.eps), self.rng)

    @property
    def direction_size(self) -> int:
        return self.target.policy.actions

    def start(self, seeds: Sequence[int], boost: float) -> Transition:
        """Reset a row for each of these places in the list of seeds."""
        return self.stepper.reset(np.arange(len(seeds)), [self.seeds[seed] for seed in seeds])

    def fork(self, sources: Array, copies: Array) -> None:
        self.stepper.fork(sources, copies)

    def savings(self, rows: Array) -> Array:
        """Where pushes are rationed, how many each row has left."""
        raise NotImplementedError

    def advance(
        self, branches: Branches, directions: Array, time: int, boost: float, full_pushes: bool
    ) -> tuple[Array, Array, Transition]:
        """Take one step in every branch, and update its memory. Returns what was shown, the actions, and the step."""
        self.push.hold(branches.memory)
        shown = self._perturbed(branches, directions, boost, full_pushes)
        actions = self.push.actions(shown, branches.masks)
        for index in np.flatnonzero(branches.leads == Lead.EXACT).tolist():
            if time < len((path := self.worst[branches.seeds[index]]).rewards):
                shown.numpy()[index], actions[index] = path.shown[time], path.actions[time]
        if branches.memory is not None:
            _, branches.memory = self.target.policy.step(shown, branches.memory)
        return shown.numpy(), actions, self.stepper.step(branches.rows, actions)

    def _perturbed(self, branches: Branches, directions: Array, boost: float, full_pushes: bool) -> Tensor:
        if full_pushes and self._pushes_to_corners:  # the same points as below, without torch's cost for each call
            gradient = self.push.gradient(branches.observations, directions, boost * self.reach)
            radius = np.float32(boost * self.eps) * self.target.threat.scale.numpy()
            return torch.from_numpy(branches.observations + np.sign(gradient, dtype=np.float32) * radius)
        true = torch.from_numpy(branches.observations)
        box = self.target.threat.around(true, boost * self.eps)
        shown = self.push(box, directions, branches.masks, boost * self.reach)
        if (holding := torch.from_numpy(branches.leads == Lead.RANDOM_POINT)).any():
            shown[holding] = box.sample(torch.from_numpy(branches.points))[holding]
        if (partial := torch.from_numpy(branches.strengths < 1)).any():
            strengths = torch.from_numpy(branches.strengths).view(-1, *[1] * (true.dim() - 1))
            shown[partial] = box.project(torch.lerp(true, shown, strengths))[partial]
        return shown

    @property
    def _pushes_to_corners(self) -> bool:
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
