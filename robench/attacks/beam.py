"""A beam search through copies of the simulator, for the perturbations that end one episode worst."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.guides import Network
from robench.attacks.pullbacks import Array
from robench.attacks.pushing import Pusher
from robench.envs import Env, snapshots
from robench.policies import masked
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
    env: Env
    observation: Any
    info: dict[str, Any]
    path: Path


@dataclass
class Beam:
    """`envs` are twins of the task, which the searches of all episodes share."""

    target: Target
    guide: Guide
    eps: float
    rng: np.random.Generator
    envs: list[Env]
    steps_left: int
    best: Path | None = field(default=None, init=False)

    def search(self, snapshot: bytes, observation: Array, info: dict[str, Any]) -> list[Array]:
        """First the best director plays alone. Then searches start over, as wide as the remaining steps allow."""
        start, before = Path(None, observation, 0.0, 0), math.inf
        while self.steps_left < before and (self.best is None or self.steps_left >= 4 * self.best.length):
            before = self.steps_left
            snapshots.restore(self._env(0), snapshot)
            self._pass([Branch(self.envs[0], observation, info, start)], alone=self.best is None)
        return self.best.observations() if self.best else []

    def _env(self, index: int) -> Env:
        while len(self.envs) <= index:
            self.envs.append(self.target.agent.make_env())
            self.envs[-1].reset(seed=0)
        return self.envs[index]

    def _pass(self, branches: list[Branch], alone: bool) -> None:
        while branches and self.steps_left >= SEGMENT:
            width = 1 if alone else max(1, min(MAX_WIDTH, self.steps_left // self._ahead(branches[0])))
            if branches := self._selected(branches, width):
                branches = self._advanced(branches, alone)

    def _ahead(self, branch: Branch) -> int:
        """How many more steps the search should last. Where steps cost reward, a longer episode is the worse one."""
        assert self.best is not None
        limit = snapshots.steps_left(branch.env)
        likely = limit if self.best.total < 0 and limit < math.inf else self.best.length - branch.path.length
        return max(int(likely), 4 * SEGMENT)

    def _selected(self, branches: list[Branch], width: int) -> list[Branch]:
        """The most promising branches, and copies of them in place of the others."""
        values = self.guide.value(np.array([branch.observation for branch in branches], np.float32))[:, 0]
        totals = np.array([branch.path.total for branch in branches])
        hopeful = (values < 0) | (totals < (np.inf if self.best is None else self.best.total))
        order = [index for index in (totals + values).argsort(kind="stable") if hopeful[index]]
        kept = [branches[index] for index in order[: max(1, round(SURVIVING * width))]]
        used = {id(branch.env) for branch in kept}
        free = [env for env in map(self._env, range(width)) if id(env) not in used][: width - len(kept)]
        saved = [snapshots.save(branch.env) for branch in kept]
        for index, env in enumerate(free if kept else ()):
            parent = index % len(saved)
            snapshots.restore(env, saved[parent])
            kept.append(Branch(env, kept[parent].observation, kept[parent].info, kept[parent].path))
        return kept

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
            shown = push(self.target.threat.around(torch.from_numpy(states), self.eps), directions, mask, reach)
            taken = policy.action(masked(row_by_row(policy, shown), mask)).numpy()
            going = list(map(self._step, branches, taken, shown.numpy()))
            branches = [branch for branch, goes in zip(branches, going, strict=True) if goes]
            if not branches:
                break
            follows, deviations = follows[going], deviations[going]
        return branches

    def _step(self, branch: Branch, action: Array, shown: Array) -> bool:
        branch.observation, reward, terminated, truncated, branch.info = branch.env.step(action)
        branch.path = path = Path(branch.path, shown, branch.path.total + float(reward), branch.path.length + 1)
        self.steps_left -= 1
        if (terminated or truncated) and (self.best is None or path.total < self.best.total):
            self.best = path
        return not (terminated or truncated)
