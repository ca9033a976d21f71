"""Certified return: the least return of any sequence of actions that the bounds cannot exclude.

It is a true lower bound for one episode seed. The greedy worst case (Oikarinen et al., NeurIPS 2021) plays just
one such sequence, and is an estimate.
"""

import hashlib
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from robench.certificates.action_metrics import Certifier
from robench.envs import Env, snapshots
from robench.errors import RunError, UnsupportedNetworkError
from robench.rollout import MAX_EPISODE_STEPS, mask_of
from robench.specs.suite import RewardFloor
from robench.storage.records import PAST_RETURN
from robench.threats import Threat
from robench.zoo import Agent

BATCH = 32  # nodes of one search that are bounded together
RESERVE = 16  # a search gives up once its budget could not buy this many more nodes for each open one


class Node(NamedTuple):
    """A state that some attack might reach. `bound` is the least return of any episode through it."""

    bound: float
    depth: int
    order: int
    total: float
    lost: float
    snapshot: bytes
    observation: Any
    info: dict[str, Any]


class Options:
    """The actions that an attack might make the agent take, from the lowest valued to the highest."""

    def __init__(self, certifier: Certifier, threat: Threat, eps: float, methods: Sequence[str]) -> None:
        self.certifier, self.threat, self.eps, self.methods = certifier, threat, eps, methods
        self._known: dict[bytes, list[int]] = {}  # a game shows many screens again and again

    def __call__(self, observations: Sequence[Any], infos: Sequence[dict[str, Any]]) -> list[list[int]]:
        batch, policy = np.array(observations), self.certifier.policy
        mask = mask_of(policy, infos)
        masks = torch.ones(len(batch), policy.actions, dtype=torch.bool) if mask is None else mask
        keys = [_key(row.tobytes() + allowed.tobytes()) for row, allowed in zip(batch, masks.numpy(), strict=True)]
        if new := list({key: row for row, key in enumerate(keys) if key not in self._known}.values()):
            states = torch.from_numpy(batch[new]).to(self.threat.scale)
            possible = self.certifier.possible(
                self.threat.around(states, self.eps), masks[new].to(states.device), self.methods
            )
            for row, order, flags in zip(new, policy(states).argsort(1).tolist(), possible.tolist(), strict=True):
                self._known[keys[row]] = [action for action in order if flags[action]]
        return [self._known[key] for key in keys]


def _key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


@dataclass
class Search:
    """Always expands the open nodes of lowest bound, and follows a state that two paths share only once."""

    env: Env
    floor: RewardFloor | None
    budget: int
    least: float = math.inf  # of the episodes that were played to their end
    nodes: int = 0
    open: list[Node] = field(default_factory=list)
    seen: dict[bytes, float] = field(default_factory=dict)
    order: Iterator[int] = field(default_factory=count)

    def push(self, depth: int, total: float, lost: float, observation: Any, info: dict[str, Any]) -> None:
        """Open a node for the state that `env` is in."""
        snapshot = snapshots.save(self.env)
        if total < self.seen.get(key := _key(snapshot), math.inf):
            self.seen[key] = total
            kept = {"action_mask": np.array(info["action_mask"])} if "action_mask" in info else {}
            bound = total + self._least_to_come(lost)
            heapq.heappush(
                self.open, Node(bound, depth, next(self.order), total, lost, snapshot, np.array(observation), kept)
            )

    def _least_to_come(self, lost: float) -> float:
        if self.floor is None:
            return -math.inf
        by_steps = self.floor.step * snapshots.steps_left(self.env) if self.floor.step < 0 else self.floor.step
        return by_steps if self.floor.losses is None else max(by_steps, lost - self.floor.losses)

    @property
    def exhaustive(self) -> bool:
        return not self.open or self.open[0].bound >= self.least

    @property
    def bound(self) -> float:
        return self.least if self.exhaustive else self.open[0].bound

    def take(self) -> list[Node]:
        """The nodes to expand next; none once the search is over."""
        taken: list[Node] = []
        if self.nodes + RESERVE * (len(self.open) - 1) < self.budget:
            while not self.exhaustive and len(taken) < min(BATCH, self.budget - self.nodes):
                taken.append(heapq.heappop(self.open))
        self.nodes += len(taken)
        return taken

    def expand(self, node: Node, actions: Sequence[int]) -> None:
        for action in actions:
            snapshots.restore(self.env, node.snapshot)
            observation, reward, terminated, truncated, info = self.env.step(action)
            total, lost = node.total + float(reward), node.lost + max(0.0, -float(reward))
            self._check(float(reward), lost)
            if terminated or truncated:
                self.least = min(self.least, total)
            else:
                self.push(node.depth + 1, total, lost, observation, info)

    def _check(self, reward: float, lost: float) -> None:
        if not math.isfinite(reward):
            raise RunError("the task gave a non-finite reward")
        if (floor := self.floor) and (reward < floor.step or (floor.losses is not None and lost > floor.losses)):
            raise RunError(f"the task paid {reward:g}, which breaks its floor {floor.plain()}; correct it in the suite")


