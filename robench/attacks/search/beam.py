"""The beam search of the attack `lookahead`, for the perturbations that end one episode worst.

Each branch is a copy of the simulator. For one segment of steps it follows a learned director, with a random deviation
of its own. Then the branches with the lowest reward so far plus value are kept, and copied over the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.gradient.pullbacks import Array
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.learned.stored_networks import Network
from robench.envs.stepper import Stepper
from robench.policies import State, masked
from robench.rollout import mask_of, row_by_row

MAX_WIDTH = 48  # branches
SEGMENT = 8  # steps between selections
SURVIVING = 0.5  # the share of the branches that a selection keeps
DEVIATIONS = (0.0, 0.5, 1.0, 3.0)  # of a branch's direction from its director's, which has length one


class Guide(NamedTuple):
    """What the learned attacks give the search: ways to push the agent, and its value under attack."""

    push: Pusher
    reach: float
    directors: Sequence[Network]  # the most harmful first
    value: Network


class Path(NamedTuple):
    """A node of the search tree: what the agent is shown in one step, and the steps before it."""

    before: "Path | None"
    shown: Array
    total: float
    length: int

    def observations(self) -> list[Array]:
        """What the agent is shown from the episode's start up to this node."""
        node: Path | None = self
        backwards = []
        while node is not None and node.length:
            backwards.append(node.shown)
            node = node.before
        return backwards[::-1]


@dataclass
class Branch:
    """One running copy of the episode."""

    row: int  # which of the stepper's simulators it runs in
    observation: Any
    info: dict[str, Any]
    path: Path
    memory: State | None


@dataclass
class Beam:
    """The search of one episode, in at most `steps_left` steps. `best` is the finished path of lowest return."""

    target: Target
    guide: Guide
    eps: float
    rng: np.random.Generator
    stepper: Stepper
    steps_left: int
    best: Path | None = field(default=None, init=False)

    def search(self, snapshot: bytes, observation: Array, info: dict[str, Any]) -> list[Array]:
        """The observations to show from `snapshot` on, or none if no branch reached the episode's end.

        In the first pass the best director plays alone. Later passes start over, as wide as the remaining steps allow.
        They stop when a pass took no step, or when the steps left are too few for a beam of four.
        """
        start, left_before = Path(None, observation, 0.0, 0), math.inf
        while self.steps_left < left_before and (self.best is None or self.steps_left >= 4 * self.best.length):
            left_before = self.steps_left
            self.stepper.restore(0, snapshot)
            root = Branch(0, observation, info, start, self.target.policy.initial_state(1))
            self._run_pass([root], director_only=self.best is None)
        return self.best.observations() if self.best else []

    def _run_pass(self, branches: list[Branch], director_only: bool) -> None:
        while branches and self.steps_left >= SEGMENT:
            affordable = 1 if director_only else self.steps_left // self._expected_steps(branches[0])
            width = max(1, min(MAX_WIDTH, affordable))
            if branches := self._selected(branches, width):
                branches = self._advanced(branches, director_only)

    def _expected_steps(self, branch: Branch) -> int:
        """How many more steps this pass should last: to the best path's length, or the time limit if steps cost."""
        assert self.best is not None
        limit = self.stepper.steps_left(branch.row)
        likely = limit if self.best.total < 0 and limit < math.inf else self.best.length - branch.path.length
        return max(int(likely), 4 * SEGMENT)

    def _selected(self, branches: list[Branch], width: int) -> list[Branch]:
        """The most promising branches, and copies of them in place of the others."""
        values = self.guide.value(np.array([branch.observation for branch in branches], np.float32))[:, 0]
        totals = np.array([branch.path.total for branch in branches])
        # A branch that has already earned more than the best path can only beat it by losing reward from here on.
        hopeful = (values < 0) | (totals < (np.inf if self.best is None else self.best.total))
        order = [index for index in (totals + values).argsort(kind="stable") if hopeful[index]]
        kept = [branches[index] for index in order[: max(1, round(SURVIVING * width))]]
        used = {branch.row for branch in kept}
        free = [row for row in range(width) if row not in used][: width - len(kept)]
        copies = list(zip(cycle(kept), free))
        self.stepper.fork([parent.row for parent, _ in copies], [row for _, row in copies])
        return kept + [replace(parent, row=row) for parent, row in copies]

    def _advanced(self, branches: list[Branch], director_only: bool) -> list[Branch]:
        """One segment, in which each branch follows one director with a deviation of its own."""
        rng, policy = self.rng, self.target.policy
        push, reach, directors, _ = self.guide
        director_of = rng.integers(1 if director_only else len(directors), size=len(branches))
        sizes = rng.choice(DEVIATIONS[:1] if director_only else DEVIATIONS, (len(branches), 1)) / policy.actions**0.5
        deviations = (sizes * rng.standard_normal((len(branches), policy.actions))).astype(np.float32)
        for _ in range(SEGMENT):
            states = np.array([branch.observation for branch in branches], np.float32)
            directions = np.stack([director(states) for director in directors])[director_of, np.arange(len(states))]
            directions = directions / (np.linalg.norm(directions, axis=1, keepdims=True) + 1e-30) + deviations
            mask = mask_of(policy, [branch.info for branch in branches])
            memories = [branch.memory for branch in branches if branch.memory is not None]
            memory = torch.cat(memories) if memories else None
            push.hold(memory)
            shown = push(self.target.threat.around(torch.from_numpy(states), self.eps), directions, mask, reach)
            outputs, memory = row_by_row(policy, shown, memory)
            going = self._step(branches, policy.action(masked(outputs, mask)).numpy(), shown.numpy(), memory)
            branches = [branch for branch, goes in zip(branches, going, strict=True) if goes]
            if not branches:
                break
            director_of, deviations = director_of[going], deviations[going]
        return branches

    def _step(self, branches: list[Branch], actions: Array, shown: Array, memory: State | None) -> Array:
        """Advance every branch, and tell which of them go on."""
        step = self.stepper.step([branch.row for branch in branches], actions)
        self.steps_left -= len(branches)
        for index, (branch, reward, ended) in enumerate(zip(branches, step.rewards.tolist(), step.ended, strict=True)):
            branch.observation, branch.info = step.observations[index], step.infos[index]
            branch.memory = None if memory is None else memory[index : index + 1]
            branch.path = Path(branch.path, shown[index], branch.path.total + reward, branch.path.length + 1)
            if ended and (self.best is None or branch.path.total < self.best.total):
                self.best = branch.path
        return ~step.ended
