"""The jobs that certify an agent's actions and its return."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from robench import certificates
from robench.attacks import Target
from robench.certificates import returns
from robench.nn import compute
from robench.policies import DiscretePolicy, Policy, masked
from robench.runner import devices
from robench.runner.execution.jobs import Chain
from robench.runner.plan import Plan, batches
from robench.specs.suite import RewardFloor
from robench.storage.records import PAST_BOUNDS, PAST_RETURN, CertificateRow, ReturnRow

CERTIFIED_EPISODES = 10  # that states are drawn from, and that one job searches
SAMPLED = "no certificate: a sampled action can be any"
CONSTANT = 1e-5  # a continuous action that never moves further than this counts as constant


class ActionCertificates(NamedTuple):
    rows: list[CertificateRow]
    constant: bool  # whether the agent acts alike in all the states
    falsified: bool  # whether a search got past a bound


class ReturnCertificates(NamedTuple):
    rows: list[ReturnRow]
    falsified: bool  # whether an episode ended below its bound


def certify_actions(plan: Plan, grid: Sequence[float]) -> Chain[ActionCertificates]:
    settings = plan.workspace.settings
    arguments = list(settings.seeds[:CERTIFIED_EPISODES]), grid, settings.bounds
    key = arguments, plan.target.budget.certified_states
    (found,) = yield [plan.job("certificates", ActionCertificates, _bound_actions, arguments, key)]
    env, agent = plan.names
    return ActionCertificates([row._replace(env=env, agent=agent) for row in found.rows], *found[1:])


def certify_returns(plan: Plan) -> Chain[ReturnCertificates]:
    settings, floor = plan.workspace.settings, plan.threat.floor
    parts = [(eps, seeds) for eps in plan.threat.eps for seeds in batches(settings.seeds, CERTIFIED_EPISODES)]
    key = settings.bounds, floor and floor.plain(), plan.target.budget.search_nodes
    results = yield [
        plan.job("certified return", ReturnCertificates, _bound_returns, (*part, settings.bounds, floor), [part, key])
        for part in parts
    ]
    env, agent = plan.names
    rows = [row._replace(env=env, agent=agent) for found in results for row in found.rows]
    return ReturnCertificates(rows, any(found.falsified for found in results))


def _moved(policy: Policy, device: str) -> Policy:
    return policy if devices.is_cpu(device) else copy.deepcopy(policy).to(compute.find_device(device))


def _bound_actions(
    target: Target, device: str, seeds: Sequence[int], grid: Sequence[float], methods: Sequence[str]
) -> ActionCertificates:
    policy, agent = target.policy, devices.ready(target, device)[0].agent
    states = certificates.visited(agent, seeds, target.budget.certified_states, target.stochastic)
    chunks = zip(states.observations.split(64), states.masks.split(64), strict=True)
    actions = torch.cat([policy.action(masked(policy(part.float()), mask)) for part, mask in chunks])
    constant = len(actions) > 1 and bool((actions - actions[0]).abs().max() <= CONSTANT)
    found = certificates.report(_moved(policy, device), target.threat.to(device), states, grid, methods)
    rows = [CertificateRow("", "", **row) for row in found]
    falsified = any(row.note is PAST_BOUNDS for row in rows)
    if target.stochastic and isinstance(policy, DiscretePolicy):
        rows = [row._replace(certified_rate=None, note=SAMPLED) for row in rows]
    return ActionCertificates(rows, constant, falsified)


def _bound_returns(
    target: Target, device: str, eps: float, seeds: Sequence[int], methods: Sequence[str], floor: RewardFloor | None
) -> ReturnCertificates:
    if target.stochastic:
        return ReturnCertificates([ReturnRow("", "", eps, seed, note=SAMPLED) for seed in seeds], False)
    agent = replace(target.agent, policy=_moved(target.policy, device))
    found = returns.report(agent, target.threat.to(device), eps, seeds, methods, floor, target.budget.search_nodes)
    rows = [ReturnRow("", "", eps, seed, **row) for seed, row in zip(seeds, found, strict=True)]
    return ReturnCertificates(rows, any(row.note is PAST_RETURN for row in rows))