def _certified(searches: list[Search], seeds: Sequence[int], options: Options, greedy: Sequence[float]) -> list[Search]:
    for search, seed, played in zip(searches, seeds, greedy, strict=True):
        search.push(0, 0.0, 0.0, *search.env.reset(seed=seed))
        if played == search.bound:  # the greedy episode hit the floor, so there is nothing lower to find
            search.least = played
    while taken := [(search, node) for search in searches for node in search.take()]:
        possible = options([node.observation for _, node in taken], [node.info for _, node in taken])
        for (search, node), actions in zip(taken, possible, strict=True):
            search.expand(node, actions)
    return searches


def _greedy(envs: Sequence[Env], seeds: Sequence[int], options: Options) -> list[float]:
    running = {row: env.reset(seed=seed) for row, (env, seed) in enumerate(zip(envs, seeds, strict=True))}
    totals = [0.0] * len(envs)
    for _ in range(MAX_EPISODE_STEPS):
        for row, actions in zip(list(running), options(*zip(*running.values(), strict=True)), strict=True):
            observation, reward, terminated, truncated, info = envs[row].step(actions[0])
            totals[row], running[row] = totals[row] + float(reward), (observation, info)
            if terminated or truncated:
                del running[row]
        if not running:
            return totals
    raise RunError(f"an episode passed {MAX_EPISODE_STEPS} steps; give the task a TimeLimit wrapper")


@torch.no_grad()
def report(
    agent: Agent,
    threat: Threat,
    eps: float,
    seeds: Sequence[int],
    methods: Sequence[str],
    floor: RewardFloor | None,
    nodes: int,
) -> list[dict[str, Any]]:
    """For each seed, the fields of `robench.storage.records.ReturnRow` that apply. `nodes` is each seed's budget."""
    options, envs = Options(Certifier(agent.policy), threat, eps, methods), [agent.make_env() for _ in seeds]
    try:
        greedy = _greedy(envs, seeds, options)
        rows: list[dict[str, Any]] = [{"greedy_worst_case": total} for total in greedy]
        if why := snapshots.why_not_restorable(agent.make_env):
            return [row | {"note": f"no certificate: {why}"} for row in rows]
        searches = [Search(env, floor, nodes) for env in envs]
        for row, search in zip(rows, _certified(searches, seeds, options, greedy), strict=True):
            row |= {"exhaustive": search.exhaustive, "nodes": search.nodes}
            if not math.isfinite(search.bound):
                row["note"] = "no certificate: the node budget ran out, and no floor limits the rewards to come"
            elif search.bound > row["greedy_worst_case"] + 1e-9 * (1 + abs(search.bound)):
                row["note"] = PAST_RETURN
            else:
                row["certified_return"] = search.bound
                row["note"] = "" if search.exhaustive else "the node budget ran out: open nodes count the least reward"
        return rows
    except UnsupportedNetworkError as error:
        return [{"note": f"no certificate: {error}"} for _ in seeds]
    finally:
        for env in envs:
            env.close()
