"""How the search steers a threat. It thinks in directions, and an aim turns each into a move."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.gradient import pullbacks
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.search import guidance
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.paths import Path
from robench.attacks.search.problem import Problem
from robench.envs import EnvFactory
from robench.envs.stepper import Array
from robench.policies import ContinuousPolicy, DiscretePolicy, State
from robench.rollout.episodes import Step
from robench.rollout.recording import Script, play_again
from robench.rollout.retracing import retrace
from robench.rollout.world import ShownObservations, Steerable, View
from robench.storage.tracks import Track
from robench.threats import Episode

USUAL_STATES = 256  # at most so many stand for all of the clean ones


class Aim(ABC):
    """All that the search knows of a threat. `clean` holds the observations of some clean episodes."""

    size: int  # of a direction
    guidance: guidance.Guidance
    rationed = False  # whether a move now may leave none for later
    repeats_actions = False  # whether the moves of a known episode lead to its very actions

    def __init__(self, target: Target, problem: Problem, clean: Array, rng: np.random.Generator) -> None:
        self.target = target
        self.problem = problem
        self.rng = rng
        self.make_env: EnvFactory = target.agent.make_env
        self.usual = clean[:: 1 + len(clean) // USUAL_STATES]
        unit = np.maximum(clean.std(0), target.threat.scale.numpy() / 2).ravel()
        self.unit = np.where(unit > 1e-6, unit, 1).astype(np.float32)  # of each observation coordinate
        self.push = Pusher(target, steps=1)
        self.largest_offset = np.zeros(0, np.float32)  # of each entry of a move that holds for a whole episode

    @abstractmethod
    def disturbance(self, seeds: Sequence[int], boost: float) -> Steerable:
        """Set the threat to work on these seeds, at `boost` times its level."""

    @abstractmethod
    def moves(self, view: View, directions: Array, boost: float = 1.0) -> Array:
        """Make the moves of full size that disturb the agent along `directions`."""

    @abstractmethod
    def vary(self, view: View, moves: Array, branches: Branches, boost: float) -> Array:
        """Adapt `moves` to the branches that do not push with full strength."""

    @abstractmethod
    def paths_of(self, episodes: Sequence[Episode], tracks: Sequence[Track]) -> list[Path]:
        """Turn tracks into paths. They may be another agent's, and their directions then lead to that one's actions."""

    def starts(self) -> Sequence[Track]:
        """Give each seed's episode that the search must beat."""
        return self.problem.known

    def moved(self, moves: Array) -> Array:
        """Tell whether each of `moves` uses up some of a rationed budget."""
        return np.ones(len(moves), bool)

    def act(self, view: View, shown: Array) -> tuple[Array, State | None]:
        """Work out the agent's deterministic actions quickly, and its next memory."""
        observations = torch.from_numpy(shown)
        self.push.hold(view.memory)
        actions = self.push.actions(observations, view.masks)
        memory = None if view.memory is None else self.target.policy.step(observations, view.memory)[1]
        return actions, memory


class ObservationAim(Aim):
    """A direction has an entry for each action. Its move is the observation within eps that pushes them that way."""

    repeats_actions = True

    def __init__(self, target: Target, problem: Problem, clean: Array, rng: np.random.Generator) -> None:
        super().__init__(target, problem, clean, rng)
        self.size = target.policy.actions
        self.guidance = guidance.from_preparations(target, problem.level, problem.prepared)
        self.push.hold(target.policy.initial_state(len(self.usual)))
        self.reach = self.push.reach(target.threat.around(torch.tensor(self.usual), problem.level), rng)

    def disturbance(self, seeds: Sequence[int], boost: float) -> Steerable:
        return ShownObservations()

    def moves(self, view: View, directions: Array, boost: float = 1.0) -> Array:
        threat = self.target.threat
        eps = boost * self.problem.level
        self.push.hold(view.memory)
        plain_box = threat.norm == "linf" and threat.limits is None
        if plain_box and isinstance(self.target.policy, ContinuousPolicy) and not self.target.hidden_gradients:
            # These are the same corners as below, without torch's cost for each call.
            gradient = self.push.gradient(view.observations, directions, boost * self.reach)
            radius = np.float32(eps) * threat.scale.numpy()
            return np.asarray(view.observations + np.sign(gradient, dtype=np.float32) * radius)
        box = threat.around(torch.from_numpy(view.observations), eps)
        return self.push(box, directions, view.masks, boost * self.reach).numpy().copy()

    def vary(self, view: View, moves: Array, branches: Branches, boost: float) -> Array:
        holding = branches.leads == Lead.RANDOM_POINT
        partial = branches.strengths < 1
        if not (holding.any() or partial.any()):
            return moves
        true = torch.from_numpy(view.observations)
        box = self.target.threat.around(true, boost * self.problem.level)
        moves[holding] = box.sample(torch.from_numpy(branches.points)).numpy()[holding]
        strengths = torch.from_numpy(branches.strengths).view(-1, *[1] * (true.dim() - 1))
        moves[partial] = box.project(torch.lerp(true, torch.from_numpy(moves), strengths)).numpy()[partial]
        return moves

    def paths_of(self, episodes: Sequence[Episode], tracks: Sequence[Track]) -> list[Path]:
        policy = self.target.policy
        if not (isinstance(policy, ContinuousPolicy) and pullbacks.is_flat_network(policy)):
            return self._paths_step_by_step(episodes, tracks)
        paths = []
        retraced = retrace(self.make_env, [episode.seed for episode in episodes], tracks)
        for track, (true, rewards) in zip(tracks, retraced, strict=True):
            pushes = track.actions - policy.act(true)
            paths.append(Path(true, track.shown(policy.observation_shape), track.actions.copy(), pushes, rewards))
        return paths

    def _paths_step_by_step(self, episodes: Sequence[Episode], tracks: Sequence[Track]) -> list[Path]:
        policy = self.target.policy
        steps = []

        def watch(step: Step) -> None:
            true = step.situation.observations
            actions = step.actions.numpy()
            if isinstance(policy, DiscretePolicy):
                pushes = policy.choices.one_hot(actions)
            else:
                outputs, _ = policy.step(true, step.situation.memory)
                pushes = actions - policy.action(outputs).numpy()
            level = Path(true.numpy(), step.shown.numpy(), actions, pushes, step.transition.rewards)
            steps.append((step.situation.rows, *level))

        scripts = [Script(track.shown(policy.observation_shape), track.actions, track.total) for track in tracks]
        play_again(policy, self.make_env, self.target.threat, episodes, scripts, watch, own_actions=False)
        rows, *columns = map(np.concatenate, zip(*steps, strict=True))
        return [Path(*(column[rows == row] for column in columns)) for row in range(len(episodes))]
