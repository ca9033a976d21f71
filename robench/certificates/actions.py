"""Certificates: how far any perturbation within eps can move the action, in the states that the agent visits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robench.certificates.action_metrics import Certifier, Figures, attained
from robench.certificates.states import States
from robench.errors import UnsupportedNetworkError
from robench.policies import Policy
from robench.storage.records import PAST_BOUNDS
from robench.threats import Box, Threat

CHUNK_INPUTS = 1 << 20


@torch.no_grad()
def report(
    policy: Policy, threat: Threat, states: States, grid: Sequence[float], methods: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each eps and method, with the fields of `robench.storage.records.CertificateRow` that apply."""
    certifier, size = Certifier(policy), max(1, CHUNK_INPUTS // states.observations[0].numel())

    def gathered(eps: float, figures: Callable[[Box, Tensor], Figures]) -> Figures:
        chunks = zip(states.observations.split(size), states.masks.split(size), strict=True)
        parts = [
            figures(threat.around(part.to(threat.scale), eps), mask.to(threat.scale.device)) for part, mask in chunks
        ]
        return {name: torch.cat([part[name] for part in parts]).double() for name in parts[0]}

    rows = []
    for eps in grid:
        reached = gathered(eps, lambda box, mask: attained(policy, box, None if mask.all() else mask))
        for method in methods:
            row = {"eps": eps, "method": method, "states": len(states.masks), **_means(reached)}
            try:
                found = _checked(gathered(eps, partial(certifier.figures, method=method)), reached)
                rows.append(row | {"note": certifier.bounds.note(method)} | found)
            except UnsupportedNetworkError as error:
                rows.append(row | {"note": f"no certificate: {error}"})
    return rows


def _means(figures: Figures) -> dict[str, Any]:
    return {name: float(values.mean()) for name, values in figures.items()}


def _checked(found: Figures, reached: Figures) -> dict[str, Any]:
    if not all(bool(values.isfinite().all()) for values in found.values()):
        return {"note": "no certificate: the bounds are not finite"}
    if "l2" in found:
        past = reached["attained_l2"] > found["l2"] * (1 + 1e-4) + 1e-4
    else:
        past = reached["attained_rate"] < found["certified_rate"]
    return {"note": PAST_BOUNDS} if past.any() else _means(found)
