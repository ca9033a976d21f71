"""A beam search through copies of the simulator, for the perturbations that end one episode worst."""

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

MAX_WIDTH = 48
SEGMENT = 8  # steps between selections
SURVIVING = 0.5
DEVIATIONS = (0.0, 0.5, 1.0, 3.0)  # of a branch's direction from its director's, which has length one


class Guide(NamedTuple):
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
        node: Path | None = self
        backwards = []
        while node is not None and node.length:
            backwards.append(node.shown)
            node = node.before
        return backwards[::-1]


@dataclass
class Branch:
    row: int  # of the stepper
    observation: Any
    info: dict[str, Any]
    path: Path
    memory: State | None


@dataclass
class Beam:
    """The searches of all episodes share one `stepper`."""

    target: Target
    guide: Guide
    eps: float
    rng: np.random.Generator
    stepper: Stepper
    steps_left: int
    best: Path | None = field(default=None, init=False)

    def search(self, snapshot: bytes, observation: Array, info: dict[str, Any]) -> list[Array]:
        """First the best director plays alone. Then searches start over, as wide as the remaining steps allow."""
        start, before = Path(None, observation, 0.0, 0), math.inf
        while self.steps_left < before and (self.best is None or self.steps_left >= 4 * self.best.length):
            before = self.steps_left
            self.stepper.restore(0, snapshot)
            root = Branch(0, observation, info, start, self.target.policy.initial_state(1))
            self._pass([root], alone=self.best is None)
        return self.best.observations() if self.best else []

    def _pass(self, branches: list[Branch], alone: bool) -> None:
        while branches and self.steps_left >= SEGMENT:
            width = 1 if alone else max(1, min(MAX_WIDTH, self.steps_left // self._ahead(branches[0])))
            if branches := self._selected(branches, width):
                branches = self._advanced(branches, alone)

    def _ahead(self, branch: Branch) -> int:
        """How many more steps the search should last. Where steps cost reward, a longer episode is the worse one."""
        assert self.best is not None
        limit = self.stepper.steps_left(branch.row)
        likely = limit if self.best.total < 0 and limit < math.inf else self.best.length - branch.path.length
        return max(int(likely), 4 * SEGMENT)

    def _selected(self, branches: list[Branch], width: int) -> list[Branch]:
        """The most promising branches, and copies of them in place of the others."""
        values = self.guide.value(np.array([branch.observation for branch in branches], np.float32))[:, 0]
        totals = np.array([branch.path.total for branch in branches])
        hopeful = (values < 0) | (totals < (np.inf if self.best is None else self.best.total))
        order = [index for index in (totals + values).argsort(kind="stable") if hopeful[index]]
        kept = [branches[index] for index in order[: max(1, round(SURVIVING * width))]]
        used = {branch.row for branch in kept}
        free = [row for row in range(width) if row not in used][: width - len(kept)]
        parents = list(zip(cycle(kept), free))
        self.stepper.fork([parent.row for parent, _ in parents], [row for _, row in parents])
        return kept + [replace(parent, row=row) for parent, row in parents]

    def _advanced(self, branches: list[Branch], alone: bool) -> list[Branch]:
        """One segment, in which each branch follows one director with a deviation of its own."""
        rng, (push, reach, directors, _), actions = self.rng, self.guide, self.target.policy.actions
        policy = self.target.policy
        follows = rng.integers(1 if alone else len(directors), size=len(branches))
        sizes = rng.choice(DEVIATIONS[: 1 if alone else None], (len(branches), 1)) / actions**0.5
        deviations = (sizes * rng.standard_normal((len(branches), actions))).astype(np.float32)
        for _ in range(SEGMENT):
            states = np.array([branch.observation for branch in branches], np.float32)
            directions = np.stack([director(states) for director in directors])[follows, np.arange(len(states))]
            directions = directions / (np.linalg.norm(directions, axis=1, keepdims=True) + 1e-30) + deviations
            mask = mask_of(policy, [branch.info for branch in branches])
            memories = [branch.memory for branch in branches if branch.memory is not None]
            push.hold(memory := torch.cat(memories) if memories else None)
            shown = push(self.target.threat.around(torch.from_numpy(states), self.eps), directions, mask, reach)
            outputs, memory = row_by_row(policy, shown, memory)
            going = self._step(branches, policy.action(masked(outputs, mask)).numpy(), shown.numpy(), memory)
            branches = [branch for branch, goes in zip(branches, going, strict=True) if goes]
            if not branches:
                break
            follows, deviations = follows[going], deviations[going]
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
