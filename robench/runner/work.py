"""What the jobs of an observation suite compute. Each gives tensors or JSON values."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from robench import certificates, compute
from robench.attacks import Attack, Stage, Target
from robench.attacks.base import COST
from robench.certificates import returns
from robench.envs.wrappers import Meter
from robench.policies import DiscretePolicy, Policy, masked
from robench.rollout import Episode, play
from robench.specs.suite import RewardFloor
from robench.weights import Tensors

SAMPLED = "no certificate: a sampled action can be any"
CONSTANT = 1e-5  # a continuous action that never moves further than this counts as constant


def _moved(policy: Policy, device: str) -> Policy:
    return policy if device == "cpu" else copy.deepcopy(policy).to(compute.find_device(device))


def _ready(target: Target, device: str) -> tuple[Target, Meter]:
    """The target with a meter on its environments. Its network runs on `device`, and everything around it here."""
    policy, meter, there = target.policy, Meter(), _moved(target.policy, device)
    if there is not policy:
        policy = policy.with_forward(lambda observations: there(observations.to(device)).cpu())
    return replace(target, agent=replace(target.agent, policy=policy, meter=meter)), meter


def prepare(target: Target, device: str, stage: Stage, prepared: Tensors) -> Tensors:
    target, meter = _ready(target, device)
    added = stage.run(target, prepared)
    accounted = sum(int(steps) for name, steps in added.items() if name.startswith(COST))
    return added | ({COST + stage.name: torch.tensor(meter.steps - accounted)} if meter.steps > accounted else {})


def cell(target: Target, device: str, kind: type[Attack] | None, prepared: Tensors, episodes: Sequence[Episode]) -> Any:
    """The outcomes, and how many further steps the attack simulated."""
    target, meter = _ready(target, device)
    attack = (kind(target, prepared), target.threat) if kind else None
    outcomes = play(target.policy, target.agent.make_env, episodes, attack, target.stochastic)
    return outcomes, meter.steps - sum(outcome.length for outcome in outcomes)


def certify(target: Target, device: str, seeds: Sequence[int], grid: Sequence[float], methods: Sequence[str]) -> Any:
    """The certificates' rows, and whether the agent acts alike in all the states."""
    policy = target.policy
    states = certificates.visited(
        _ready(target, device)[0].agent, seeds, target.budget.certified_states, target.stochastic
    )
    chunks = zip(states.observations.split(64), states.masks.split(64), strict=True)
    actions = torch.cat([policy.action(masked(policy(part.float()), mask)) for part, mask in chunks])
    constant = len(actions) > 1 and bool((actions - actions[0]).abs().max() <= CONSTANT)
    rows = certificates.report(_moved(policy, device), target.threat.to(device), states, grid, methods)
    if target.stochastic and isinstance(policy, DiscretePolicy):
        rows = [row | {"certified_rate": None, "note": SAMPLED} for row in rows]
    return rows, constant


def certify_return(
    target: Target, device: str, eps: float, seeds: Sequence[int], methods: Sequence[str], floor: RewardFloor | None
) -> Any:
    if target.stochastic:
        return [{"note": SAMPLED} for _ in seeds]
    agent = replace(target.agent, policy=_moved(target.policy, device))
    return returns.report(agent, target.threat.to(device), eps, seeds, methods, floor, target.budget.search_nodes)
