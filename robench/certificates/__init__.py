"""Certificates: how far any perturbation within eps can move the action, in the states that the agent visits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robench.certificates import figures
from robench.certificates.states import visited
from robench.errors import UnsupportedNetworkError
from robench.policies import Policy
from robench.threats import Box, Threat

__all__ = ["report", "visited"]


@torch.no_grad()
def report(
    policy: Policy, threat: Threat, states: Tensor, grid: Sequence[float], methods: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each eps and method, with the fields of `robench.records.CertificateRow` that apply."""
    rows = []
    for eps in grid:
        box = threat.around(states, eps)
        reached = figures.attained(policy, box)
        for method in methods:
            rows.append({"eps": eps, "method": method, "states": len(states), **reached})
            rows[-1] |= _certified(policy, box, method, reached)
    return rows


def _certified(policy: Policy, box: Box, method: str, reached: figures.Figures) -> dict[str, Any]:
    try:
        found = figures.certified(policy, figures.layers_of(policy), box, method)
    except UnsupportedNetworkError as error:
        return {"note": f"no certificate: {error}"}
    if not all(map(math.isfinite, found.values())):
        return {"note": "no certificate: the bounds are not finite"}
    beyond_distance = reached.get("attained_l2", 0) > found.get("l2", 0) * (1 + 1e-4) + 1e-4
    if beyond_distance or reached.get("attained_rate", 1) < found.get("certified_rate", 0):
        return {
            "note": "no certificate: a search got past the bounds, so the module computes more than its layers show"
        }
    return found
