"""Certificates: how far any perturbation within eps can move the action, in the states that the agent visits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from robench.bounds.checks import FalsifiedBoundError, check_finite
from robench.bounds.precision import full_precision
from robench.certificates.action_metrics import Certifier, Metrics, attained
from robench.certificates.states import States
from robench.errors import UnsupportedNetworkError
from robench.policies import Policy
from robench.storage.falsified import CERTIFIED_COLUMNS, PAST_BOUNDS
from robench.threats import Box, Threat

CHUNK_INPUTS = 1 << 20


class ActionReport(NamedTuple):
    rows: list[dict[str, Any]]  # for each eps and method, the fields of `storage.records.CertificateRow` that apply
    falsified: bool  # whether a search got past a bound. Then no row holds a certificate


@torch.no_grad()
@full_precision()
def certify(
    policy: Policy, threat: Threat, states: States, grid: Sequence[float], methods: Sequence[str]
) -> ActionReport:
    """Give the mean bounds over `states` at each eps of `grid`, each checked against what a search attains."""
    certifier, size = Certifier(policy), max(1, CHUNK_INPUTS // states.observations[0].numel())
    states = states._replace(masks=states.masks.to(threat.scale.device))

    def in_all_states(eps: float, measure: Callable[[Box, States], Metrics]) -> Metrics:
        parts = [measure(threat.around(part.observations.to(threat.scale), eps), part) for part in states.chunks(size)]
        return {name: torch.cat([part[name] for part in parts]).double() for name in parts[0]}

    def searched(box: Box, part: States) -> Metrics:
        return attained(policy.at(part.memories), box, None if part.masks.all() else part.masks)

    def bounded(method: str, box: Box, part: States) -> Metrics:
        return certifier.at(part.memories).metrics(box, part.masks, method)

    rows, falsified = [], False
    for eps in grid:
        reached = in_all_states(eps, searched)
        for method in methods:
            row = {"eps": eps, "method": method, "states": len(states.masks), **_means(reached)}
            try:
                certified = in_all_states(eps, partial(bounded, method))
                if "attained_l2" in certified:  # the method made a search of its own
                    certified["attained_l2"] = certified["attained_l2"].maximum(reached["attained_l2"])
                _check_against_search(certified, reached | certified)
                rows.append(row | {"note": certifier.note(method)} | _means(certified))
            except UnsupportedNetworkError as error:
                falsified |= isinstance(error, FalsifiedBoundError)
                rows.append(row | {"note": f"no certificate: {error}"})
    return ActionReport([_withdrawn(row) for row in rows] if falsified else rows, falsified)


def _means(metrics: Metrics) -> dict[str, Any]:
    return {name: float(values.mean()) for name, values in metrics.items()}


def _withdrawn(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in CERTIFIED_COLUMNS} | {"note": PAST_BOUNDS}


def _check_against_search(certified: Metrics, reached: Metrics) -> None:
    check_finite(*certified.values())
    if "l2" in certified:  # the slack is for the rounding of the network itself
        holds = reached["attained_l2"] <= certified["l2"] * (1 + 1e-4) + 1e-4
    else:
        holds = reached["attained_rate"] >= certified["certified_rate"]
    if not holds.all():
        raise FalsifiedBoundError("a search got past the bounds")
